"""The cost of a VM in cores: the only term of the capacity rule that is not linear.

A core runs threads of one trust domain at a time, so a domain's vCPUs round up to whole cores.
`width` is the number of vCPUs of one domain that a core of the host can run.
"""

from collections.abc import Iterable

from corepair.placement.model import VM

PAIRED_THREADS = 2
"""The vCPUs per virtual core of a `paired` VM, on any host."""


def get_shared_domain(vm: VM) -> str | None:
    """The trust domain that `vm` shares with other VMs, or None if it shares no core."""
    if vm.paired or vm.dedicated:
        return None
    if vm.boundary == "tenant":
        return "tenant:" + vm.tenant
    return "host" if vm.boundary == "host" else None


def count_threads(vm: VM) -> int:
    return vm.vcpus + vm.emulator_thread


def get_threads_per_core(vm: VM, width: int) -> int:
    """The maximum number of threads of `vm` on one core."""
    if vm.boundary == "process":
        return 1
    return min(width, PAIRED_THREADS) if vm.paired else width


def compute_core_cost(vm: VM, width: int) -> tuple[int, int]:
    """The cores and the idle threads of `vm` as the only VM of its trust domain."""
    threads = vm.vcpus + vm.emulator_thread
    cores = -(-threads // get_threads_per_core(vm, width))
    return cores, 0 if vm.boundary == "process" else cores * width - threads


def compute_min_threads(vm: VM, widths: Iterable[int]) -> int:
    """A lower bound on the threads, busy or idle, that `vm` occupies on cores of these `widths`."""
    if get_shared_domain(vm):
        return vm.vcpus
    return min(compute_core_cost(vm, width)[0] * width for width in widths)
