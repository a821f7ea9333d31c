"""Finds VM changes that add vCPUs or throughput at no cost in cores."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from corepair.placement.capacity import HostLoad
from corepair.placement.cpu_cost import PAIRED_THREADS, get_shared_domain
from corepair.placement.model import VM, Fleet, Host, replace_vm
from corepair.placement.occupancy import Occupancy
from corepair.placement.throughput import Workload, estimate_host_throughput

_MIN_THROUGHPUT_GAIN = 0.02


@dataclass(frozen=True, slots=True)
class OddFlavor:
    vcpus: int
    memory_mb: int
    rounded_vcpus: int
    """The largest size with the same core cost."""
    vm_count: int

    @property
    def extra_vcpus(self) -> int:
        return (self.rounded_vcpus - self.vcpus) * self.vm_count


@dataclass(frozen=True, slots=True)
class Pairing:
    vm: VM
    host_gain: float
    """The relative gain in its host's throughput if all candidates on that host are paired."""


@dataclass(frozen=True, slots=True)
class LargeVM:
    vm: VM
    throughput: float
    """All three throughputs assume that the VM is alone on its host."""
    smaller_vcpus: int
    smaller_throughput: float
    smt_off_vcpus: int
    smt_off_throughput: float


@dataclass(frozen=True, slots=True)
class Advice:
    odd_flavors: list[OddFlavor]
    pairings: list[Pairing]
    large_vms: list[LargeVM]


def compute_advice(fleet: Fleet, workload: Workload, utilization: float, sockets: int) -> Advice:
    """Considers only the VMs on hosts that run core scheduling."""
    occupancy = Occupancy(fleet)
    odd_flavor_counts: Counter[tuple[int, int, int]] = Counter()
    pairings: list[Pairing] = []
    large_vms: list[LargeVM] = []
    for name, host in fleet.hosts.items():
        load = occupancy.loads[name]
        if host.boundary != "vm" or load.capacity.width == 1:
            continue
        vms = [vm for vm in occupancy.residents[name].values() if vm.host == name]
        pairings += _find_pairings(host, load, vms, workload, utilization)
        large_vms += _find_large_vms(host, load, vms, workload, utilization, sockets)
        odd_flavor_counts.update(_find_free_siblings(load, vms))
    flavors = [OddFlavor(*flavor, count) for flavor, count in odd_flavor_counts.most_common()]
    return Advice(flavors, sorted(pairings, key=lambda pairing: -pairing.host_gain), large_vms)


def _try_resize_vm(load: HostLoad, old_vm: VM, new_vm: VM) -> bool:
    """Replace `old_vm` with `new_vm` in `load`, unless that adds a core or a violation."""
    cores, exceeded_limits = load.shared.cores + load.dedicated.cores, load.list_exceeded_limits()
    load.remove_vm(old_vm)
    load.add_vm(new_vm)
    if (
        load.shared.cores + load.dedicated.cores <= cores
        and load.list_exceeded_limits() == exceeded_limits
    ):
        return True
    load.remove_vm(new_vm)
    load.add_vm(old_vm)
    return False


def _find_free_siblings(load: HostLoad, vms: list[VM]) -> Iterator[tuple[int, int, int]]:
    """Skips shared domains, whose idle thread the next VM of the domain can use."""
    for vm in vms:
        width = PAIRED_THREADS if vm.paired else load.capacity.width
        idle_threads = -(vm.vcpus + vm.emulator_thread) % width
        has_private_domain = (
            get_shared_domain(vm) is None or not load.capacity.supports_shared_domains
        )
        if (
            idle_threads
            and has_private_domain
            and _try_resize_vm(load, vm, replace_vm(vm, vcpus=vm.vcpus + idle_threads))
        ):
            yield vm.vcpus, vm.memory_mb, vm.vcpus + idle_threads


def _find_pairings(
    host: Host, load: HostLoad, vms: list[VM], workload: Workload, utilization: float
) -> list[Pairing]:
    if load.capacity.width != PAIRED_THREADS:
        return []
    candidates = {
        vm.name: replace_vm(vm, paired=True)
        for vm in vms
        if vm.vcpus % PAIRED_THREADS == 0 and vm.boundary in ("tenant", "vm")
        if not (vm.paired or vm.dedicated)
    }
    current_throughput = (
        estimate_host_throughput(host, vms, workload, utilization).throughput if candidates else 0
    )
    if not current_throughput:
        return []
    paired = [candidates.get(vm.name, vm) for vm in vms]
    gain = (
        estimate_host_throughput(host, paired, workload, utilization).throughput
        / current_throughput
        - 1
    )
    return [Pairing(vm, gain) for vm in candidates.values()] if gain >= _MIN_THROUGHPUT_GAIN else []


def _find_large_vms(
    host: Host, load: HostLoad, vms: list[VM], workload: Workload, utilization: float, sockets: int
) -> Iterator[LargeVM]:
    pool = load.capacity.physical
    free_cores = max(min(sockets, pool.cores - 1) - host.reserved_cores, 0)
    for vm in vms:
        if vm.dedicated or vm.boundary == "process" or vm.vcpus <= pool.cores:
            continue
        busy_vcpus = vm.vcpus * (utilization if vm.utilization is None else vm.utilization)

        def estimate_alone(
            host: Host, vcpus: int, vm: VM = vm, busy_vcpus: float = busy_vcpus
        ) -> float:
            resized = replace_vm(vm, vcpus=vcpus, utilization=min(busy_vcpus / vcpus, 1))
            return estimate_host_throughput(host, [resized], workload).throughput

        smaller_vcpus = min(vm.vcpus, pool.threads - free_cores * load.capacity.width)
        current, smt_off = (
            estimate_alone(host, vm.vcpus),
            estimate_alone(replace(host, boundary="process"), pool.cores),
        )
        if smaller_vcpus < vm.vcpus or smt_off > current * (1 + _MIN_THROUGHPUT_GAIN):
            yield LargeVM(
                vm, current, smaller_vcpus, estimate_alone(host, smaller_vcpus), pool.cores, smt_off
            )
