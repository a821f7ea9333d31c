"""Saves migrations to temporary hosts, by swapping the targets of VMs of equal size."""

from collections.abc import Hashable

import numpy as np

from corepair.solver.equivalence_classes import group_by_key
from corepair.solver.local_search.driver import Outcome, stop_after_attempts, stop_when
from corepair.solver.local_search.relocate import get_size_key
from corepair.solver.local_search.swap import try_swap
from corepair.solver.migration.ordering import MigrationStep, order_migrations
from corepair.solver.planners.context import RebalanceContext

_MAX_ITERATIONS = 4
_MAX_SWAP_ATTEMPTS = 12


def remove_cycles(context: RebalanceContext, steps: list[MigrationStep]) -> list[MigrationStep]:
    """The assignment must be the result of `steps`, and ends as the result of those returned."""
    best_assignment, random = context.state.assignment.copy(), np.random.default_rng(0)

    def try_other_targets() -> Outcome:
        nonlocal best_assignment, steps
        if not _swap_targets(context, steps, random):
            return Outcome.EXHAUSTED
        new_steps, deadlocked = order_migrations(context)
        if not deadlocked and len(new_steps) < len(steps):
            best_assignment, steps = context.state.assignment.copy(), new_steps
            return Outcome.IMPROVED
        context.load_solution(best_assignment)
        return Outcome.REJECTED

    context.search.run(
        {"remove_cycles": try_other_targets},
        stop_after_attempts(_MAX_ITERATIONS),
        stop_when(lambda: all(step.unblocked_vm is None for step in steps)),
    )
    return steps


def _swap_targets(
    context: RebalanceContext, steps: list[MigrationStep], random: np.random.Generator
) -> bool:
    """One VM of each cycle swaps targets with a VM of equal size, which changes no host's usage.

    Targets with the fewest departures come first: a host that no VM leaves is in no cycle.
    """
    state = context.state

    def get_load_key(vm_index: int) -> Hashable:
        vm, domain = state.vms[vm_index], context.get_odd_domain(vm_index)
        return get_size_key(vm), vm.boundary == "process", vm.utilization, domain

    moved_vms = np.array(context.list_moved_vms(), np.intp)
    departure_counts = np.bincount(state.origin[moved_vms], minlength=len(state.hosts))
    order = np.lexsort(
        (random.random(len(moved_vms)), departure_counts[state.assignment[moved_vms]])
    )
    vms_by_key = group_by_key(moved_vms[order].tolist(), get_load_key)

    def try_swap_target(vm_index: int) -> bool:
        hosts, equal_vms = context.find_allowed_hosts(vm_index), vms_by_key[get_load_key(vm_index)]
        for partner in [i for i in equal_vms if hosts[state.assignment[i]]][:_MAX_SWAP_ATTEMPTS]:
            if try_swap(context, vm_index, partner):
                equal_vms.remove(partner)
                return True
        return False

    cycles = [(step.vm_index, step.unblocked_vm) for step in steps if step.unblocked_vm is not None]
    return sum(any(map(try_swap_target, vm_indexes)) for vm_indexes in cycles) > 0
