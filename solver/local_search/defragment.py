"""Operators for fragmented capacity: some hosts have only cores free, and others only memory.

Each rearranges the open hosts for `unassigned_vms`, and returns any further VMs that it unassigns.
"""

import numpy as np

from corepair.solver.local_search.domain_pairing import free_cores_by_pairing
from corepair.solver.local_search.driver import Outcome, stop_after_failures, stop_when
from corepair.solver.local_search.ejection_chain import EjectionChain
from corepair.solver.local_search.relocate import relocate_to_idle_thread
from corepair.solver.local_search.swap import try_swap
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import CORES, MEMORY, UNASSIGNED, Floats, Indexes

_MAX_RESIDENTS = 64
_MAX_PARTNERS = 1_500
_MAX_CONSECUTIVE_FAILURES = 12
_MAX_SWAP_ATTEMPTS = 4


def compute_demand(context: RebalanceContext, vm_indexes: list[int]) -> tuple[float, float]:
    """The cores that the VMs need, and their memory in MB per core."""
    cores = float(context.weights.min_cores[vm_indexes].sum())
    return cores, float(context.vm_memory_mb[vm_indexes].sum()) / cores


def _compute_core_surplus(context: RebalanceContext, mb_per_core: float) -> Floats:
    """Each target's available cores that lack matching memory. Negative for surplus memory."""
    surplus = context.get_available(CORES) - context.get_available(MEMORY) / mb_per_core
    return surplus * (context.open_hosts & context.target_hosts)


def swap_to_match_demand(chain: EjectionChain, unassigned_vms: list[int]) -> list[int]:
    """Swap VMs until free cores and memory have the ratio that `unassigned_vms` need."""
    context, state, random = chain.context, chain.context.state, np.random.default_rng(0)
    required_cores, mb_per_core = compute_demand(context, unassigned_vms)
    # Only VMs of whole cores, so that no swap splits a pair.
    is_swappable = ~context.pinned_vms & (context.weights.min_cores % 1 == 0)
    candidate_hosts, gained_cores = context.open_hosts & context.target_hosts, 0.0

    def swap_on_next_host() -> Outcome:
        nonlocal gained_cores
        surplus = _compute_core_surplus(context, mb_per_core)
        # Start from the side with the smaller total surplus, which has the most partners.
        if surplus.clip(0).sum() > -surplus.clip(max=0).sum():
            surplus = -surplus
        host_index = int((surplus * candidate_hosts).argmax())
        if surplus[host_index] * candidate_hosts[host_index] < 0.5:
            return Outcome.EXHAUSTED
        is_partner = (state.assignment != UNASSIGNED) & (surplus < 0)[state.assignment]
        partners = np.flatnonzero(is_swappable & is_partner)
        if len(partners) > _MAX_PARTNERS:
            partners = random.choice(partners, _MAX_PARTNERS, replace=False)
        residents = np.array(context.list_residents(host_index), np.intp)
        residents = residents[is_swappable[residents]][:_MAX_RESIDENTS]
        gain = _apply_best_swap(context, host_index, residents, partners, mb_per_core)
        candidate_hosts[host_index] = gain > 0
        gained_cores += gain
        return Outcome.IMPROVED if gain else Outcome.REJECTED

    context.search.run(
        {"defragmenting_swap": swap_on_next_host},
        stop_when(lambda: gained_cores >= required_cores),
        stop_after_failures(_MAX_CONSECUTIVE_FAILURES),
    )
    return []


