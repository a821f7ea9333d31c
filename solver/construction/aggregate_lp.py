"""An LP relaxation that assigns fractional item counts to host pools, for a bound and quotas.

It is weaker than the pattern LP where few items fill a host, but it covers every resource and
scales to any number of items and host classes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from corepair.solver.budget import TimeBudget
from corepair.solver.column_generation.size_classes import build_size_classes
from corepair.solver.construction.greedy_fill import complete_plan, plan_greedy_fill
from corepair.solver.construction.problem import PackingProblem, Plan, merge_plans
from corepair.solver.filters import fits_within
from corepair.solver.linear_program import LinearProgram
from corepair.solver.state import CORES, MEMORY, THREADS, Floats, Ints

_MAX_VARIABLES = 25_000
_MAX_POOLS = 1_000
_MAX_UNAGGREGATED_ITEMS = 1_000
"""Up to this many items, coarser pools are used instead of size classes."""
_MIN_SIZE_CLASSES = 100

HostPool = list[list[int]]
"""Host classes with one cost model, all used or all empty. The LP sums their free capacity."""
Quotas = list[tuple[list[int], Floats]]
"""For each pool, the hosts that the LP opens and the fractional count of each item."""


@dataclass(frozen=True, slots=True)
class AggregateSolution:
    bound: float
    """A lower bound on the hosts opened plus the penalties for unplaced vCPUs."""
    quotas: Quotas


def solve_aggregate_lp(problem: PackingProblem, budget: TimeBudget) -> AggregateSolution:
    """The bound is the Lagrangian dual at the LP's resource prices.

    That is valid for any prices, so size classes and rounding errors in the LP cannot break it.
    """
    for pools in _generate_partitions(problem):
        max_items, lp_problem = _MAX_VARIABLES // len(pools), problem
        if problem.item_count > max_items:
            if problem.item_count <= _MAX_UNAGGREGATED_ITEMS or max_items < _MIN_SIZE_CLASSES:
                continue
            if (size_classes := build_size_classes(problem, max_items)) is None:
                continue
            lp_problem = size_classes.problem
        if (solution := _solve_for_pools(lp_problem, pools, budget)) is None:
            break
        prices, quotas = solution
        bound = _compute_dual_bound(problem, pools, prices)
        return AggregateSolution(bound, quotas if lp_problem is problem else [])
    return AggregateSolution(0.0, [])


def plan_from_quotas(problem: PackingProblem, quotas: Quotas, budget: TimeBudget) -> Plan:
    """If items remain unplaced, a second attempt plans those items first."""
    plan = _fill_quotas(problem, quotas, budget)
    if (is_unplaced := problem.subtract_plan(plan).counts > 0).any():
        head = plan_greedy_fill(replace(problem, counts=problem.counts * is_unplaced), budget)
        tail = _fill_quotas(problem.subtract_plan(head), quotas, budget)
        return min(plan, merge_plans(head, tail), key=problem.compute_cost)
    return plan


def _fill_quotas(problem: PackingProblem, quotas: Quotas, budget: TimeBudget) -> Plan:
    plan: Plan = {}
    remaining_counts = problem.counts.copy()
    for hosts, quota in quotas:
        eligible = np.zeros_like(problem.eligible)
        eligible[:, hosts] = problem.eligible[:, hosts]
        counts = np.minimum(quota.round().astype(np.int64), remaining_counts)
        pool_plan = plan_greedy_fill(replace(problem, counts=counts, eligible=eligible), budget)
        plan |= pool_plan
        remaining_counts -= problem.counts - problem.subtract_plan(pool_plan).counts
    return complete_plan(problem, plan, budget)


def _generate_partitions(problem: PackingProblem) -> Iterator[list[HostPool]]:
    """Yield partitions of the host classes into pools, from the finest to the coarsest."""
    classes = problem.group_equivalent_hosts()
    hosts = [members[0] for members in classes]
    free = problem.free[hosts].clip(1)
    log_ratio = np.log2(free[:, MEMORY] / free[:, CORES])
    eligibility = np.unique(problem.eligible[:, hosts], axis=1, return_inverse=True)[1].ravel()
    key_columns: tuple[list[Ints | Floats], ...] = (
        [np.arange(len(classes))],
        [eligibility, (log_ratio * 8).round()],
        [eligibility, log_ratio.round()],
        [eligibility],
        [log_ratio.round()],
        [],
    )
    for columns in key_columns if classes else ():
        keys = np.column_stack([problem.cost_model[hosts], problem.used[hosts], *columns])
        pools: dict[bytes, HostPool] = {}
        for key, members in zip(keys, classes, strict=True):
            pools.setdefault(key.tobytes(), []).append(members)
        if len(pools) <= _MAX_POOLS:
            yield list(pools.values())


def _describe_pool(problem: PackingProblem, pool: HostPool) -> tuple[int, Ints, Ints, Ints]:
    """Return the host cost, each class's free capacity, the items that may fit and their sizes."""
    hosts = [members[0] for members in pool]
    sizes = problem.sizes[problem.cost_model[hosts[0]]]
    fits = fits_within(sizes, problem.compute_size_limits(hosts).max(axis=0))
    is_eligible = problem.eligible[:, hosts].sum(axis=1)[problem.eligibility_class] > 0
    items = np.flatnonzero(fits & is_eligible & (problem.counts > 0))
    return int(not problem.used[hosts[0]]), problem.free[hosts], items, sizes[items]


