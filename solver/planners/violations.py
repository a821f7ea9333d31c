"""Finds the overfull hosts and the violated groups of the current assignment."""

from collections.abc import Hashable, Iterable

import numpy as np

from corepair.placement.capacity import uses_resource
from corepair.placement.groups import GroupMembers
from corepair.placement.resources import ResourceClass
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import CORES, DEDICATED_CORES, ClusterState

Excess = dict[ResourceClass, int]
"""A host's usage above its capacity, for each resource class in which there is any."""

_SHARED_CORE_CREDIT = 0.4
"""The cores credited to a VM whose only core is released once a second VM leaves too."""


def list_overfull_hosts(context: RebalanceContext) -> list[int]:
    is_overfull = (context.state.max_memory_mb < 0) & context.usable_hosts
    host_indexes: list[int] = np.flatnonzero(is_overfull).tolist()
    return host_indexes


def list_violated_groups(context: RebalanceContext) -> list[GroupMembers]:
    groups = context.state.occupancy.group_members.values()
    return [members for members in groups if not members.group.soft and members.count_misplaced()]


def compute_excess(state: ClusterState, host_index: int, removed_vms: Iterable[int]) -> Excess:
    load = state.loads[host_index].copy()
    for vm_index in removed_vms:
        load.remove_vm(state.vms[vm_index])
    return {limit.resource_class: limit.excess for limit in load.list_exceeded_limits()}


def list_departing_vms(context: RebalanceContext, host_index: int) -> list[int]:
    """The VMs whose migration away from the host is already in progress."""
    vms, origin = context.state.vms, context.state.origin
    residents = context.list_residents(host_index)
    return [index for index in residents if vms[index].migrating_to and origin[index] == host_index]


def predict_excess(context: RebalanceContext, host_index: int) -> Excess:
    """The host's excess once the migrations in progress have completed."""
    return compute_excess(context.state, host_index, list_departing_vms(context, host_index))


def predict_members(context: RebalanceContext, members: GroupMembers) -> GroupMembers:
    """The group once the migrations in progress have completed."""
    state, predicted = context.state, GroupMembers(members.group)
    for vm_index in context.list_members(members):
        vm = state.vms[vm_index]
        host_name = vm.migrating_to or state.host_names[state.assignment[vm_index]]
        predicted.add_vm(vm.name, state.occupancy.hosts[host_name])
    return predicted


def get_released_amount(
    state: ClusterState, vm_index: int, resource_class: ResourceClass, cores: float
) -> float:
    """How much of `resource_class` a VM releases when it leaves, if its core cost is `cores`."""
    if (column := state.columns[resource_class]) in (CORES, DEDICATED_CORES):
        return cores * uses_resource(state.vms[vm_index], resource_class)
    return state.requests.item(vm_index, column)


def rank_eviction_candidates(
    context: RebalanceContext, vm_indexes: list[int], excess: Excess
) -> list[int]:
    """One VM of each flavor that reduces `excess`: largest reduction first, then least memory."""
    state = context.state
    representatives: dict[Hashable, int] = {}
    for vm_index in vm_indexes:
        representatives.setdefault(context.get_equivalence_key(vm_index), vm_index)

    def compute_reduction(vm_index: int) -> float:
        cores = context.compute_released_cost(vm_index)[0] or _SHARED_CORE_CREDIT
        return sum(
            min(get_released_amount(state, vm_index, resource_class, cores) / amount, 1)
            for resource_class, amount in excess.items()
        )

    reductions = {index: compute_reduction(index) for index in representatives.values()}
    candidates = [index for index, reduction in reductions.items() if reduction]
    return sorted(candidates, key=lambda i: (-reductions[i], state.vms[i].memory_mb, i))