def _apply_best_swap(
    context: RebalanceContext,
    host_index: int,
    residents: Indexes,
    partners: Indexes,
    mb_per_core: float,
) -> float:
    """Apply the swap that gains the most usable cores per added move, and return that gain."""
    free_cores, free_mb = context.get_available(CORES), context.get_available(MEMORY)

    def compute_gain(cores: Floats, memory_mb: Floats, hosts: int | Indexes) -> Floats:
        before = np.minimum(free_cores[hosts], free_mb[hosts] / mb_per_core)
        after = np.minimum(free_cores[hosts] + cores, (free_mb[hosts] + memory_mb) / mb_per_core)
        return np.where(after < 0, -np.inf, after - before)

    core_delta = context.weights.min_cores[residents, None] - context.weights.min_cores[partners]
    memory_delta = context.vm_memory_mb[residents, None] - context.vm_memory_mb[partners]
    gains = compute_gain(core_delta, memory_delta, host_index)
    gains += compute_gain(-core_delta, -memory_delta, context.state.assignment[partners])
    added_moves = context.unmoved_vms * 1.0
    scores = gains / (0.2 + added_moves[residents, None] + added_moves[partners])
    for _ in range(_MAX_SWAP_ATTEMPTS if scores.size else 0):
        row, column = divmod(int(scores.argmax()), len(partners))
        if gains[row, column] < 0.1:
            break
        if try_swap(context, residents.item(row), partners.item(column)):
            return float(gains[row, column])
        scores[row], scores[:, column] = -np.inf, -np.inf
        gains[row], gains[:, column] = 0, 0
    return 0.0


def pair_to_free_cores(chain: EjectionChain, unassigned_vms: list[int]) -> list[int]:
    """Free cores on the hosts that have memory available."""
    context = chain.context
    has_memory = context.get_available(MEMORY) >= context.vm_memory_mb[unassigned_vms].mean()
    required_cores, _ = compute_demand(context, unassigned_vms)
    free_cores_by_pairing(chain, required_cores, has_memory & context.open_hosts)
    return []


def relocate_to_free_memory(chain: EjectionChain, unassigned_vms: list[int]) -> list[int]:
    """Free memory on the hosts that have cores available, by moving VMs to idle threads."""
    context = chain.context
    required_mb = context.vm_memory_mb[unassigned_vms].sum()
    hosts = context.open_hosts & context.target_hosts & (context.get_available(CORES) > 0)
    for host_index in np.flatnonzero(hosts).tolist():
        for vm_index in context.list_movable_vms(host_index):
            if required_mb <= 0 or context.budget.is_exhausted():
                return []
            if context.weights.min_cores[vm_index] < 1 and relocate_to_idle_thread(
                context, vm_index, context.get_available(CORES) <= 0
            ):
                required_mb -= context.vm_memory_mb[vm_index]
    return []


def spread_memory_heavy_vms(chain: EjectionChain, unassigned_vms: list[int]) -> list[int]:
    """Move VMs with much memory per core to hosts with surplus memory, evicting VMs there."""
    context, state = chain.context, chain.context.state
    required_cores, mb_per_core = compute_demand(context, unassigned_vms)
    # In cores' worth of memory.
    excess_memory = context.vm_memory_mb / mb_per_core - context.weights.min_cores
    excess_memory[context.pinned_vms] = 0
    surplus = _compute_core_surplus(context, mb_per_core)
    all_evicted_vms: list[int] = []
    for source in np.argsort(-surplus)[: np.count_nonzero(surplus >= 1)].tolist():
        vm_index = max(context.list_movable_vms(source), key=excess_memory.item, default=None)
        if vm_index is None or excess_memory[vm_index] < 1:
            continue
        # The move must reduce the difference between the surpluses of the two hosts.
        targets = (surplus < 0) & (surplus[source] - surplus > excess_memory[vm_index])
        if required_cores <= 0 or not targets.any() or context.budget.is_exhausted():
            break
        targets &= surplus <= np.median(surplus[targets])
        checkpoint = state.create_checkpoint()
        state.move_vm(vm_index, UNASSIGNED)
        if evicted_vms := chain.evictor.insert_vm(vm_index, targets):
            target = state.assignment[vm_index]
            required_cores -= min(surplus[source], -surplus[target], excess_memory[vm_index])
            surplus[target] = 0
            all_evicted_vms += evicted_vms
        else:
            state.restore_checkpoint(checkpoint)
    return all_evicted_vms
