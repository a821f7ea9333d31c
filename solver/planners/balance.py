"""The balance planner equalizes utilization: a host's core demand per physical core."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from corepair.placement.demand import compute_core_demand
from corepair.solver.equivalence_classes import index_cost_models
from corepair.solver.local_search.driver import Outcome, as_operator
from corepair.solver.local_search.swap import try_swap
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import CORES, Floats

TOLERANCE = 0.1
"""No VM moves between two hosts whose utilization differs by this much or less."""
_MIN_GAIN = 0.002
"""A move must lower the higher utilization of its two hosts by this much."""
_STRANDING_FACTOR = 0.5
"""Scales the gain of a move that strands threads."""
_MAX_SWAP_VMS = 8
_MAX_SWAP_PARTNERS = 32


def balance_demand(context: RebalanceContext) -> float:
    """Returns a lower bound on the peak utilization."""
    planner = _BalancePlanner(context)
    stages = {
        "relocate_sweep": partial(planner.sweep_hosts, planner.relocate_vm, revisit_hosts=True),
        "swap_sweep": partial(planner.sweep_hosts, planner.swap_vms, revisit_hosts=False),
    }
    context.search.run({name: as_operator(stage) for name, stage in stages.items()})
    return planner.compute_bound()


class _BalancePlanner:
    def __init__(self, context: RebalanceContext) -> None:
        self._context, self._state = context, context.state
        models, self._host_class = index_cost_models(context.state)
        self._demand: Floats = np.array(
            [[compute_core_demand(vm, c) for c in models] for vm in context.state.vms]
        ).reshape(len(context.state.vms), len(models))
        """By VM and host class. The hosts of one class charge each VM the same demand."""
        self._cores: Floats = np.maximum(context.state.max_request[:, CORES], 1)
        self._utilization = np.array([*map(self._compute_utilization, range(len(self._cores)))])

    def _compute_utilization(self, host_index: int) -> float:
        demands = self._demand[
            self._context.list_residents(host_index), self._host_class[host_index]
        ]
        return float(demands.sum() / self._cores[host_index])

    def sweep_hosts(self, offload: Callable[[int], int | None], *, revisit_hosts: bool) -> bool:
        """Apply `offload` to the busiest host on which it has not failed, until none is left.

        `offload` returns the other host that it changed, or None. Returns whether any succeeded.
        """
        context, utilization = self._context, self._utilization
        candidates = context.usable_hosts & self._state.used

        def offload_busiest_host() -> Outcome:
            min_utilization = utilization[context.target_hosts].min(initial=np.inf)
            if utilization[candidates].max(initial=0) - min_utilization <= TOLERANCE:
                return Outcome.EXHAUSTED
            source = int(np.where(candidates, utilization, -1).argmax())
            target = offload(source)
            candidates[source] = revisit_hosts and target is not None
            if target is None:
                return Outcome.REJECTED
            utilization[[source, target]] = list(map(self._compute_utilization, (source, target)))
            return Outcome.IMPROVED

        return context.search.run({offload.__name__: offload_busiest_host})

    def relocate_vm(self, source: int) -> int | None:
        """Make the move that most lowers the higher utilization of its two hosts."""
        context, utilization = self._context, self._utilization
        is_less_utilized = utilization < utilization[source] - TOLERANCE
        best_gain, best_move = 0.0, None
        evaluated_keys = set()
        for vm_index in self._sort_by_demand(source):
            decrease = self._demand[vm_index, self._host_class[source]] / self._cores[source]
            if decrease <= best_gain or decrease < _MIN_GAIN:
                break
            key = decrease, context.get_equivalence_key(vm_index)
            added_moves = not context.is_moved(vm_index)
            if key in evaluated_keys or not context.check_move_limit(added_moves):
                continue
            evaluated_keys.add(key)
            fit = context.evaluate_fit(vm_index)
            new_utilization = utilization + self._demand[vm_index][self._host_class] / self._cores
            gains = np.minimum(decrease, utilization[source] - new_utilization)
            gains[~(fit.hosts & is_less_utilized) | (gains < _MIN_GAIN)] = 0
            released_threads = context.compute_released_cost(vm_index)[1]
            gains[fit.stranded_threads > released_threads] *= _STRANDING_FACTOR
            target = int((gains - 1e-6 * new_utilization).argmax())
            if gains[target] > best_gain:
                best_gain, best_move = gains[target], (vm_index, target)
        if best_move is None:
            return None
        self._state.move_vm(*best_move)
        return best_move[1]

    def _sort_by_demand(self, host_index: int) -> list[int]:
        context, demand = self._context, self._demand[:, self._host_class[host_index]]
        return sorted(
            context.list_movable_vms(host_index),
            key=lambda i: (-demand[i], not context.is_moved(i), context.vm_memory_mb[i]),
        )

    def swap_vms(self, source: int) -> int | None:
        """Swap a VM for one with less demand, for hosts that are too full for a single move."""
        context, state, utilization = self._context, self._state, self._utilization
        is_target = (utilization < utilization[source] - TOLERANCE) & context.target_hosts
        partners = np.flatnonzero(is_target[state.assignment] & ~context.pinned_vms)
        if not len(partners) or not context.check_move_limit(2):
            return None
        targets = state.assignment[partners]
        source_class, target_classes = self._host_class[source], self._host_class[targets]
        for vm_index in self._sort_by_demand(source)[:_MAX_SWAP_VMS]:
            demand, free_mb = self._demand[vm_index], state.free_memory_mb
            decrease = demand[source_class] - self._demand[partners, source_class]
            increase = demand[target_classes] - self._demand[partners, target_classes]
            new_gap = utilization[source] - utilization[targets] - increase / self._cores[targets]
            gains = np.minimum(decrease / self._cores[source], new_gap)
            memory_delta = context.vm_memory_mb[vm_index] - context.vm_memory_mb[partners]
            gains[(memory_delta > free_mb[targets]) | (-memory_delta > free_mb[source])] = 0
            gains[~context.find_reachable_hosts(vm_index)[targets]] = 0
            positions = np.flatnonzero(gains >= TOLERANCE / 4)
            for position in positions[np.argsort(-gains[positions])[:_MAX_SWAP_PARTNERS]].tolist():
                if try_swap(context, vm_index, partners.item(position)):
                    return int(targets[position])
        return None

    def compute_bound(self) -> float:
        """The maximum of: a migration domain's mean, a host's pinned VMs, and any one VM."""
        context, state = self._context, self._state
        if not len(state.vms):
            return 0.0
        min_demand = self._demand.min(axis=1)
        bound = float((context.sum_by_host(min_demand * context.pinned_vms) / self._cores).max())
        for domain in np.unique(context.migration_domain):
            hosts = (context.migration_domain == domain) & (context.usable_hosts | state.used)
            if (demands := min_demand[hosts[state.assignment]]).size:
                cores = self._cores[hosts]
                bound = max(bound, demands.sum() / cores.sum(), demands.max() / cores.max())
        return math.floor(bound * 1e4 + 1e-6) / 1e4
