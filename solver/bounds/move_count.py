"""A lower bound on the moves of a repair or a drain."""

from collections.abc import Iterator

from corepair.placement.cpu_cost import compute_core_cost
from corepair.solver.bounds.host_cover import count_min_terms
from corepair.solver.local_search.weights import list_additive_columns
from corepair.solver.planners import violations
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import THREADS, Mask


def compute_min_moves(context: RebalanceContext) -> int:
    """Bounds the moves of any plan that repairs as much as the current assignment does."""
    state, solution = context.state, context.state.assignment.copy()
    groups = violations.list_violated_groups(context)
    unresolved_counts = {members.group.name: members.count_misplaced() for members in groups}
    repaired_hosts = state.max_memory_mb >= 0
    context.load_solution(state.origin)
    forced_vms = [i for i in context.list_misplaced_vms() if solution[i] != state.origin[i]]
    counted_vms, bound = set(forced_vms), len(forced_vms)
    for vm_indexes, move_count in _generate_requirements(
        context, unresolved_counts, repaired_hosts, set(forced_vms)
    ):
        # Moves that are already counted may meet this requirement too.
        bound += max(move_count - len(counted_vms.intersection(vm_indexes)), 0)
        counted_vms.update(vm_indexes)
    # The VMs of drained hosts use up the free capacity of other hosts, and each move enters one.
    drained_vms = [index for index in forced_vms if not context.usable_hosts[state.origin[index]]]
    for column in THREADS, *list_additive_columns(state):
        free = state.free[context.target_hosts, column].clip(0)
        bound = max(bound, count_min_terms(free, state.requests[drained_vms, column].sum()))
    context.load_solution(solution)
    return bound


def _generate_requirements(
    context: RebalanceContext,
    unresolved_counts: dict[str, int],
    repaired_hosts: Mask,
    forced_vms: set[int],
) -> Iterator[tuple[list[int], int]]:
    """Yields sets of VMs, each with the number of them that must move."""
    state = context.state
    for members in violations.list_violated_groups(context):
        move_count = members.count_misplaced() - unresolved_counts.get(members.group.name, 0)
        yield context.list_members(members), move_count
    for host_index in filter(repaired_hosts.item, violations.list_overfull_hosts(context)):
        movable_vms, width = context.list_movable_vms(host_index), int(state.width[host_index])
        excess = violations.compute_excess(state, host_index, forced_vms.intersection(movable_vms))
        cores_by_vm = {
            index: compute_core_cost(state.vms[index], width)[0]
            for index in movable_vms
            if index not in forced_vms
        }
        move_count = 0
        for resource_class, amount in excess.items():
            released = (
                violations.get_released_amount(state, index, resource_class, cores)
                for index, cores in cores_by_vm.items()
            )
            move_count = max(move_count, count_min_terms(list(filter(None, released)), amount))
        yield list(cores_by_vm), move_count
