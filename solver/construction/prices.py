"""Price vectors: surrogate weights that reduce sizes and capacities to one dimension."""

import numpy as np

from corepair.solver.construction.problem import PackingProblem
from corepair.solver.state import CORES, MEMORY, Floats, Ints

_CORE_SHARES = np.linspace(0, 1, 21)[:, None]
_TOLERANCE = 1e-9


def _compute_unit_prices(problem: PackingProblem) -> Floats:
    """Row `resource` prices only that resource, so that its total demand costs 1."""
    demand = problem.counts @ problem.sizes.min(axis=0)
    return np.diag(np.where(demand > 0, 1 / np.maximum(demand, 1), 0))


def generate_price_vectors(problem: PackingProblem) -> list[Floats]:
    """Return convex combinations of cores and memory, then each other requested resource."""
    unit_prices = _compute_unit_prices(problem)
    combinations = _CORE_SHARES * unit_prices[CORES] + (1 - _CORE_SHARES) * unit_prices[MEMORY]
    return [*combinations, *(prices for prices in unit_prices[MEMORY + 1 :] if prices.any())]


def find_tightest_prices(problem: PackingProblem) -> Floats:
    """Return the prices under which the demand needs the most hosts. Memory is never free."""
    candidates = generate_price_vectors(problem)[1 : len(_CORE_SHARES) - 1]
    balanced_prices = candidates[len(candidates) // 2]
    counted_prices = _compute_unit_prices(problem)[problem.ranking_columns[MEMORY + 1 :]]
    candidates += [0.9 * prices + 0.1 * balanced_prices for prices in counted_prices]
    return max(candidates, key=lambda prices: compute_fractional_host_count(problem, prices, 1))


def compute_fractional_host_count(problem: PackingProblem, prices: Floats, weight: float) -> float:
    """Return the number of empty hosts that a divisible demand of `weight` needs.

    If all hosts are not enough, the result is their number plus the shortfall.
    """
    values = np.where(problem.usable_hosts, problem.free @ prices, 0)
    weight -= values[problem.used].sum() + _TOLERANCE
    totals = np.cumsum(np.append(0, np.sort(values[~problem.used & (values > 0)])[::-1]))
    if weight > totals[-1]:
        return float(len(values) + weight - totals[-1])
    return float(np.interp(weight, totals, np.arange(len(totals))))


def sort_by_vcpu_density(problem: PackingProblem, prices: Floats) -> tuple[Ints, Floats, Floats]:
    """Return the items by descending vCPUs per weight, and prefix sums of weight and of vCPUs."""
    weights = problem.compute_weights(prices)
    order = np.argsort(weights / problem.vcpus, kind="stable")
    weight_sums = np.cumsum(np.append(0, (weights * problem.counts)[order]))
    vcpu_sums = np.cumsum(np.append(0.0, (problem.vcpus * problem.counts)[order]))
    return order, weight_sums, vcpu_sums


def compute_max_vcpus(problem: PackingProblem, prices: Floats) -> float:
    """Return the fractional-knapsack upper bound on the vCPUs that can be placed."""
    capacity = (problem.free @ prices)[problem.usable_hosts].sum() + _TOLERANCE
    return float(np.interp(capacity, *sort_by_vcpu_density(problem, prices)[1:]))
