"""A lower bound on the stranded threads that remain after any rebalancing plan."""

from collections import Counter, defaultdict
from functools import cache

import numpy as np

from corepair.placement.cpu_cost import compute_core_cost, get_shared_domain
from corepair.solver.planners.context import Reach, RebalanceContext


def compute_min_stranded_threads(context: RebalanceContext) -> int:
    """The threads that are idle under any assignment, less those that single cores could absorb."""
    state, idle_threads = context.state, 0

    @cache
    def get_reach_widths(reach: Reach) -> frozenset[int]:
        return frozenset(map(int, np.unique(state.width[reach.hosts])))

    def get_widths(vm_index: int) -> set[int]:
        widths = {int(state.width[state.assignment[vm_index]])}
        is_pinned = context.pinned_vms[vm_index]
        return widths if is_pinned else widths | get_reach_widths(context.get_reach(vm_index))

    vms_by_domain: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    migration_domains = context.migration_domain[state.assignment].tolist()
    for vm_index, vm in enumerate(state.vms):
        if domain := get_shared_domain(vm):
            vms_by_domain[domain, migration_domains[vm_index]].append(vm_index)
        else:
            idle_threads += min(compute_core_cost(vm, width)[1] for width in get_widths(vm_index))
    for vm_indexes in vms_by_domain.values():
        widths = set[int]().union(*map(get_widths, vm_indexes))
        if len(widths) == 1 and not any(state.vms[index].migrating_to for index in vm_indexes):
            idle_threads += _compute_min_idle_threads(context, vm_indexes, *widths)
    pools = (
        pool for load in state.loads for pool in (load.capacity.shared, load.capacity.dedicated)
    )
    return max(idle_threads - sum(pool.single_cores for pool in pools), 0)


def _compute_min_idle_threads(context: RebalanceContext, vm_indexes: list[int], width: int) -> int:
    """For the VMs of one trust domain, on cores of `width` threads."""
    pinned_vcpus_by_host: Counter[int] = Counter()
    total_vcpus = movable_odd_vcpus = 0
    for vm_index in vm_indexes:
        total_vcpus += (vcpus := context.state.vms[vm_index].vcpus)
        if context.pinned_vms[vm_index]:
            pinned_vcpus_by_host[context.state.assignment.item(vm_index)] += vcpus
        else:
            movable_odd_vcpus += vcpus % width
    pinned_idle_threads = sum(-vcpus % width for vcpus in pinned_vcpus_by_host.values())
    return max(-total_vcpus % width, pinned_idle_threads - movable_odd_vcpus)
