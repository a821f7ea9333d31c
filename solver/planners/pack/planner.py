"""Chooses hosts for all VMs of a fleet that have none. VMs that have a host stay on it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from corepair.placement.checker import verify_placements
from corepair.placement.errors import InputError, format_unknown_name
from corepair.placement.model import Fleet
from corepair.placement.rejections import RejectionSummary
from corepair.solver.budget import TimeBudget
from corepair.solver.planners.pack import stages
from corepair.solver.planners.pack.objective import FULL_LOAD, Criterion
from corepair.solver.planners.pack.search import PackingSearch
from corepair.solver.planners.pack.unplaced import place_or_reject_remaining_vms
from corepair.solver.state import UNASSIGNED
from corepair.solver.strategy import STRATEGIES, Strategy

PackingStatus = Literal["optimal", "feasible", "time_limit", "stopped"]
ReportedObjective = Literal["vcpus_placed", "soft_group_misses", "hosts_used", "peak_load"]

IMPROVEMENT_STAGES = (
    ("solving the pattern LP", stages.reconstruct_by_diving),
    ("tightening the bound", stages.tighten_bounds),
    ("pairing stranded threads", stages.reduce_stranded_threads),
    ("searching with CP-SAT", stages.optimize_with_cp_sat),
    ("pairing stranded threads", stages.reduce_stranded_threads),
)
"""The progress message and the function of each stage after the first packing."""

DEFAULT_TIME_LIMIT = 300.0
"""In seconds. The stages normally reach their deterministic work limits much earlier."""
_MIN_CONSTRUCTION_SECONDS = 1.0
"""The first packing and its verification may take this long even if `time_limit` is shorter."""
_MIN_GREEDY_SECONDS = 0.1
_STOP_GRACE_SECONDS = 1.0
"""How long a stopped search may spend on the reasons for its rejections."""
_FINALIZATION_TIME_FACTOR = 4.0
"""The time to verify and explain a result, as a multiple of the time to load the fleet."""
_REPORTED_OBJECTIVES: Mapping[Criterion, ReportedObjective] = {
    "unplaced": "vcpus_placed",
    "misses": "soft_group_misses",
    "hosts": "hosts_used",
    "peak": "peak_load",
}


@dataclass(frozen=True, slots=True)
class PackingResult:
    placements: dict[str, str]
    """The host of each VM that was placed, in the fleet's order."""
    unplaced: dict[str, RejectionSummary]
    hosts_used: int
    hosts_bound: int
    """A lower bound for every feasible packing that places as many vCPUs."""
    gap: float
    """The distance from `value` to `bound`, as a share of the larger."""
    status: PackingStatus
    seconds: float
    stranded_threads: int
    strategy: Strategy
    objective: ReportedObjective
    """The strategy's first criterion that is not proven optimal, or else its last."""
    value: float
    bound: float
    soft_group_misses: int
    """The VMs that would have to move for every soft group to hold."""