def _compute_dual_bound(problem: PackingProblem, pools: list[HostPool], duals: Floats) -> float:
    item_prices, host_surplus = problem.vcpus * float(problem.vcpu_penalty), 0.0
    for pool, prices in zip(pools, duals, strict=True):
        host_cost, free, items, sizes = _describe_pool(problem, pool)
        if 0 < (host_value := (free @ prices).max()) < host_cost:
            prices = prices * (host_cost / host_value)  # This adds no surplus.
        host_surplus += (free @ prices - host_cost).clip(0) @ [len(members) for members in pool]
        item_prices[items] = np.minimum(item_prices[items], sizes @ prices)
    return max(float(item_prices @ problem.counts - host_surplus) - 1e-6, 0.0)


def _solve_for_pools(
    problem: PackingProblem, pools: list[HostPool], budget: TimeBudget
) -> tuple[Floats, Quotas] | None:
    """Return the prices `[pool, resource]` and the quotas, or None if `budget` expires."""
    lp, demand_rows = LinearProgram(), {}
    for item in np.flatnonzero(problem.counts).tolist():
        demand_rows[item] = lp.add_row(lower=int(problem.counts[item]))
        lp.add_column(int(problem.vcpus[item]) * problem.vcpu_penalty, [(demand_rows[item], 1)])
    capacity_rows, units, pool_columns = [], [], []
    for pool in pools:
        if budget.is_exhausted():
            return None
        host_cost, free, items, sizes = _describe_pool(problem, pool)
        unit = free.max(axis=0).clip(1)
        rows, shares = [lp.add_row(upper=0) for _ in unit], sizes / unit
        if (free[:, THREADS] >= free[:, CORES]).all():
            shares[:, THREADS] = 0  # The constraint on cores implies it.
        host_columns = [
            lp.add_column(host_cost, zip(rows, supply, strict=True), upper=len(members))
            for members, supply in zip(pool, (-free / unit).tolist(), strict=True)
        ]
        item_columns = [
            lp.add_column(0, [(demand_rows[item], 1), *zip(rows, share, strict=True)])
            for item, share in zip(items.tolist(), shares.tolist(), strict=True)
        ]
        capacity_rows.append(rows)
        units.append(unit)
        pool_columns.append((pool, host_columns, items, item_columns))
    if not lp.solve_to_optimality(budget):
        return None
    quotas = []
    for pool, host_columns, items, item_columns in pool_columns:
        hosts = [
            host
            for members, column in zip(pool, host_columns, strict=True)
            for host in members[: round(column.solution_value())]
        ]
        quota = np.zeros(len(problem.counts))
        quota[items] = [column.solution_value() for column in item_columns]
        if hosts:
            quotas.append((hosts, quota))
    duals = np.array([[row.dual_value() for row in rows] for rows in capacity_rows])
    return (-duals).clip(0) / np.array(units), quotas
