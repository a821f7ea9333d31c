"""Packs unassigned VMs onto the open hosts: best fit, then evictions and defragmentation."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from corepair.solver.local_search import defragment
from corepair.solver.local_search.domain_pairing import free_cores_by_pairing
from corepair.solver.local_search.driver import Outcome, stop_when
from corepair.solver.local_search.ejection_chain import EjectionChain
from corepair.solver.local_search.relocate import relocate_to_idle_thread
from corepair.solver.state import CORES, DEDICATED_CORES, MEMORY, Floats

Defragmenter = Callable[[EjectionChain, list[int]], list[int]]

_DEFRAGMENTERS: Sequence[Defragmenter] = (
    defragment.swap_to_match_demand,
    defragment.relocate_to_free_memory,
    defragment.pair_to_free_cores,
    defragment.spread_memory_heavy_vms,
)
_FIRST_PASS_MAX_FAILURES = 10
_SKEW_WEIGHT = 16
"""The weight of skewed free capacity in a host's score, relative to that of a loose fit."""


class Reinserter:
    """Methods return the VMs that stay unassigned. `max_failures` limits the ejection chain."""

    def __init__(self, chain: EjectionChain) -> None:
        self._chain, self._context, self._weights = chain, chain.context, chain.context.weights
        self._mb_per_core, self._skew_price = 1.0, 0.0

    def reinsert_vms(self, vm_indexes: list[int], max_failures: int) -> list[int]:
        context, weights = self._context, self._weights
        vm_indexes = [
            vm_index
            for vm_index in vm_indexes
            if context.budget.is_exhausted()
            or not relocate_to_idle_thread(context, vm_index, context.open_hosts)
        ]
        self._free_required_cores(vm_indexes)
        targets = context.open_hosts & context.target_hosts
        cores, memory_mb = (context.sum_available(c, targets) for c in (CORES, MEMORY))
        self._mb_per_core = max(memory_mb, 1) / max(cores, 1)
        core_price = min(weights.core_price, weights.memory_price * self._mb_per_core)
        self._skew_price = core_price * _SKEW_WEIGHT
        return self.assign_remaining_vms(vm_indexes, max_failures)

    def assign_remaining_vms(self, vm_indexes: list[int], max_failures: int) -> list[int]:
        """Continue `reinsert_vms` with the same prices, for example after opening a host."""
        vm_indexes = self._chain.assign_vms(vm_indexes, self._choose_host)
        vm_indexes = self._defragment_hosts(vm_indexes, _DEFRAGMENTERS[:1])
        # A short first pass assigns the large VMs. It leaves small ones, which are easier to fit.
        for limit in min(max_failures, _FIRST_PASS_MAX_FAILURES), max_failures:
            if vm_indexes and limit and self._context.check_move_limit(1):
                vm_indexes = self._chain.assign_vms(vm_indexes, self._choose_host, limit)
                vm_indexes = self._defragment_hosts(vm_indexes, _DEFRAGMENTERS)
        return vm_indexes

    def _choose_host(self, vm_index: int) -> int | None:
        """Prefer the fewest stranded threads, then the origin, then low skew and a tight fit."""
        context, weights, vm = self._context, self._weights, self._context.state.vms[vm_index]
        fit = context.evaluate_fit(vm_index)
        hosts = np.flatnonzero(fit.hosts)
        if not len(hosts):
            return None
        cores = context.get_available(DEDICATED_CORES if vm.dedicated else CORES)[hosts]
        memory_mb = context.get_available(MEMORY)[hosts]
        cores_after, mb_after = cores - fit.cores[hosts], memory_mb - vm.memory_mb
        skew = self._compute_skew(cores_after, mb_after) - self._compute_skew(cores, memory_mb)
        slack = cores_after * weights.core_price + mb_after * weights.memory_price
        is_origin = hosts == context.state.origin.item(vm_index)
        score = (
            fit.stranded_threads[hosts] * 1e3 - is_origin * 1e2 + skew * self._skew_price + slack
        )
        return int(hosts[score.argmin()])

    def _compute_skew(self, cores: Floats, memory_mb: Floats) -> Floats:
        """Estimate, in cores, the free capacity of one resource that the other does not match."""
        memory_in_cores = memory_mb / self._mb_per_core
        return np.asarray((cores - memory_in_cores) ** 2 / (cores + memory_in_cores + 1e-9))

    def _free_required_cores(self, vm_indexes: list[int]) -> None:
        """Pair VMs in each migration domain until it has the cores for its unassigned VMs."""
        context, origin = self._context, self._context.state.origin
        is_unassigned = np.zeros(len(origin), np.bool_)
        is_unassigned[vm_indexes] = True
        for domain in np.unique(context.migration_domain[origin[vm_indexes]]):
            in_domain = context.migration_domain == domain
            cores = self._weights.compute_min_shared_cores(is_unassigned & in_domain[origin])
            hosts = in_domain & context.open_hosts
            cores -= context.sum_available(CORES, hosts & context.target_hosts)
            free_cores_by_pairing(self._chain, cores, hosts)

    def _defragment_hosts(
        self, vm_indexes: list[int], defragmenters: Sequence[Defragmenter]
    ) -> list[int]:
        context, state, sizes = self._context, self._context.state, self._weights.sizes

        def try_defragmenter(defragmenter: Defragmenter) -> Outcome:
            nonlocal vm_indexes
            checkpoint = state.create_checkpoint()
            unassigned_vms = vm_indexes + defragmenter(self._chain, vm_indexes)
            unassigned_vms = self._chain.assign_vms(unassigned_vms, self._choose_host)
            if sizes[unassigned_vms].sum() < sizes[vm_indexes].sum() - 1e-9:
                vm_indexes = unassigned_vms
                return Outcome.IMPROVED
            state.restore_checkpoint(checkpoint)
            return Outcome.EXHAUSTED

        context.search.run(
            {function.__name__: partial(try_defragmenter, function) for function in defragmenters},
            stop_when(lambda: not vm_indexes or not context.check_move_limit(2)),
        )
        return vm_indexes