def pack_fleet(
    fleet: Fleet,
    strategy: Strategy = "balanced",
    time_limit: float | None = None,
    progress: Callable[[str], None] | None = None,
    should_stop: Callable[[], bool] | None = None,
    *,
    improvement_time_limit: float | None = None,
) -> PackingResult:
    """Return the best packing found, verified by the checker.

    `improvement_time_limit` ends only the improvement stages, so 0 stops after the first packing.
    Both limits are seconds from the call. The result is deterministic unless a limit or
    `should_stop` ends the search.
    """
    if strategy not in STRATEGIES:
        raise InputError(format_unknown_name("strategy", strategy, STRATEGIES))
    time_limit = DEFAULT_TIME_LIMIT if time_limit is None else time_limit
    if not 0 < time_limit < math.inf:
        raise InputError(f"the time limit must be a number of seconds above 0, not {time_limit}")
    budget = TimeBudget(time_limit, should_stop)
    construction_budget = TimeBudget(max(time_limit, _MIN_CONSTRUCTION_SECONDS), should_stop)
    search = PackingSearch(fleet, strategy, construction_budget)
    reserved_seconds = _FINALIZATION_TIME_FACTOR * budget.elapsed_seconds

    def report_progress(message: str) -> None:
        if progress is not None:
            is_placed, hosts = search.context.state.assignment != UNASSIGNED, search.score["hosts"]
            progress(f"{is_placed.sum():,} of {len(is_placed):,} VMs on {hosts:,} hosts: {message}")

    report_progress("finding a first packing")
    search_seconds = time_limit - reserved_seconds
    budget.seconds = max(search_seconds, budget.elapsed_seconds + _MIN_GREEDY_SECONDS)
    stages.construct_first_packing(search, budget)

    if improvement_time_limit is not None:
        search_seconds = min(search_seconds, improvement_time_limit)
    budget.seconds, search.driver.budget = search_seconds, budget
    for message, run_stage in IMPROVEMENT_STAGES:
        if search.context.state.vms and not budget.is_exhausted():
            report_progress(message)
            run_stage(search)
    search.driver.log_statistics()

    report_progress("checking")
    seconds = max(
        construction_budget.remaining_seconds - reserved_seconds / 2, reserved_seconds / 4
    )
    if budget.stop_reason == "stopped":
        seconds = min(seconds, _STOP_GRACE_SECONDS + reserved_seconds)
    final_budget = TimeBudget(seconds, None if budget.stop_reason else should_stop)
    unplaced = place_or_reject_remaining_vms(search.context, strategy, final_budget)
    search.update_score()
    status: PackingStatus = budget.stop_reason or final_budget.stop_reason or "feasible"
    return _build_result(search, strategy, unplaced, status)


def _build_result(
    search: PackingSearch,
    strategy: Strategy,
    unplaced: dict[str, RejectionSummary],
    status: PackingStatus,
) -> PackingResult:
    """`status` applies unless the packing is proven optimal."""
    state = search.context.state
    pairs = zip(state.vms, state.assignment.tolist(), strict=True)
    placements = {vm.name: state.host_names[host] for vm, host in pairs if host != UNASSIGNED}
    occupancy = verify_placements(search.fleet, placements)
    open_criterion = search.find_open_criterion()
    criterion = open_criterion or search.primary_criteria[-1]
    value, bound, gap = search.compute_gap(criterion)
    return PackingResult(
        placements=placements,
        unplaced=unplaced,
        hosts_used=occupancy.hosts_used,
        hosts_bound=search.compute_hosts_bound(),
        gap=gap,
        status=status if open_criterion else "optimal",
        seconds=search.budget.elapsed_seconds,
        stranded_threads=occupancy.stranded_threads,
        strategy=strategy,
        objective=_REPORTED_OBJECTIVES[criterion],
        value=value / FULL_LOAD if criterion == "peak" else value,
        bound=bound / FULL_LOAD if criterion == "peak" else bound,
        soft_group_misses=search.score["misses"],
    )


def serialize_packing(result: PackingResult) -> dict[str, Any]:
    """Return JSON data. Each rejection appears as a message, and as host counts by cause."""
    summaries = {id(summary): summary for summary in result.unplaced.values()}
    messages = {key: str(summary) for key, summary in summaries.items()}
    return {
        "strategy": result.strategy,
        "status": result.status,
        "objective": result.objective,
        "value": result.value,
        "bound": result.bound,
        "gap": round(result.gap, 6),
        "hosts_used": result.hosts_used,
        "hosts_bound": result.hosts_bound,
        "stranded_threads": result.stranded_threads,
        "soft_group_misses": result.soft_group_misses,
        "seconds": round(result.seconds, 3),
        "placements": result.placements,
        "unplaced": {name: messages[id(summary)] for name, summary in result.unplaced.items()},
        "causes": {name: dict(summary.causes) for name, summary in result.unplaced.items()},
    }
