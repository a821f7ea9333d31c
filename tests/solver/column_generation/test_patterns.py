import math

import numpy as np

from corepair.solver.budget import TimeBudget
from corepair.solver.column_generation.patterns import solve_pattern_lp


def solve_lp(sizes, counts, capacities, supply, costs=None, allowed=None, **options):
    costs = np.ones(len(capacities)) if costs is None else np.array(costs, float)
    allowed = np.ones((len(sizes), len(capacities)), bool) if allowed is None else np.array(allowed)
    arrays = map(np.array, ([sizes], counts, capacities, supply))
    cost_model = np.zeros(len(capacities), np.int64)
    return solve_pattern_lp(*arrays, costs, allowed, TimeBudget(), cost_model=cost_model, **options)


def test_bound_accounts_for_unusable_capacity():
    # The items are 60 cores in all, but only one fits each host of 10.
    assert math.ceil(solve_lp([[6, 1]], [10], [[10, 100]], [20]).bound) == 10


def test_patterns_fit_their_hosts_and_cover_the_items():
    sizes, counts = np.array([[6, 10], [4, 90], [1, 5]]), np.array([10, 10, 7])
    capacities, supply = np.array([[10, 100], [7, 20]]), np.array([10, 5])
    solution = solve_lp(sizes, counts, capacities, supply)
    assert all(
        (pattern @ sizes <= capacities[host_class]).all()
        for host_class, pattern, _ in solution.patterns
    )
    assert (
        sum(pattern * host_count for _, pattern, host_count in solution.patterns) >= counts - 1e-6
    ).all()
    assert 10 < solution.bound <= solution.cost <= 12


def test_zero_cost_hosts_take_only_allowed_items():
    problem = [[5, 1], [5, 1]], [4, 4], [[10, 100], [10, 100]], [9, 9], [0, 1]
    assert solve_lp(*problem).bound == 0
    assert math.ceil(solve_lp(*problem, allowed=[[True, True], [False, True]]).bound) == 2


def test_problem_above_the_work_limit_returns_none():
    assert solve_lp([[6, 1]], [10], [[10, 100]], [20], work_limit=1) is None
