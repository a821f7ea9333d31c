"""Maps a host's trust domains to its cores, for the terminal and the dashboard to render.

This is accounting, not pinning: the kernel moves vCPUs between cores at any time, and guarantees
only that a core runs one domain at a time.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from string import ascii_letters
from typing import Literal

from corepair.placement.capacity import CorePool, HostCapacity, get_host_capacity
from corepair.placement.cpu_cost import count_threads, get_shared_domain, get_threads_per_core
from corepair.placement.model import VM, Boundary, Host

ThreadState = Literal["busy", "stranded", "idle", "free", "reserved"]
"""`idle` is the sibling of a `process` vCPU, which is paid for and not stranded."""
Section = Literal["physical", "overcommitted", "overfull", "dedicated", "reserved"]

THREAD_SYMBOLS: dict[ThreadState, str] = {
    "stranded": "!",
    "idle": "-",
    "free": ".",
    "reserved": "#",
}

_BUSY: ThreadState = "busy"
_FREE: ThreadState = "free"
_RESERVED: ThreadState = "reserved"


@dataclass(frozen=True, slots=True)
class Domain:
    """A group of cores. Within a `process` or paired VM, each core is also isolated separately."""

    label: str
    boundary: Boundary
    vms: tuple[VM, ...]
    shared: bool
    """Whether other VMs may join it."""


@dataclass(frozen=True, slots=True)
class Core:
    threads: tuple[ThreadState, ...]
    domain: int | None
    """An index into `CoreMap.domains`, or None for a free or reserved core."""
    section: Section


@dataclass(frozen=True, slots=True)
class CoreMap:
    host: Host
    domains: tuple[Domain, ...]
    cores: tuple[Core, ...]

    @property
    def isolates(self) -> bool:
        """False if the host's scheduler may run any two vCPUs on a core, regardless of the map."""
        return self.host.boundary != "host" or "vm" in get_host_capacity(self.host).boundaries


def get_domain_letter(domain_index: int) -> str:
    """Return the letter that distinguishes a domain from adjacent ones without color."""
    return ascii_letters[domain_index % len(ascii_letters)].swapcase()


def build_core_map(host: Host, vms: Iterable[VM]) -> CoreMap:
    """The map includes free physical cores, and overcommitted cores only when they are in use."""
    capacity = get_host_capacity(host)
    domains = _group_by_domain(vms, capacity)
    cores: list[Core] = []
    for dedicated in (False, True):
        pool_domains = [
            (index, domain)
            for index, domain in enumerate(domains)
            if domain.vms[0].dedicated == dedicated
        ]
        allowed = capacity.dedicated if dedicated else capacity.shared
        physical = capacity.dedicated if dedicated else capacity.physical
        used_cores = _lay_out_cores(pool_domains, capacity.width, allowed)
        for position, (threads, domain_index) in enumerate(used_cores):
            section: Section = "dedicated" if dedicated else "physical"
            if position >= allowed.cores:
                section = "overfull"
            elif position >= physical.cores:
                section = "overcommitted"
            cores.append(Core(threads, domain_index, section))
        free_core_count = max(min(physical.cores, allowed.cores) - len(used_cores), 0)
        free_single_cores = physical.single_cores - sum(
            len(threads) == 1 for threads, _ in used_cores
        )
        for position in range(free_core_count):
            width = 1 if position >= free_core_count - free_single_cores else capacity.width
            cores.append(Core((_FREE,) * width, None, "dedicated" if dedicated else "physical"))
    cores += [Core((_RESERVED,) * capacity.width, None, "reserved")] * host.reserved_cores
    return CoreMap(host, domains, tuple(cores))


def _group_by_domain(vms: Iterable[VM], capacity: HostCapacity) -> tuple[Domain, ...]:
    """Sorted by label, shared domains first, so that the order is stable between renderings."""
    members: dict[tuple[bool, str], list[VM]] = {}
    for vm in vms:
        if is_private := not capacity.supports_shared_domains or get_shared_domain(vm) is None:
            label = f"VM {vm.name}"
        else:
            label = "all host VMs" if vm.boundary == "host" else f"tenant {vm.tenant}"
        members.setdefault((is_private, label), []).append(vm)
    return tuple(
        Domain(label, vms[0].boundary, tuple(vms), not is_private)
        for (is_private, label), vms in sorted(members.items())
    )


def _lay_out_cores(
    domains: Sequence[tuple[int, Domain]], width: int, pool: CorePool
) -> list[tuple[tuple[ThreadState, ...], int]]:
    """Return each used core with its domain index. Unpaired threads take single cores first."""
    cores: list[tuple[tuple[ThreadState, ...], int]] = []
    for domain_index, domain in domains:
        first_vm, threads = domain.vms[0], sum(map(count_threads, domain.vms))
        unused_state: ThreadState = "idle" if first_vm.boundary == "process" else "stranded"
        per_core = get_threads_per_core(first_vm, width)
        for start in range(0, threads, per_core):
            busy = min(per_core, threads - start)
            cores.append(((_BUSY,) * busy + (unused_state,) * (width - busy), domain_index))
    single_cores = pool.single_cores
    for unused_state in ("stranded", "idle"):
        for position, (states, domain_index) in enumerate(cores):
            if single_cores and states == ("busy", unused_state):
                cores[position], single_cores = (("busy",), domain_index), single_cores - 1
    # When no SMT core is left, a pair of vCPUs takes two single cores.
    excess_smt_cores = (
        len(cores) - (pool.single_cores - single_cores) - (pool.cores - pool.single_cores)
    )
    for position in reversed(range(len(cores))):
        if excess_smt_cores > 0 and single_cores > 1 and len(cores[position][0]) == 2:
            cores[position : position + 1] = [(("busy",), cores[position][1])] * 2
            excess_smt_cores, single_cores = excess_smt_cores - 1, single_cores - 2
    return cores
