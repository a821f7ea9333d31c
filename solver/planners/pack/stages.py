"""The stages of packing. Each improvement stage returns early if the bounds rule out a gain."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from corepair.placement.model import VM, Fleet
from corepair.solver.budget import TimeBudget
from corepair.solver.column_generation.diving import plan_by_diving
from corepair.solver.construction.context import PackingContext
from corepair.solver.construction.greedy_fill import plan_greedy_fill
from corepair.solver.construction.least_loaded_greedy import plan_least_loaded
from corepair.solver.construction.next_fit import plan_next_fit
from corepair.solver.construction.pipeline import Heuristic, construct_packing
from corepair.solver.construction.problem import PackingProblem, Plan, merge_plans
from corepair.solver.cp_sat.neighborhoods import generate_neighborhoods
from corepair.solver.local_search.driver import Outcome, stop_after_failures, stop_when
from corepair.solver.local_search.load_leveling import level_loads
from corepair.solver.local_search.thread_pairing import pair_stranded_threads
from corepair.solver.planners.pack.objective import Criterion, Score
from corepair.solver.planners.pack.search import PackingSearch

_MAX_VM_HOST_PAIRS = 4_000
"""Up to this size, CP-SAT solves the whole fleet. Above it, CP-SAT solves neighborhoods."""
_WORK_LIMITS = (
    (24, 10.0, 0.4, 0.1),
    (40, 2.0, 0.2, 0.03),
    (80, 0.5, 0.1, 0.0),
    (math.inf, 0.2, 0.0, 0.0),
)
"""The maximum VM count, and deterministic seconds in total, for the peak and for each tie-break."""
_CP_SAT_IMPORT_SECONDS = 0.4
_NEIGHBORHOOD_WORK_LIMIT = 0.05
_GAP_TOLERANCE = 0.005
"""The gap at which the neighborhood search stops."""
_MAX_CONSECUTIVE_FAILURES = 4


def construct_first_packing(search: PackingSearch, greedy_budget: TimeBudget) -> None:
    """Run a greedy heuristic until `greedy_budget` expires, and next fit for what remains."""
    minimizes_hosts = search.objective.strategy == "pack" or search.physical_fleet
    heuristic = plan_greedy_fill if minimizes_hosts else _bind_least_loaded(search)

    def plan_with_fallback(problem: PackingProblem, _: TimeBudget) -> Plan:
        plan = heuristic(problem, greedy_budget)
        if greedy_budget.stop_reason:
            return merge_plans(plan, plan_next_fit(problem.subtract_plan(plan)))
        return plan

    _try_construction(search, plan_with_fallback, search.physical_fleet)


def reconstruct_by_diving(search: PackingSearch) -> None:
    if search.physical_fleet and search.find_open_criterion():
        _try_construction(search, plan_by_diving, search.physical_fleet)
        if search.find_open_criterion() in ("unplaced", "misses", "peak"):
            _try_construction(search, _bind_least_loaded(search))
    criterion = search.find_open_criterion()
    if criterion == "unplaced" or (criterion and search.objective.strategy == "pack"):
        _try_construction(search, plan_by_diving)
    soft_groups = {name for name, group in search.fleet.groups.items() if group.soft}
    if soft_groups and search.find_open_criterion() == "unplaced":
        vms = {
            vm.name: replace(vm, groups=tuple(n for n in vm.groups if n not in soft_groups))
            for vm in search.context.state.vms
            if not soft_groups.isdisjoint(vm.groups)
        }
        relaxed_fleet = replace(search.fleet, vms={**search.fleet.vms, **vms})
        _try_construction(search, plan_by_diving, relaxed_fleet)


def tighten_bounds(search: PackingSearch) -> None:
    criterion = search.find_open_criterion()
    if search.physical_bounds and criterion == "hosts":
        search.physical_bounds.tighten_with_lp(search.budget)
    elif criterion in ("unplaced", "hosts"):
        search.bounds.tighten_with_lp(search.budget)


def reduce_stranded_threads(search: PackingSearch) -> None:
    if search.score["stranded"] > search.compute_lower_bounds(search.score)["stranded"]:
        pair_stranded_threads(search.context, search.objective, search.driver)
        if search.objective.strategy == "spread":
            level_loads(search.context, search.objective, search.driver)
        search.update_score()


def optimize_with_cp_sat(search: PackingSearch) -> None:
    hosts, vms = np.flatnonzero(search.context.is_open).tolist(), search.context.state.vms
    if len(vms) * len(hosts) > _MAX_VM_HOST_PAIRS:
        if (criterion := search.find_open_criterion()) not in (None, "peak"):
            _search_neighborhoods(search, criterion)
        return
    _, total, peak, tie_break = next(row for row in _WORK_LIMITS if len(vms) <= row[0])
    work_limits: dict[Criterion, float] = dict.fromkeys(search.objective.criteria, tie_break)
    work_limits |= dict.fromkeys(search.primary_criteria, total)
    work_limits["peak"] = peak
    lower_bounds = search.compute_lower_bounds(search.score)
    if any(work_limits[c] and search.score[c] > lower_bounds[c] for c in search.objective.criteria):
        search.proven_bounds = _run_cp_sat(search, hosts, vms, work_limits)


def _bind_least_loaded(search: PackingSearch) -> Heuristic:
    return partial(
        plan_least_loaded,
        capacity=search.context.capacity,
        reference_capacity=search.objective.reference_capacity,
        minimize_waste=search.objective.strategy == "spread",
    )


def _try_construction(
    search: PackingSearch, heuristic: Heuristic, fleet_variant: Fleet | None = None
) -> None:
    """Construct a packing from scratch, and make it the incumbent if it is better.

    `fleet_variant` has the same hosts and VMs in the same order, with other ratios or groups.
    """
    if search.budget.is_exhausted():
        return
    context = search.context
    if fleet_variant or context.state.move_count:  # An empty incumbent is reused.
        context = PackingContext(fleet_variant or search.fleet)
    construct_packing(context, heuristic, search.budget)
    if fleet_variant:
        assignment, context = context.state.assignment, PackingContext(search.fleet)
        context.state.apply_assignment(assignment)
        if fleet_variant is search.physical_fleet:  # The remaining VMs need overcommit.
            construct_packing(context, _bind_least_loaded(search), search.budget)
    if search.objective.strategy != "pack":
        level_loads(context, search.objective, search.driver)
    if search.objective.is_better(score := search.objective.compute_score(context), search.score):
        search.context, search.score = context, score


def _search_neighborhoods(search: PackingSearch, criterion: Criterion) -> None:
    neighborhoods = generate_neighborhoods(search.context, criterion)

    def solve_next_neighborhood() -> Outcome:
        if (neighborhood := next(neighborhoods, None)) is None:
            return Outcome.EXHAUSTED
        previous_value = search.score[criterion]
        _run_cp_sat(search, *neighborhood, {criterion: _NEIGHBORHOOD_WORK_LIMIT})
        return Outcome.IMPROVED if search.score[criterion] < previous_value else Outcome.REJECTED

    search.driver.run(
        {"cp_sat_neighborhood": solve_next_neighborhood},
        stop_after_failures(_MAX_CONSECUTIVE_FAILURES),
        stop_when(lambda: search.compute_gap(criterion)[2] <= _GAP_TOLERANCE),
    )


def _run_cp_sat(
    search: PackingSearch, hosts: list[int], vms: Sequence[VM], work_limits: dict[Criterion, float]
) -> Score:
    is_imported = "ortools.sat.python.cp_model" in sys.modules
    if not is_imported and search.budget.is_exhausted(_CP_SAT_IMPORT_SECONDS):
        return {}
    from corepair.solver.cp_sat.packing import reoptimize_hosts

    return reoptimize_hosts(search, hosts, vms, work_limits)
