"""The expected CPU demand on shared cores. It is an objective to balance, never a constraint."""

from collections.abc import Iterable

from corepair.placement.capacity import HostCapacity
from corepair.placement.cpu_cost import compute_core_cost, get_shared_domain
from corepair.placement.model import VM


def compute_core_demand(vm: VM, capacity: HostCapacity) -> float:
    """The shared cores that `vm` keeps busy. An unknown `utilization` counts as 1."""
    if vm.dedicated:
        return 0.0
    shares_cores = capacity.supports_shared_domains and get_shared_domain(vm) is not None
    cores = vm.vcpus / capacity.width if shares_cores else compute_core_cost(vm, capacity.width)[0]
    return cores * (1.0 if vm.utilization is None else vm.utilization)


def compute_host_demand(vms: Iterable[VM], capacity: HostCapacity) -> float:
    """The core demand of `vms` per physical shared core of their host."""
    return sum(compute_core_demand(vm, capacity) for vm in vms) / max(capacity.physical.cores, 1)
