"""Runs the planners of a request, and keeps the best assignment whose migrations can be ordered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from corepair.placement.demand import compute_host_demand
from corepair.placement.model import Fleet
from corepair.placement.plan import OBJECTIVES, Objective
from corepair.solver.bounds.move_count import compute_min_moves
from corepair.solver.budget import TimeBudget
from corepair.solver.cp_sat.rebalancing import is_small_enough, solve_exactly
from corepair.solver.failover.spare_hosts import FailoverAssessment, SpareHostSelector
from corepair.solver.local_search.domain_pairing import MOVES_PER_THREAD, count_stranded_threads
from corepair.solver.local_search.driver import LocalSearch
from corepair.solver.local_search.ejection_chain import EjectionChain
from corepair.solver.local_search.relocate import revert_redundant_migrations
from corepair.solver.migration.cycle_removal import remove_cycles
from corepair.solver.migration.ordering import MigrationStep, order_migrations
from corepair.solver.planners import violations
from corepair.solver.planners.balance import balance_demand
from corepair.solver.planners.consolidate import compute_moves_per_host, consolidate_hosts
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.planners.pair import pair_vms
from corepair.solver.planners.repair import repair_violations
from corepair.solver.state import Indexes

_MAX_ATTEMPTS = 4


class Score(NamedTuple):
    """Compared lexicographically. Lower is better."""

    violation_count: int
    relative_excess: float
    cost: float
    """The steps, plus the goal's objective converted to moves."""
    migrated_memory_mb: int


@dataclass(frozen=True, slots=True)
class Solution:
    assignment: Indexes
    steps: list[MigrationStep]
    score: Score


