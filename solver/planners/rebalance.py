"""The entry point of rebalancing: searches for a plan, and verifies it with the plan checker."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from corepair.placement.checker import find_violations
from corepair.placement.formatting import format_truncated_list
from corepair.placement.model import Fleet
from corepair.placement.occupancy import Occupancy
from corepair.placement.plan import Plan, PlanStatus, summarize_occupancy
from corepair.placement.plan_checker import verify_plan
from corepair.solver.budget import TimeBudget
from corepair.solver.migration.blocked_vms import explain_blocked_vms
from corepair.solver.migration.explanations import MoveExplainer
from corepair.solver.migration.waves import build_waves
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.planners.plan_search import PlanSearch
from corepair.solver.planners.request import DEFAULT_TIME_LIMIT, RebalanceRequest, validate_request


def plan_rebalance(
    fleet: Fleet,
    request: RebalanceRequest,
    progress: Callable[[str], None] | None = None,
    should_stop: Callable[[], bool] | None = None,
) -> Plan:
    """Returns the best plan found before the time limit, or before `should_stop` returns true.

    A search that neither of them ends is deterministic.
    """
    validate_request(request, fleet)
    budget = TimeBudget(request.time_limit or DEFAULT_TIME_LIMIT, should_stop)
    occupancy = Occupancy(fleet)
    initial_violations = find_violations(occupancy)
    initial_summary = summarize_occupancy(occupancy, initial_violations)
    context = RebalanceContext(fleet, request, budget)
    # Ordering and verification cannot be interrupted, and take about twice as long as this setup.
    budget.seconds -= min(2 * budget.elapsed_seconds, budget.seconds / 3)
    search = PlanSearch(fleet, context, progress or (lambda _: None))
    search.run_stages()
    context.search.log_statistics()

    state, steps, spares = context.state, search.best.steps, search.failover.spares
    explainer = MoveExplainer(context, steps, initial_violations)
    waves = tuple(tuple(map(explainer.build_move, wave)) for wave in build_waves(context, steps))
    verify_plan(occupancy, waves, request.limits)
    remaining_violations = find_violations(occupancy)
    context.moves_are_optional, context.open_hosts = False, context.usable_hosts.copy()
    emptied_hosts = np.unique(state.origin[~state.used[state.origin]])
    plan = Plan(
        goal=request.goal,
        waves=waves,
        before=initial_summary,
        after=summarize_occupancy(occupancy, remaining_violations),
        status="feasible",
        bound=search.bound,
        blocked=explain_blocked_vms(context, remaining_violations, search.deadlocked_vms),
        limits=request.limits,
        emptied=tuple(name for i in emptied_hosts if (name := state.host_names[i]) not in spares),
        spares=spares,
        n_plus_one_result=search.failover.verdict,
    )
    notes = tuple(_generate_notes(plan, context, search))
    return replace(plan, status=_get_status(plan, context), notes=notes)


def _get_status(plan: Plan, context: RebalanceContext) -> PlanStatus:
    if plan.value <= plan.bound and not plan.blocked:
        return "optimal"
    if (stop_reason := context.budget.stop_reason) is not None:
        return "time_limit" if stop_reason == "time_limit" else "interrupted"
    return "move_limit" if context.move_limit_reached else "feasible"


def _generate_notes(plan: Plan, context: RebalanceContext, search: PlanSearch) -> Iterator[str]:
    request, failover = context.request, search.failover
    if down_hosts := [*dict.fromkeys(m.source for m in plan.moves if m.kind == "evacuate")]:
        yield (
            f"The VMs of {format_truncated_list(down_hosts)} restart elsewhere. Make sure first "
            "that a host that is down is powered off: a VM that runs twice can corrupt its disks."
        )
    if request.goal == "drain" and context.usable_hosts.all():
        yield "There is no host to drain: none is named, and all are active."
    for hosts, template in (
        (failover.lost, "The plan costs N+1: the VMs of {} could not all restart."),
        (failover.lacking, "The fleet lacks N+1, with the plan or without, for {}."),
        (
            failover.unknown + failover.unknown_after_failing,
            "N+1 is unknown for {}: the search reached its limit.",
        ),
    ):
        if hosts:
            yield template.format(format_truncated_list(hosts))
    if search.is_limited_by_failover:
        yield "The plan stops short of its goal in order to keep N+1."
    if len(failover.spares) < request.spare_hosts:
        yield f"Only {len(failover.spares)} of the {request.spare_hosts} spare hosts are empty."
