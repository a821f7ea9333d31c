"""Rebalances a small fleet with CP-SAT."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from corepair.placement.plan import Objective
from corepair.solver.filters import iterate_groups
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.planners.violations import list_overfull_hosts, list_violated_groups
from corepair.solver.state import CORES, MEMORY

if TYPE_CHECKING:
    from corepair.solver.cp_sat.model import PlacementModel

MAX_VM_HOST_PAIRS = 1_500
"""The product of movable VMs and usable hosts up to which CP-SAT is used."""
_WORK = 0.5
"""In CP-SAT's deterministic seconds, for each objective."""
_MEMORY_STEPS = 64
"""Migrated memory only breaks ties. It counts in units of the largest VM's divided by this."""


def is_small_enough(context: RebalanceContext) -> bool:
    return int((~context.pinned_vms).sum()) * int(context.usable_hosts.sum()) <= MAX_VM_HOST_PAIRS


def solve_exactly(context: RebalanceContext, objective: Objective, moves_per_unit: float) -> int:
    """Reassign all movable VMs if CP-SAT finds a solution. Returns a bound on `objective`.

    One unit of `objective` justifies `moves_per_unit` moves. If no solution resolves all
    violations, the VMs that they involve keep their hosts.
    """
    hosts = np.flatnonzero(context.usable_hosts | context.state.used).tolist()
    movable_vms = (index for host_index in hosts for index in context.list_movable_vms(host_index))
    vm_indexes = [index for index in movable_vms if context.find_reachable_hosts(index).any()]
    bound = _reassign_vms(context, vm_indexes, hosts, objective, moves_per_unit)
    violating_vms = set(filter(context.is_misplaced, vm_indexes)).union(
        *map(context.list_residents, list_overfull_hosts(context)),
        *map(context.list_members, list_violated_groups(context)),
    )
    if bound is None and violating_vms.intersection(vm_indexes):
        other_vms = [index for index in vm_indexes if index not in violating_vms]
        _reassign_vms(context, other_vms, hosts, objective, moves_per_unit)
    # The bound holds only for an unrestricted model. This one takes the reach of a class from one
    # of its VMs, and the target scope of a split group as given.
    is_restricted = violating_vms or context.forbidden_hosts or context.target_scopes
    return 0 if bound is None or is_restricted or context.max_moves < len(vm_indexes) else bound


def _reassign_vms(
    context: RebalanceContext,
    vm_indexes: list[int],
    hosts: list[int],
    objective: Objective,
    moves_per_unit: float,
) -> int | None:
    """Returns a bound on `objective`, or None if the assignment is unchanged."""
    if not vm_indexes or context.budget.is_exhausted(needed_seconds=0.5):
        return None
    from corepair.solver.cp_sat.variables import sum_terms

    state, checkpoint = context.state, context.state.create_checkpoint()
    model = _unassign_and_build_model(context, vm_indexes, hosts)
    moves = model.count_moves()
    terms = {"hosts_used": model.used.values(), "stranded_threads": model.stranded.values()}
    value = sum_terms(terms.get(objective, [moves]))
    solution = model.minimize_objective(value, _WORK, context.budget)
    if solution.placements is None:
        state.restore_checkpoint(checkpoint)
        return None
    model.set_hint(solution.placements)
    unit_mb = context.vm_memory_mb[vm_indexes].max().item() / _MEMORY_STEPS
    unmoved_memory = sum_terms(
        round(vms[0].memory_mb / unit_mb) * counts.get(vms[0].host or "", 0)
        for vms, counts in model.classes
    )
    cost = (round(4 * moves_per_unit) * value + 4 * moves) * _MEMORY_STEPS * len(vm_indexes)
    placements = model.minimize_objective(cost - unmoved_memory, _WORK, context.budget).placements
    for vm_index, host_index in _match_vms(context, model, placements or solution.placements):
        state.move_vm(vm_index, host_index)
        if host_index in context.forbidden_hosts.get(vm_index, ()) and context.is_moved(vm_index):
            state.restore_checkpoint(checkpoint)
            return None
    return solution.bound


def _unassign_and_build_model(
    context: RebalanceContext, vm_indexes: list[int], hosts: list[int]
) -> "PlacementModel":
    from corepair.solver.cp_sat.model import PlacementModel

    state, names = context.state, context.state.host_names
    vms = {index: state.vms[index] for index in vm_indexes}
    groups = {members for vm in vms.values() for members in iterate_groups(state, vm, soft=True)}
    soft_violations = sum(members.count_misplaced() for members in groups)
    max_usage = {
        column: state.capacity[:, column] - np.minimum(headroom, state.free[:, column])
        for column, headroom in context.headroom.items()
    }
    hint = {vm.name: names[state.assignment[index]] for index, vm in vms.items()}
    reachable_hosts = {vm.name: context.find_reachable_hosts(index) for index, vm in vms.items()}
    other_move_count = state.move_count - sum(map(context.is_moved, vms))
    is_repair = not context.moves_are_optional and any(map(context.is_misplaced, vms))
    context.unassign_vms(vm_indexes)
    model = PlacementModel(
        state.occupancy,
        list(vms.values()),
        [names[index] for index in hosts],
        lambda vm, host_name: reachable_hosts[vm.name][state.host_indexes[host_name]],
    )
    model.require_all_placed()
    model.set_hint(hint)
    if context.max_moves < np.inf:
        model.model.add(model.count_moves() <= int(context.max_moves) - other_move_count)
    if not is_repair:
        model.model.add(model.soft_group_violations <= soft_violations)
        for index in hosts if context.request.headroom else ():
            model.model.add(model.cores[names[index]] <= int(max_usage[CORES][index]))
            model.model.add(model.memory_mb[names[index]] <= int(max_usage[MEMORY][index]))
    return model


def _match_vms(
    context: RebalanceContext, model: "PlacementModel", placements: dict[str, str]
) -> Iterator[tuple[int, int]]:
    """Yields each VM with a host of its class. VMs with forbidden hosts are matched first."""
    state, forbidden_hosts = context.state, context.forbidden_hosts
    for vms, _ in model.classes:
        counts = Counter(state.host_indexes[placements[vm.name]] for vm in vms)
        vm_indexes = [state.vm_indexes[vm.name] for vm in vms]
        for vm_index in sorted(vm_indexes, key=lambda index: index not in forbidden_hosts):
            host_index = min(+counts, key=forbidden_hosts.get(vm_index, ()).__contains__)
            counts[host_index] -= 1
            yield vm_index, host_index