class PlanSearch:
    """After `run_stages`, the context's assignment is that of `best`."""

    def __init__(
        self, fleet: Fleet, context: RebalanceContext, report_progress: Callable[[str], None]
    ) -> None:
        self._context, self._state, self._report_progress = context, context.state, report_progress
        self._chain = EjectionChain(context)
        self._spare_selector = SpareHostSelector(fleet, context)
        self._goal = context.request.goal
        rates = {"pair": MOVES_PER_THREAD, "consolidate": compute_moves_per_host(context)}
        self._moves_per_unit = rates.get(self._goal, 1e9)
        self.best = self._repaired = self._build_solution([])
        self.bound: float = 0
        self.failover = FailoverAssessment()
        self.deadlocked_vms: set[int] = set()
        """VMs that had a target which no order of migrations could reach."""
        self.is_limited_by_failover = False

    def run_stages(self) -> None:
        for stage in self._run_repair, self._run_goal, self._select_spares, self._preserve_failover:
            stage()

    def _run_repair(self) -> None:
        if self.best.score.violation_count:
            self._report_progress("Repairing")
            self._run_planner(repair_violations)
            self.bound = compute_min_moves(self._context)
            if self.best.score.violation_count or len(self.best.steps) > self.bound:
                exact_bound = self._run_cp_sat("moves", 0)
                self.bound = max(compute_min_moves(self._context), exact_bound)
        self._repaired = self.best

    def _run_goal(self) -> None:
        if (objective := OBJECTIVES[self._goal]) == "moves":
            return
        planners: dict[str, Callable[[EjectionChain], float]] = {
            "pair": pair_vms,
            "balance": lambda chain: balance_demand(chain.context),
            "consolidate": lambda chain: consolidate_hosts(chain, self._report_progress),
        }
        self._context.moves_are_optional = True
        self.best = self._repaired = self._build_solution(self._repaired.steps)
        self.bound = self._run_planner(planners[self._goal]) or 0
        if self._goal != "balance" and (
            self._state.move_count or self._evaluate_goal() > self.bound
        ):
            self.bound = max(self.bound, self._run_cp_sat(objective, self._moves_per_unit))

    def _select_spares(self) -> None:
        self.failover = self._spare_selector.assess_failover()

    def _preserve_failover(self) -> None:
        """Drop optional moves that cost the fleet its N+1, or that only turn hosts into spares."""
        context, repaired = self._context, self._repaired
        is_consolidating = self._goal == "consolidate"
        if not context.request.n_plus_one or self.best is repaired:
            return
        if self.failover.is_as_safe_as(FailoverAssessment()) and not is_consolidating:
            return
        bound, move_limit_reached = self.bound, context.move_limit_reached
        context.load_solution(repaired.assignment)
        baseline = self._spare_selector.assess_failover()
        baseline_host_count = context.used_host_count + len(baseline.spares)
        context.load_solution(self.best.assignment)
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            saves_hosts = context.used_host_count + len(self.failover.spares) < baseline_host_count
            is_safe = self.failover.is_as_safe_as(baseline)
            if is_safe and (saves_hosts or not is_consolidating or context.request.spare_hosts):
                break
            self.is_limited_by_failover = True
            context.max_moves = (self._state.move_count + len(repaired.steps)) // 2
            self.best, self.failover = repaired, baseline
            context.load_solution(repaired.assignment)
            if is_safe or attempt == _MAX_ATTEMPTS or context.budget.is_exhausted():
                break
            self._run_goal()
            self._select_spares()
        self.bound, context.move_limit_reached = bound, move_limit_reached

    def _run_cp_sat(self, objective: Objective, moves_per_unit: float) -> int:
        context = self._context
        if not is_small_enough(context):
            return 0
        context.open_hosts = context.usable_hosts.copy()
        bound = solve_exactly(context, objective, moves_per_unit)
        self._record_solution(self._order_steps()[0])
        context.load_solution(self.best.assignment)
        return bound

    def _run_planner(self, planner: Callable[[EjectionChain], float | None]) -> float | None:
        """Improve `best`, and return the bound of the first attempt.

        A retry forbids the moves that were deadlocked, and allows for steps to temporary hosts.
        """
        context, initial_assignment, bounds = self._context, self.best.assignment, []
        for _ in range(_MAX_ATTEMPTS):
            bounds.append(planner(self._chain))
            steps, deadlocked = self._order_steps()
            self._record_solution(steps)
            for vm_index, target in deadlocked.items():
                context.forbid_move(vm_index, target)
            self.deadlocked_vms.update(deadlocked)
            if excess_steps := self._count_excess_steps(steps):
                context.max_moves = self._state.move_count - excess_steps
                context.move_limit_reached = True
                context.load_solution(initial_assignment)
            if not (excess_steps or deadlocked) or context.budget.is_exhausted():
                break
        context.load_solution(self.best.assignment)
        return bounds[0]

    def _order_steps(self) -> tuple[list[MigrationStep], dict[int, int]]:
        context, is_optional = self._context, self._context.moves_are_optional
        steps, deadlocked = order_migrations(context)
        if deadlocked and not (is_optional and self._goal in ("pair", "balance")):
            # Moves that only freed capacity for deadlocked VMs are reverted, without a time limit.
            context.open_hosts = context.usable_hosts & (self._state.used | (not is_optional))
            revert_redundant_migrations(
                context, context.list_moved_vms(), LocalSearch(TimeBudget())
            )
            steps, _ = order_migrations(context)
        return remove_cycles(context, steps), deadlocked

    def _count_excess_steps(self, steps: list[MigrationStep]) -> int:
        max_moves = self._context.request.max_moves
        return 0 if max_moves is None else max(len(steps) - max_moves, 0)

    def _record_solution(self, steps: list[MigrationStep]) -> None:
        solution = self._build_solution(steps)
        if not self._count_excess_steps(steps) and solution.score < self.best.score:
            self.best = solution

    def _evaluate_goal(self) -> float:
        state = self._state
        if self._goal == "balance":
            return sum(
                compute_host_demand(vms.values(), load.capacity) ** 2
                * max(load.capacity.physical.cores, 1)
                for vms, load in zip(state.occupancy.residents.values(), state.loads, strict=True)
            )
        if self._goal == "consolidate":
            return self._context.used_host_count
        return count_stranded_threads(state)

    def _build_solution(self, steps: list[MigrationStep]) -> Solution:
        context, state = self._context, self._state
        hosts = violations.list_overfull_hosts(context)
        hosts = [index for index in hosts if violations.predict_excess(context, index)]
        misplaced_member_count = sum(
            violations.predict_members(context, members).count_misplaced()
            for members in violations.list_violated_groups(context)
        )
        limits = (limit for index in hosts for limit in state.loads[index].list_exceeded_limits())
        goal_cost = (
            self._evaluate_goal() * self._moves_per_unit if context.moves_are_optional else 0
        )
        score = Score(
            violation_count=len(context.list_misplaced_vms()) + len(hosts) + misplaced_member_count,
            relative_excess=sum(1 - limit.capacity / limit.used for limit in limits),
            cost=goal_cost + len(steps),
            migrated_memory_mb=sum(state.vms[step.vm_index].memory_mb for step in steps),
        )
        return Solution(state.assignment.copy(), steps, score)
