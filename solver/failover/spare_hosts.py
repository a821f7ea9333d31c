"""Selects the empty hosts that stay powered on, so that the fleet survives any one host failure."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from corepair.placement.model import Fleet
from corepair.placement.plan import FailoverResult
from corepair.solver.failover.simulator import (
    FailoverImpact,
    FailoverSimulator,
    classify_impact,
    combine_verdicts,
)
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import CORES, MEMORY


@dataclass(frozen=True, slots=True)
class FailoverAssessment:
    spares: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()
    """Hosts whose failure the fleet survives before the plan, but not after it."""
    lacking: tuple[str, ...] = ()
    """Hosts whose failure it survives neither before nor after the plan."""
    unknown: tuple[str, ...] = ()
    """Hosts that may be `lost`: the search before or after the plan reached its limit."""
    unknown_after_failing: tuple[str, ...] = ()
    """Hosts that fail before the plan and are undecided after it, which is no regression."""
    verdict: FailoverResult | None = None
    """For the whole fleet after the plan. None unless the request sets `n_plus_one`."""

    def is_as_safe_as(self, baseline: "FailoverAssessment") -> bool:
        at_risk = {*baseline.lost, *baseline.unknown}
        return set(self.lost) <= set(baseline.lost) and set(self.unknown) <= at_risk


class SpareHostSelector:
    def __init__(self, fleet: Fleet, context: RebalanceContext) -> None:
        self._fleet, self._context = fleet, context

    @cached_property
    def _simulator_before_plan(self) -> FailoverSimulator:
        request = self._context.request
        targets = self._fleet.hosts.keys() - request.closed_hosts - request.frozen_hosts
        return FailoverSimulator(self._fleet, targets, request.unobserved_hosts)

    def assess_failover(self) -> FailoverAssessment:
        """Select the spares for the current assignment, largest first."""
        context, state, request = self._context, self._context.state, self._context.request
        names = state.host_names
        order = np.lexsort((-state.capacity[:, MEMORY], -state.capacity[:, CORES] * state.width))
        empty_hosts = [names[index] for index in order[(context.target_hosts & ~state.used)[order]]]
        spares = empty_hosts[: request.spare_hosts]
        if not request.n_plus_one:
            return FailoverAssessment(tuple(spares))
        moves = {state.vms[i].name: names[state.assignment[i]] for i in context.list_moved_vms()}
        targets = {names[index] for index in np.flatnonzero(context.target_hosts)}
        fleet = self._fleet.with_placements(moves)
        simulator = FailoverSimulator(fleet, targets, request.unobserved_hosts)
        running_hosts = targets.difference(empty_hosts[request.spare_hosts :])
        impacts: dict[FailoverImpact, list[str]] = defaultdict(list)
        verdicts: list[FailoverResult] = []
        for failed_host in simulator.occupied_hosts:
            if not (result := simulator.simulate_failure([failed_host], running_hosts)).unplaced:
                continue
            all_running = len(running_hosts) == len(targets)
            best_result = result if all_running else simulator.simulate_failure([failed_host])
            if best_result.unplaced:
                verdicts.append(best_result.capacity_verdict)
                baseline = self._simulator_before_plan.simulate_failure([failed_host])
                impacts[classify_impact(baseline.capacity_verdict, verdicts[-1])].append(
                    failed_host
                )
                continue
            while result.unplaced:
                reach = context.get_reach(state.vm_indexes[next(iter(result.unplaced))]).targets
                candidates = [name for name in empty_hosts if name not in running_hosts]
                required = [name for name in candidates if name in best_result.restarts.values()]
                if not required:
                    break  # All hosts of a feasible failover are already running.
                reachable = (name for name in candidates if reach[state.host_indexes[name]])
                spares.append(next(reachable, required[0]))
                running_hosts.add(spares[-1])
                result = simulator.simulate_failure([failed_host], running_hosts)
        return FailoverAssessment(
            spares=tuple(spares),
            lost=tuple(impacts["lost"]),
            lacking=tuple(impacts["lacking"]),
            unknown=tuple(impacts["unknown"]),
            unknown_after_failing=tuple(impacts["none"]),
            verdict=combine_verdicts(verdicts),
        )
