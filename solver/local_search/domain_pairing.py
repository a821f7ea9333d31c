"""Operators that recover stranded threads by colocating the odd VMs of a trust domain.

An odd VM leaves its last core partly filled. Each operator scans the VMs of `hosts`, and returns
the number of cores that it freed, which is at most `max_cores`.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from corepair.solver.local_search.ejection_chain import EjectionChain
from corepair.solver.local_search.relocate import relocate_to_recover_threads
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import CORES, UNASSIGNED, ClusterState, Mask

MOVES_PER_THREAD = 1.75
"""The number of moves that one recovered thread justifies: up to three for a core of two."""
_MAX_PARTNERS = 4


def count_stranded_threads(state: ClusterState) -> int:
    pools = map(state.get_free_single_cores, (False, True))
    return -int(sum(np.minimum(free_single_cores, 0).sum() for free_single_cores in pools))


def free_cores_by_pairing(chain: EjectionChain, core_count: float, hosts: Mask) -> None:
    """Pair the VMs of `hosts` until `core_count` more cores are free, or no pair is left."""
    for operator in pair_by_relocation, pair_by_relocation, pair_by_compound_moves:
        if core_count > 0 and chain.context.check_move_limit(1):
            core_count -= operator(chain, core_count, hosts)


def pair_by_relocation(chain: EjectionChain, max_cores: float, hosts: Mask) -> int:
    """Make single moves that each free one core."""
    context, freed_cores = chain.context, 0
    for vm_index in _list_unpaired_vms(context, hosts):
        if freed_cores >= max_cores or not _can_move(context, vm_index):
            break
        if _has_partner_host(context, vm_index, context.state.assignment.item(vm_index)):
            freed_cores += relocate_to_recover_threads(
                context, vm_index, must_fill_idle_thread=True
            )
    return freed_cores


def relocate_to_single_cores(context: RebalanceContext) -> bool:
    """Move VMs that strand threads to cores without a sibling, or to hosts of another width."""
    if not context.state.has_single_cores and len(np.unique(context.state.width)) == 1:
        return False
    has_moved = False
    for vm_index in _sort_by_move_cost(context, np.flatnonzero(~context.pinned_vms).tolist()):
        if not _can_move(context, vm_index):
            break
        if context.compute_released_cost(vm_index)[1] > 0:
            has_moved |= relocate_to_recover_threads(context, vm_index, must_fill_idle_thread=False)
    return has_moved


def pair_by_compound_moves(chain: EjectionChain, max_cores: float, hosts: Mask) -> int:
    """Pair VMs that one move cannot: their hosts are full, or a core has over two threads."""
    context, freed_cores = chain.context, 0
    vms_by_domain: defaultdict[str | None, dict[int, list[int]]] = defaultdict(dict)
    for vm_index in _list_unpaired_vms(context, hosts):
        vms_by_host = vms_by_domain[context.get_odd_domain(vm_index)]
        vms_by_host.setdefault(context.state.assignment.item(vm_index), []).append(vm_index)
    for vms_by_host in vms_by_domain.values():
        for host_index, vm_indexes in vms_by_host.items():
            if freed_cores >= max_cores or context.budget.is_exhausted():
                return freed_cores
            if not context.check_move_limit(1):
                return freed_cores
            if _has_partner_host(context, vm_indexes[0], host_index):
                vm_sets = list(_generate_vm_sets(context, vms_by_host, host_index))
                freed_cores += _try_colocate(chain, vm_indexes[:1], evict=True) or any(
                    _try_colocate(chain, vm_set, evict=False) for vm_set in vm_sets
                )
    return freed_cores


def _generate_vm_sets(
    context: RebalanceContext, vms_by_host: dict[int, list[int]], host_index: int
) -> Iterator[list[int]]:
    """Sets of VMs to move together: several of this host, or one of it and one of another host."""
    vm_indexes = vms_by_host[host_index]
    yield from (vm_indexes[:count] for count in range(2, min(len(vm_indexes), 3) + 1))
    is_unpaired = _find_unpaired_hosts(context, vm_indexes[0])
    partner_hosts = [index for index in vms_by_host if index != host_index and is_unpaired[index]]
    yield from ([vm_indexes[0], vms_by_host[index][0]] for index in partner_hosts[:_MAX_PARTNERS])


def _try_colocate(chain: EjectionChain, vm_indexes: list[int], *, evict: bool) -> bool:
    """Reassign the VMs, and keep the result if the recovered threads justify the moves."""
    context, state = chain.context, chain.context.state

    def choose_host(vm_index: int) -> int | None:
        fit = context.evaluate_fit(vm_index)
        pending_vms = [index for index in vm_indexes if state.assignment[index] == UNASSIGNED]
        lacks_memory = state.free_memory_mb < context.vm_memory_mb[pending_vms].sum()
        score = fit.stranded_threads * 4 + 2 * lacks_memory + ~state.used
        score -= state.free_cores / (state.capacity[:, CORES].max() + 1)
        return int(np.where(fit.hosts, score, np.inf).argmin()) if fit.hosts.any() else None

    checkpoint, move_count = state.create_checkpoint(), state.move_count
    stranded_threads = count_stranded_threads(state)
    context.unassign_vms(vm_indexes)
    unassigned_vms: list[int] | None = vm_indexes
    if evict:
        partner_hosts = _find_unpaired_hosts(context, vm_indexes[0])
        unassigned_vms = chain.evictor.insert_vm(vm_indexes[0], partner_hosts)
    if unassigned_vms is not None and not chain.assign_vms(unassigned_vms, choose_host):
        justified_moves = (stranded_threads - count_stranded_threads(state)) * MOVES_PER_THREAD
        if max(state.move_count - move_count, 0) < justified_moves and context.check_move_limit():
            return True
    state.restore_checkpoint(checkpoint)
    return False


def _find_unpaired_hosts(context: RebalanceContext, vm_index: int) -> Mask:
    """The hosts on which the VM's trust domain has an idle thread."""
    idle_threads = context.state.get_idle_threads(context.get_odd_domain(vm_index) or "")
    return np.zeros_like(context.open_hosts) if idle_threads is None else idle_threads > 0


def _has_partner_host(context: RebalanceContext, vm_index: int, host_index: int) -> bool:
    is_unpaired = _find_unpaired_hosts(context, vm_index)
    return bool(is_unpaired[host_index] and np.count_nonzero(is_unpaired) > 1)


def _list_unpaired_vms(context: RebalanceContext, hosts: Mask) -> list[int]:
    """The movable odd VMs of `hosts` whose domain has an idle thread there, cheapest first."""
    loads = context.state.loads
    vm_indexes = [
        vm_index
        for host_index in np.flatnonzero(hosts & context.state.used).tolist()
        for vm_index in context.list_movable_vms(host_index)
        if (domain := context.get_odd_domain(vm_index))
        and loads[host_index].domains.get(domain, 0) % loads[host_index].capacity.width
    ]
    return _sort_by_move_cost(context, vm_indexes)


def _sort_by_move_cost(context: RebalanceContext, vm_indexes: list[int]) -> list[int]:
    """VMs that already migrate come first, as a new target adds no move. Then by memory."""
    unmoved, vms = context.unmoved_vms, context.state.vms
    return sorted(vm_indexes, key=lambda index: (unmoved.item(index), vms[index].memory_mb, index))


def _can_move(context: RebalanceContext, vm_index: int) -> bool:
    extra_moves = not context.is_moved(vm_index)
    return not context.budget.is_exhausted() and context.check_move_limit(extra_moves)
