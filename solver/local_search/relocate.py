"""Operators that move one VM: to an idle thread, or back to its origin."""

from collections.abc import Iterable

import numpy as np

from corepair.placement.equivalence import build_vm_key_getter
from corepair.solver.local_search.driver import LocalSearch, as_operator
from corepair.solver.local_search.swap import try_swap
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import MEMORY, Mask

get_size_key = build_vm_key_getter("boundary", "zone", "traits", "promised")
"""Omits the fields that decide which hosts are eligible."""


def try_relocate(context: RebalanceContext, vm_index: int, host_index: int) -> bool:
    if fits := context.fits_on_host(vm_index, host_index):
        context.state.move_vm(vm_index, host_index)
    return fits


def relocate_to_idle_thread(context: RebalanceContext, vm_index: int, candidates: Mask) -> bool:
    """Move the VM to one of `candidates` on which it adds no core, if there is one."""
    state, domain = context.state, context.get_odd_domain(vm_index)
    if domain is None or state.get_idle_threads(domain) is None:
        return False
    fit = context.evaluate_fit(vm_index)
    hosts = fit.hosts & candidates & (fit.cores == 0)
    if has_host := bool(hosts.any()):
        state.move_vm(vm_index, int((state.free_memory_mb * hosts).argmax()))
    return has_host


def relocate_to_recover_threads(
    context: RebalanceContext, vm_index: int, *, must_fill_idle_thread: bool
) -> bool:
    """Move the VM to the host that recovers the most stranded threads, if any host does.

    The caller checks the move limit.
    """
    state, fit = context.state, context.evaluate_fit(vm_index)
    released = context.compute_released_cost(vm_index)[1]
    threshold = min(released, 0) if must_fill_idle_thread else released
    hosts = fit.hosts & (fit.stranded_threads < threshold)
    if not hosts.any():
        return False
    # Ties go to a used host, and then to the most free memory.
    free_share = state.free_memory_mb / (state.capacity[:, MEMORY].max() + 1)
    score = np.where(hosts, fit.stranded_threads * 4 + 2 * ~state.used - free_share, np.inf)
    state.move_vm(vm_index, int(score.argmin()))
    return True


def revert_redundant_migrations(
    context: RebalanceContext, vm_indexes: Iterable[int], search: LocalSearch | None = None
) -> None:
    """Return each VM to its origin if it fits there, or can swap with a VM that migrates there.

    `search` replaces the context's search, and with it the time budget.
    """
    state, search = context.state, search or context.search
    candidates = sorted(vm_indexes, key=lambda index: -state.vms[index].memory_mb)

    def revert_candidates() -> bool:
        candidates[:] = (
            index
            for index in candidates
            if context.is_moved(index) and context.open_hosts[state.origin[index]]
        )
        move_count = state.move_count
        for vm_index in candidates:
            if context.is_moved(vm_index) and not search.budget.is_exhausted():
                _revert_migration(context, vm_index)
        return state.move_count != move_count

    search.run({"revert_migrations": as_operator(revert_candidates)})


def _revert_migration(context: RebalanceContext, vm_index: int) -> None:
    state, origin = context.state, context.state.origin.item(vm_index)
    if try_relocate(context, vm_index, origin) or not context.get_reach(vm_index).hosts[origin]:
        return
    tried_keys = set()
    for other_index in filter(context.is_moved, context.list_movable_vms(origin)):
        other_vm = state.vms[other_index]
        key = get_size_key(other_vm), other_vm.groups, context.get_odd_domain(other_index)
        if key not in tried_keys and try_swap(context, vm_index, other_index):
            return
        tried_keys.add(key)
