"""A diving heuristic: fix the pattern LP's integer hosts, and solve the residual problem again."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from corepair.solver.budget import TimeBudget
from corepair.solver.column_generation.patterns import (
    DEFAULT_WORK_LIMIT,
    PatternSolution,
    solve_pattern_lp,
)
from corepair.solver.column_generation.size_classes import build_size_classes, disaggregate_plan
from corepair.solver.construction.aggregate_lp import plan_from_quotas, solve_aggregate_lp
from corepair.solver.construction.context import CORES_AND_MEMORY
from corepair.solver.construction.greedy_fill import complete_plan, plan_greedy_fill
from corepair.solver.construction.problem import PackingProblem, Plan, merge_plans
from corepair.solver.filters import fits_within
from corepair.solver.state import CORES, DEDICATED_CORES, THREADS, Ints

MAX_ITEM_TYPES = 160
_MAX_HOST_CLASSES = 2_500
_MAX_UNAGGREGATED_ITEMS = 120
_MAX_SIZE_CLASSES = 80
_MIN_BUNDLES_FOR_QUOTAS = 100
_MAX_DEPTH = 30
_WORK_PER_BUNDLE = 3_000_000
_WORK_PER_FILLED_HOST = 500_000


def compute_work_limit(problem: PackingProblem) -> int:
    """The limit for all pattern LPs of `problem`. With few bundles, CP-SAT is faster."""
    return min(int(problem.counts.sum()) * _WORK_PER_BUNDLE, 2 * DEFAULT_WORK_LIMIT)


def solve_relaxation(
    problem: PackingProblem,
    host_classes: list[list[int]],
    initial_patterns: Iterable[tuple[int, Ints]],
    known_bound: float,
    budget: TimeBudget,
    work_limit: int,
) -> PatternSolution | None:
    """Solve the pattern LP over cores and memory. `initial_patterns` are (host, pattern) pairs."""
    if problem.item_count > MAX_ITEM_TYPES or not 0 < len(host_classes) <= _MAX_HOST_CLASSES:
        return None
    hosts = [members[0] for members in host_classes]
    classes = {host: index for index, members in enumerate(host_classes) for host in members}
    return solve_pattern_lp(
        problem.sizes[:, :, CORES_AND_MEMORY],
        problem.counts,
        problem.free[hosts][:, CORES_AND_MEMORY],
        np.array([len(members) for members in host_classes], np.int64),
        np.where(problem.used[hosts], 0.0, 1.0),
        np.array([problem.find_feasible_items(host) for host in hosts]).T,
        budget,
        cost_model=problem.cost_model[hosts],
        penalties=(problem.vcpus * problem.vcpu_penalty).astype(np.float64),
        initial_patterns=((classes[h], pattern) for h, pattern in initial_patterns if h in classes),
        known_bound=known_bound,
        work_limit=min(work_limit, DEFAULT_WORK_LIMIT),
    )


def list_plan_patterns(problem: PackingProblem, plan: Plan) -> list[tuple[int, Ints]]:
    patterns = [(host, np.zeros_like(problem.counts)) for host in plan]
    for host, pattern in patterns:
        pattern[list(plan[host])] = list(plan[host].values())
    return patterns


def plan_by_diving(problem: PackingProblem, budget: TimeBudget) -> Plan:
    dedicated_counts = problem.counts * problem.sizes[:, :, DEDICATED_CORES].any(axis=0)
    if dedicated_counts.any():
        # The pattern LP models only shared cores and memory, so dedicated VMs are planned first.
        plan = plan_greedy_fill(replace(problem, counts=dedicated_counts), budget)
        residual = replace(problem.subtract_plan(plan), counts=problem.counts - dedicated_counts)
        plan = merge_plans(plan, plan_by_diving(residual, budget))
        if problem.counts.sum() < _MIN_BUNDLES_FOR_QUOTAS:
            return plan
        quotas = solve_aggregate_lp(problem, budget).quotas
        return min(plan, plan_from_quotas(problem, quotas, budget), key=problem.compute_cost)
    needs_classes = problem.item_count > _MAX_UNAGGREGATED_ITEMS
    if needs_classes and (classes := build_size_classes(problem, _MAX_SIZE_CLASSES)):
        plan = disaggregate_plan(problem, classes, _run_dive(classes.problem, budget))
        return complete_plan(problem, plan, budget)
    return _run_dive(problem, budget)


def _run_dive(problem: PackingProblem, budget: TimeBudget) -> Plan:
    """Complete the fixed hosts greedily at each depth, and return the best complete plan."""
    best_plan = plan_greedy_fill(problem, budget)
    aggregate = solve_aggregate_lp(problem, budget)
    target_cost = math.ceil(aggregate.bound) + int(problem.used.sum())
    has_quotas = problem.counts.sum() >= _MIN_BUNDLES_FOR_QUOTAS and len(aggregate.quotas) > 1
    if has_quotas and problem.compute_cost(best_plan) > target_cost:
        quota_plan = plan_from_quotas(problem, aggregate.quotas, budget)
        best_plan = min(best_plan, quota_plan, key=problem.compute_cost)
    residual, residual_plan, work_limit = problem, best_plan, compute_work_limit(problem)
    fixed_plan: Plan = {}
    patterns: list[tuple[int, Ints]] = []
    for _ in range(_MAX_DEPTH):
        if problem.compute_cost(best_plan) <= target_cost or budget.is_exhausted():
            break
        # A hybrid host is limited by its threads, so that whole cores never exceed them.
        lp_problem = replace(residual, free=residual.free.copy(), eligible=residual.eligible.copy())
        lp_problem.free[:, CORES] = residual.free[:, [CORES, THREADS]].min(axis=1)
        lp_problem.eligible[:, list(fixed_plan)] = False
        classes, used_count = lp_problem.group_equivalent_hosts(), int(residual.used.sum())
        patterns += list_plan_patterns(problem, residual_plan)
        known_bound = target_cost - used_count
        solution = solve_relaxation(lp_problem, classes, patterns, known_bound, budget, work_limit)
        if solution is None or not solution.patterns:
            break
        work_limit -= solution.work + len(residual_plan) * _WORK_PER_FILLED_HOST
        target_cost = max(target_cost, math.ceil(solution.cost + used_count - 1e-6))
        if problem.compute_cost(best_plan) <= target_cost:
            break
        patterns = [(classes[index][-1], pattern) for index, pattern, _ in solution.patterns]
        rounded_plan = _round_solution(residual, classes, solution)
        fixed_plan, residual = fixed_plan | rounded_plan, residual.subtract_plan(rounded_plan)
        residual_plan = plan_greedy_fill(residual, budget)
        best_plan = min(best_plan, merge_plans(fixed_plan, residual_plan), key=problem.compute_cost)
        if not rounded_plan:
            break
    return best_plan


def _round_solution(
    problem: PackingProblem, host_classes: list[list[int]], solution: PatternSolution
) -> Plan:
    """Round each pattern's host count down, and the largest to at least 1.

    A pattern that exceeds a resource which the LP does not model is skipped.
    """
    remaining_counts, stacks = problem.counts.copy(), [members[::-1] for members in host_classes]
    plan: Plan = {}
    patterns = sorted(solution.patterns, key=lambda entry: -entry[2])
    for rank, (host_class, pattern, host_count) in enumerate(patterns):
        hosts = stacks[host_class]
        for _ in range(min(max(int(host_count + 1e-6), rank == 0), len(hosts))):
            host, pattern = hosts[-1], np.minimum(pattern, remaining_counts)
            usage = pattern @ problem.sizes[problem.cost_model[host]]
            if not pattern.any() or not fits_within(usage, problem.free[host]):
                break
            remaining_counts -= pattern
            items = np.flatnonzero(pattern).tolist()
            plan[hosts.pop()] = {item: int(pattern[item]) for item in items}
    return plan
