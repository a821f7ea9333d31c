"""Explains why a VM stays on its host although a violation or a drain requires it to migrate."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from corepair.placement.checker import Violation
from corepair.placement.mobility import get_immobility_reason, get_move_kind
from corepair.placement.rejections import RejectionSummary
from corepair.solver import filters
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.planners.violations import (
    compute_excess,
    list_departing_vms,
    rank_eviction_candidates,
)


def explain_blocked_vms(
    context: RebalanceContext, violations: Sequence[Violation], deadlocked_vms: set[int]
) -> dict[str, str]:
    """Returns a reason by VM name. `violations` are those that remain after the plan."""
    cached_causes: dict[Hashable, str] = {}
    reasons: dict[str, str] = {}
    for vm_index, problem in _generate_required_moves(context, violations):
        if (vm := context.state.vms[vm_index]).name in reasons:
            continue
        if context.pinned_vms[vm_index]:
            cause = _describe_pinning(context, vm_index)
        elif vm_index in deadlocked_vms:
            cause = "the migrations that would free capacity form a cycle, and no host is spare"
        else:
            if (key := (context.get_equivalence_key(vm_index), vm.host)) not in cached_causes:
                cached_causes[key] = _describe_search_failure(context, vm_index)
            cause = cached_causes[key]
        reasons[vm.name] = f"{problem}, but {cause}"
    return reasons


def _generate_required_moves(
    context: RebalanceContext, violations: Sequence[Violation]
) -> Iterator[tuple[int, str]]:
    """Yields each VM that would have to migrate, with the drain or violation that requires it."""
    state = context.state
    for host_name in context.request.hosts:
        for vm_index in context.list_residents(state.host_indexes[host_name]):
            yield vm_index, f"{host_name} is to be drained"
    for violation in violations:
        vm_indexes = [state.vm_indexes[name] for name in violation.vms]
        vm_indexes.sort(key=lambda index: (context.pinned_vms[index], state.vms[index].memory_mb))
        if violation.rule == "affinity":
            scopes = state.occupancy.group_members[violation.group or ""].scopes.values()
            largest_scope = max(scopes, key=len)
            vm_indexes = [i for i in vm_indexes if state.vms[i].name not in largest_scope]
        elif violation.rule == "anti_affinity":
            vm_indexes = vm_indexes[: violation.excess]
        elif len(vm_indexes) > 1:
            host_index = state.host_indexes[violation.host or ""]
            vm_indexes = _select_excess_vms(context, host_index, vm_indexes)
        for vm_index in vm_indexes:
            yield vm_index, violation.message


def _select_excess_vms(
    context: RebalanceContext, host_index: int, vm_indexes: list[int]
) -> list[int]:
    """A small subset of `vm_indexes` without which the overfull host fits, movable VMs first."""
    state, departing_vms = context.state, list_departing_vms(context, host_index)
    stationary_vms = [index for index in vm_indexes if not state.vms[index].migrating_to]
    selected_vms: list[int] = []
    with state.temporary_changes():
        for is_pinned in False, True:
            candidates = [i for i in stationary_vms if context.pinned_vms[i] == is_pinned]
            while ranking := rank_eviction_candidates(
                context, candidates, compute_excess(state, host_index, departing_vms)
            ):
                selected_vms.append(ranking[0])
                candidates.remove(ranking[0])
                context.unassign_vms(ranking[:1])
    return selected_vms or [index for index in vm_indexes if index in departing_vms] or vm_indexes


def _describe_pinning(context: RebalanceContext, vm_index: int) -> str:
    vm, origin = context.state.vms[vm_index], context.state.hosts[context.state.origin[vm_index]]
    if vm.migrating_to is not None:
        return (
            f"it is migrating from {vm.host} to {vm.migrating_to}; plan again when that completes"
        )
    if reason := get_immobility_reason(vm, get_move_kind(origin)):
        return f"it {reason}"
    if vm.host in context.request.frozen_hosts:
        return f"{vm.host} is not adopted"
    return "it cannot be live-migrated, and evacuation was not requested"


def _describe_search_failure(context: RebalanceContext, vm_index: int) -> str:
    state, vm = context.state, context.state.vms[vm_index]
    if context.move_limit_reached and (
        state.move_count >= context.max_moves or context.evaluate_fit(vm_index).hosts.any()
    ):
        return f"the limit of {context.request.max_moves} moves is reached"
    if context.budget.stop_reason == "time_limit":
        return "the time limit was reached"
    if context.budget.stop_reason is not None:
        return "the search was interrupted"
    host = state.hosts[host_index := state.assignment.item(vm_index)]
    closed_hosts = context.active_hosts & ~context.target_hosts
    closed_hosts[context.forbidden_hosts.get(vm_index, [])] = True
    candidates = ~closed_hosts
    closed_hosts[host_index] = candidates[host_index] = False
    excluded = {
        "inactive": ~context.active_hosts,
        **filters.get_migration_exclusions(state, host.migration_domain),
        **filters.get_agent_exclusions(state, vm),
    }
    causes = Counter(filters.summarize_rejections(state, vm, candidates, excluded).causes)
    # On a candidate without a cause, the VM would join the wrong scope of a split group.
    if accepting_count := int(candidates.sum()) - causes.total():
        if not vm.groups:
            return f"migrating only {vm.name} does not resolve the violation on {host.name}"
        causes["affinity"] += accepting_count
    description = str(RejectionSummary(causes))
    if closed_hosts.any():
        description += f"; {np.count_nonzero(closed_hosts)} more being drained or closed to it"
    return description
