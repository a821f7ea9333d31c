"""The pattern LP of Gilmore and Gomory (1961), solved by column generation.

A pattern is the count of each item on one host. Every price vector gives a valid Lagrangian bound,
so column generation may stop at any iteration.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from corepair.solver.budget import TimeBudget
from corepair.solver.column_generation.pricing import Knapsack
from corepair.solver.linear_program import Column, LinearProgram
from corepair.solver.state import Floats, Ints, Mask

DEFAULT_WORK_LIMIT = 1_500_000_000
"""In knapsack table cells: about two seconds."""
_MIN_ITERATIONS = 20
_WORK_PER_COLUMN = 6_000
_MAX_COLUMNS_PER_ITERATION = 300
_SMOOTHING = 0.5
_TOLERANCE = 1e-6


@dataclass(frozen=True, slots=True)
class PatternSolution:
    bound: float
    """A lower bound on host costs plus the penalties of unplaced items."""
    patterns: list[tuple[int, Ints, float]]
    """The host class, the count of each item, and the fractional number of such hosts."""
    cost: float
    """The objective value of `patterns`."""
    work: int


def solve_pattern_lp(
    sizes: Ints,
    counts: Ints,
    capacities: Ints,
    supply: Ints,
    costs: Floats,
    allowed: Mask,
    budget: TimeBudget,
    *,
    cost_model: Ints,
    penalties: Floats | None = None,
    initial_patterns: Iterable[tuple[int, Ints]] = (),
    known_bound: float = 0.0,
    work_limit: int = DEFAULT_WORK_LIMIT,
) -> PatternSolution | None:
    """Cover `counts` items with `supply` hosts of each class, at integer `costs` per host.

    The axes are `sizes[cost_model, item, resource]`, `capacities[host_class, resource]` and
    `allowed[item, host_class]`. The two resources are cores and memory. Returns None if the problem
    is too large for `work_limit`, or if `budget` expires before the first solution.
    """
    if not len(counts) or not len(capacities):
        return None
    if penalties is None:
        penalties = np.full(len(counts), costs @ supply + 1.0)
    # An item that exceeds a capacity need not be forbidden there, so more classes share a knapsack.
    fits = (sizes[cost_model] <= capacities[:, None]).all(axis=2)
    partition = _partition_host_classes(allowed.T & fits, ~allowed.T & fits, cost_model)

    def build_knapsacks(optimistic: bool) -> list[Knapsack]:
        return [
            Knapsack(sizes[model], counts * items, capacities[classes], optimistic=optimistic)
            for model, items, _, classes in partition
        ]

    def price_patterns(prices: Floats, knapsacks: list[Knapsack]) -> tuple[float, Ints]:
        """Return the Lagrangian bound at `prices`, and the best pattern of each host class."""
        values, patterns = np.zeros(len(supply)), np.zeros((len(supply), len(counts)), np.int64)
        for (*_, classes), knapsack in zip(partition, knapsacks, strict=True):
            values[classes], patterns[classes] = knapsack.find_best_patterns(prices)
        return float(prices @ counts + supply @ np.minimum(costs - values, 0)), patterns

    knapsacks = build_knapsacks(optimistic=False)
    pricing_work = sum(knapsack.work for knapsack in knapsacks)
    if pricing_work * _MIN_ITERATIONS > work_limit or budget.is_exhausted():
        return None
    master = _MasterProblem(counts, supply, costs, penalties)
    for host_class, pattern in initial_patterns:
        master.add_pattern(host_class, np.minimum(pattern, counts))
    bound, best_prices, work, has_new_columns = -math.inf, None, 0, True
    while has_new_columns:
        if not master.lp.solve_to_optimality(budget):
            return None
        cost, (prices, supply_prices) = master.lp.objective_value, master.read_duals()
        work += len(master.columns) * _WORK_PER_COLUMN
        is_gap_closed = max(bound, known_bound) - _TOLERANCE > math.ceil(cost - _TOLERANCE) - 1
        if is_gap_closed or work > work_limit or budget.is_exhausted():
            break
        # Dual smoothing (Wentges, 1997) damps the oscillation of the master's prices.
        price_vectors = [prices]
        if best_prices is not None:
            price_vectors.insert(0, _SMOOTHING * best_prices + (1 - _SMOOTHING) * prices)
        for price_vector in price_vectors:
            new_bound, patterns = price_patterns(price_vector, knapsacks)
            work += pricing_work
            if new_bound > bound:
                bound, best_prices = new_bound, price_vector
            gains, column_count = patterns @ prices - costs - supply_prices, len(master.columns)
            best_classes = np.argsort(-gains, kind="stable")[:_MAX_COLUMNS_PER_ITERATION]
            for host_class in best_classes[gains[best_classes] > _TOLERANCE].tolist():
                master.add_pattern(host_class, patterns[host_class])
            if has_new_columns := len(master.columns) > column_count:
                break
    if best_prices is not None and not all(knapsack.is_exact for knapsack in knapsacks):
        bound = price_patterns(best_prices, build_knapsacks(optimistic=True))[0]
    return PatternSolution(max(bound - _TOLERANCE, 0.0), master.read_patterns(), cost, work)


def _partition_host_classes(
    allowed: Mask, forbidden: Mask, cost_model: Ints
) -> list[tuple[int, Mask, Mask, list[int]]]:
    """Return each knapsack's cost model, allowed items, forbidden items and host classes."""
    partition: list[tuple[int, Mask, Mask, list[int]]] = []
    for index in np.flatnonzero(allowed.any(axis=1)).tolist():
        for model, allowed_items, forbidden_items, classes in partition:
            conflicts = (allowed[index] & forbidden_items) | (forbidden[index] & allowed_items)
            if model == cost_model[index] and not conflicts.any():
                allowed_items |= allowed[index]
                forbidden_items |= forbidden[index]
                classes.append(index)
                break
        else:
            masks = allowed[index].copy(), forbidden[index].copy()
            partition.append((cost_model[index], *masks, [index]))
    return partition


class _MasterProblem:
    """The LP restricted to the patterns generated so far."""

    def __init__(self, counts: Ints, supply: Ints, costs: Floats, penalties: Floats) -> None:
        self.lp = LinearProgram(warm_start=True)
        self.columns: dict[tuple[int, bytes], Column] = {}
        self._costs, self._penalties = costs, penalties
        self._demand_rows = [self.lp.add_row(lower=count) for count in counts.tolist()]
        self._supply_rows = [self.lp.add_row(upper=count) for count in supply.tolist()]
        for row, penalty in zip(self._demand_rows, penalties.tolist(), strict=True):
            self.lp.add_column(penalty, [(row, 1)])

    def add_pattern(self, host_class: int, pattern: Ints) -> None:
        if (key := (host_class, pattern.tobytes())) not in self.columns and pattern.any():
            items = np.flatnonzero(pattern).tolist()
            coefficients = [(self._demand_rows[item], int(pattern[item])) for item in items]
            coefficients.append((self._supply_rows[host_class], 1))
            self.columns[key] = self.lp.add_column(float(self._costs[host_class]), coefficients)

    def read_duals(self) -> tuple[Floats, Floats]:
        """Return the price of each item, and of each host class."""
        prices = np.array([row.dual_value() for row in self._demand_rows]).clip(0, self._penalties)
        return prices, -np.array([row.dual_value() for row in self._supply_rows])

    def read_patterns(self) -> list[tuple[int, Ints, float]]:
        return [
            (host_class, np.frombuffer(pattern, np.int64), host_count)
            for (host_class, pattern), column in self.columns.items()
            if (host_count := column.solution_value()) > _TOLERANCE
        ]
