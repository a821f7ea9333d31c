"""The incumbent packing of one planner run, with its score and its lower bounds."""

from dataclasses import replace
from decimal import Decimal
from itertools import compress

import numpy as np

from corepair.placement.model import Fleet
from corepair.solver.bounds.packing import PackingBounds
from corepair.solver.budget import TimeBudget
from corepair.solver.construction.context import PackingContext
from corepair.solver.local_search.driver import LocalSearch
from corepair.solver.planners.pack.objective import (
    FULL_LOAD,
    OVERCOMMIT_COLUMNS,
    Criterion,
    PackingObjective,
    Score,
)
from corepair.solver.state import Mask
from corepair.solver.strategy import Strategy


class PackingSearch:
    """`context` holds the best packing so far, and `score` is its score."""

    def __init__(self, fleet: Fleet, strategy: Strategy, budget: TimeBudget) -> None:
        self.fleet, self.driver = fleet, LocalSearch(budget)
        self.context = context = PackingContext(fleet)
        self.bounds = bounds = PackingBounds(context)
        self.objective = objective = PackingObjective(context, strategy)
        min_peak = self._compute_min_peak(bounds.max_vcpus)
        if objective.strategy == "spread":
            objective.target_load = min_peak
        self.score = self._initial_score = objective.compute_score(context)
        self.proven_bounds: Score = {}
        self.physical_fleet: Fleet | None = None
        """Under `balanced`, the fleet without overcommit, if the placeable VMs may all fit it."""
        self.physical_bounds: PackingBounds | None = None
        if objective.strategy == "balanced" and min_peak <= FULL_LOAD:
            # Overcommitted hosts keep their ratios in the bounds, since only a rise is ruled out.
            excess = (context.compute_usage() - context.max_request)[:, OVERCOMMIT_COLUMNS]
            bounds = PackingBounds(PackingContext(_cap_ratios(fleet, excess.max(axis=1) <= 0)))
            if bounds.max_vcpus >= self.bounds.max_vcpus:
                self.physical_fleet = _cap_ratios(fleet, np.ones_like(context.is_open))
                self.physical_bounds = bounds

    @property
    def budget(self) -> TimeBudget:
        return self.driver.budget

    @property
    def primary_criteria(self) -> tuple[Criterion, ...]:
        """The criteria that determine the gap and the status. The others break ties."""
        strategy = self.objective.strategy
        overcommits = self.score["excess"] > self._initial_score["excess"]
        levels_load = strategy == "spread" or (strategy == "balanced" and overcommits)
        return "unplaced", "misses", "peak" if levels_load else "hosts"

    def update_score(self) -> None:
        """Call this after changing `context`."""
        self.context.state.discard_checkpoints()
        self.score = self.objective.compute_score(self.context)

    def compute_lower_bounds(self, score: Score) -> Score:
        """Bound each criterion, given that those of higher priority are no worse than `score`."""
        initial, bounds = self._initial_score, self.bounds
        placed_vcpus = initial["unplaced"] - score["unplaced"]
        is_complete = placed_vcpus == bounds.placeable_vcpus
        hosts = bounds.compute_min_hosts(placed_vcpus)
        if self.physical_bounds and score["excess"] == initial["excess"]:
            hosts = max(hosts, self.physical_bounds.compute_min_hosts(placed_vcpus))
        misses = initial["misses"] + (bounds.min_soft_group_misses if is_complete else 0)
        if is_complete and score["misses"] == misses:
            hosts = max(hosts, bounds.min_hosts_for_soft_groups)
        lower_bounds: Score = initial | {
            "unplaced": initial["unplaced"] - bounds.max_vcpus,
            "misses": misses,
            "hosts": hosts,
            "peak": max(initial["peak"], self._compute_min_peak(placed_vcpus)),
            "stranded": bounds.min_stranded_threads if is_complete else 0,
            "scarcity": 0,
        }
        return {c: max(bound, self.proven_bounds.get(c, 0)) for c, bound in lower_bounds.items()}

    def find_open_criterion(self) -> Criterion | None:
        """Return the first primary criterion that is above its lower bound."""
        lower_bounds = self.compute_lower_bounds(self.score)
        return next((c for c in self.primary_criteria if self.score[c] > lower_bounds[c]), None)

    def compute_gap(self, criterion: Criterion) -> tuple[int, int, float]:
        """Return the value, bound and relative gap. For `unplaced` they count placed vCPUs."""
        value, bound = self.score[criterion], self.compute_lower_bounds(self.score)[criterion]
        if criterion == "unplaced":
            total_vcpus = self._initial_score[criterion]
            value, bound = total_vcpus - value, total_vcpus - bound
        return value, bound, abs(value - bound) / max(value, bound, 1)

    def compute_hosts_bound(self) -> int:
        """Bound the hosts of any packing that places as many vCPUs, whatever its strategy."""
        groups = (self.fleet.groups[name] for vm in self.context.state.vms for name in vm.groups)
        if self.objective.strategy == "pack" and not any(group.soft for group in groups):
            return self.compute_lower_bounds(self.score)["hosts"]
        placed_vcpus = self._initial_score["unplaced"] - self.score["unplaced"]
        return self.bounds.compute_min_hosts(placed_vcpus)

    def _compute_min_peak(self, vcpus: int) -> int:
        if "peak" not in self.objective.criteria:
            return 0
        return self.bounds.compute_min_peak_load(
            self.objective.reference_capacity, FULL_LOAD, vcpus
        )


def _cap_ratios(fleet: Fleet, selected_hosts: Mask) -> Fleet:
    hosts, one = dict(fleet.hosts), Decimal(1)
    for host in compress(fleet.hosts.values(), selected_hosts):
        cpu_ratio, memory_ratio = min(host.cpu_ratio, one), min(host.memory_ratio, one)
        hosts[host.name] = replace(host, cpu_ratio=cpu_ratio, memory_ratio=memory_ratio)
    return replace(fleet, hosts=hosts)
