"""Minimizes the host count by filling one host at a time. Usually within 1% of the bound."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from corepair.solver.budget import TimeBudget
from corepair.solver.construction.prices import (
    find_tightest_prices,
    generate_price_vectors,
    sort_by_vcpu_density,
)
from corepair.solver.construction.problem import PackingProblem, Plan, merge_plans
from corepair.solver.filters import fits_within
from corepair.solver.state import CORES, MEMORY, THREADS, Floats, Ints

_MAX_ITEMS_PER_HOST = 400
"""With more items than this, each host chooses from an evenly spaced sample."""
_MAX_SWAPS = 12
_FRAGMENTATION_PENALTY = 12
"""The weight of capacity that becomes unusable, relative to capacity that is filled."""
_PRICE_SKEW = 1.3
"""The factor on the core price, in each direction, when host classes are interleaved."""


def plan_greedy_fill(problem: PackingProblem, budget: TimeBudget) -> Plan:
    """Maximize the vCPUs placed, and then minimize the hosts used."""
    plan = _fill_hosts(problem, budget)
    if plan and problem.subtract_plan(plan).counts.any() and not budget.is_exhausted():
        counts = _select_densest_items(problem)
        if (counts < problem.counts).any():
            dense_plan = _fill_hosts(replace(problem, counts=counts), budget)
            residual_plan = _fill_hosts(problem.subtract_plan(dense_plan), budget)
            return min(plan, merge_plans(dense_plan, residual_plan), key=problem.compute_cost)
    return plan


def complete_plan(problem: PackingProblem, plan: Plan, budget: TimeBudget) -> Plan:
    return merge_plans(plan, plan_greedy_fill(problem.subtract_plan(plan), budget))


def _select_densest_items(problem: PackingProblem) -> Ints:
    """Return the item counts with the most vCPUs that fit in the total free capacity."""
    sizes = problem.sizes.min(axis=0)[:, problem.ranking_columns]
    total_free = problem.free[problem.usable_hosts][:, problem.ranking_columns].sum(axis=0)
    selections = []
    for prices in generate_price_vectors(problem):
        order = sort_by_vcpu_density(problem, prices)[0]
        demand = sizes[order] * problem.counts[order, None]
        free = total_free - (np.cumsum(demand, axis=0) - demand)
        copies = np.where(
            sizes[order] > 0, free // np.maximum(sizes[order], 1), problem.counts.max()
        )
        counts = np.zeros_like(problem.counts)
        counts[order] = copies.min(axis=1)
        selections.append(counts.clip(0, problem.counts))
    return max(selections, key=lambda counts: counts @ problem.vcpus)


def _fill_hosts(problem: PackingProblem, budget: TimeBudget) -> Plan:
    if not problem.counts.any() or not problem.eligible.any():
        return {}
    prices = find_tightest_prices(problem)
    sorted_items = np.argsort(-problem.compute_weights(prices), kind="stable")
    counts, priority = problem.counts.copy(), problem.eligible_host_counts
    plan: Plan = {}
    pattern: dict[int, int] = {}
    previous_class, repeats = -1, 0
    for host_class, host in _iterate_hosts(problem, counts, prices):
        if host_class != previous_class or not repeats:
            if budget.is_exhausted():
                break
            previous_class, sorted_items = host_class, sorted_items[counts[sorted_items] > 0]
            if not len(items := _sample_feasible_items(problem, host, sorted_items)):
                repeats, pattern = len(problem.free), {}
                continue
            sizes = problem.sizes[problem.cost_model[host], items]
            copies = _fill_host(problem.free[host], sizes, counts[items], priority[items], prices)
            items, copies = items[copies > 0], copies[copies > 0]
            pattern = dict(zip(items.tolist(), copies.tolist(), strict=True))
            # Equivalent hosts repeat a pattern until it has used half of its rarest item.
            repeats = int((counts[items] // copies).min() + 1) // 2
        repeats -= 1
        if pattern:
            plan[host] = pattern
            counts[list(pattern)] -= list(pattern.values())
    return _vacate_scarce_hosts(problem, plan)


def _sample_feasible_items(problem: PackingProblem, host: int, items: Ints) -> Ints:
    """The result is empty only if none of `items` fits `host`."""
    sample = items[:: len(items) // _MAX_ITEMS_PER_HOST + 1]
    feasible = sample[problem.find_feasible_items(host, sample)]
    if 2 * len(feasible) < len(sample) < len(items):
        feasible = items[problem.find_feasible_items(host, items)]
    return feasible[:: len(feasible) // _MAX_ITEMS_PER_HOST + 1]


def _iterate_hosts(
    problem: PackingProblem, counts: Ints, prices: Floats
) -> Iterator[tuple[int, int]]:
    """Yield (host class, host): used hosts, then empty ones for the most constrained items first.

    The caller decrements `counts`. An empty host is yielded only if a remaining item fits it.
    """
    classes = problem.group_equivalent_hosts()
    class_by_host = {host: index for index, members in enumerate(classes) for host in members}
    hosts = np.array(list(class_by_host), np.int64)
    fullest_first = hosts[np.lexsort((problem.free[hosts] @ prices, problem.boundary_count[hosts]))]
    for host in fullest_first[problem.used[fullest_first]].tolist():
        if not counts.any():
            return
        yield class_by_host[host], host
    hosts = _sort_empty_hosts(problem, hosts[~problem.used[hosts]], prices)
    is_empty = ~problem.used
    for eligibility_class in np.argsort(problem.eligible.sum(axis=1), kind="stable"):
        items, infeasible_class = np.flatnonzero(problem.eligibility_class == eligibility_class), -1
        for host in hosts[(is_empty & problem.eligible[eligibility_class])[hosts]].tolist():
            if class_by_host[host] == infeasible_class:
                continue
            if not len(items := items[counts[items] > 0]):
                break
            if len(_sample_feasible_items(problem, host, items)):
                is_empty[host] = False
                yield class_by_host[host], host
            else:
                infeasible_class = class_by_host[host]


def _sort_empty_hosts(problem: PackingProblem, hosts: Ints, prices: Floats) -> Ints:
    """Sort by descending value. Near ties alternate, to cover cores and memory at equal rates."""
    # The value is a share of the demand, so wide cores count for less than their threads.
    demand = np.maximum(problem.counts @ problem.sizes, 1)[problem.cost_model[hosts]]
    free, queues = problem.free[hosts], []
    for skew in 1 / _PRICE_SKEW, _PRICE_SKEW:
        skewed_prices = prices.copy()
        skewed_prices[CORES] *= skew
        values = (free @ skewed_prices) / (demand @ skewed_prices)
        queues.append(iter(np.lexsort((problem.boundary_count[hosts], -values)).tolist()))
    surpluses = (free[:, CORES] / demand[:, CORES] - free[:, MEMORY] / demand[:, MEMORY]).tolist()
    order: dict[int, None] = {}
    core_surplus = 0.0
    for _ in hosts:
        index = next(index for index in queues[core_surplus < 0] if index not in order)
        order[index] = None
        core_surplus += surpluses[index]
    return hosts[list(order)]


def _fill_host(free: Ints, sizes: Ints, counts: Ints, priority: Ints, prices: Floats) -> Ints:
    """Add the largest items that leave usable capacity, then swap items to reduce the residual.

    Items with a lower `priority` go first, and are never swapped for items with a higher one.
    """
    is_binding = sizes.max(axis=0) > 0
    is_binding[[CORES, MEMORY]] = True
    is_binding[THREADS] &= free[THREADS] < free[CORES]
    values = prices * free
    values = values / values.sum() + np.where(np.arange(len(free)) <= MEMORY, 0.1, 0.3)
    free, sizes = free[is_binding], sizes[:, is_binding].T.copy()
    unit_values = values[is_binding] / np.maximum(free, 1)
    scale = unit_values / np.maximum(free, 1)
    copies, weights = np.zeros_like(counts), unit_values @ sizes
    low_ratio, high_ratio = _compute_memory_ratios(sizes, counts, weights)
    for _ in range(_MAX_SWAPS):
        while (fits := fits_within(sizes.T, free) & (copies < counts)).any():
            fits &= priority == priority[fits].min()
            cores, memory = free[:2, None] - sizes[:2]
            unusable = np.maximum(
                (cores - memory / low_ratio) * unit_values[CORES],
                (memory - cores * high_ratio) * unit_values[MEMORY],
            ).clip(0)
            item = np.where(fits, weights - _FRAGMENTATION_PENALTY * unusable, -np.inf).argmax()
            size = sizes[:, item]
            max_count = int((free[size > 0] // size[size > 0]).min())
            count = min(max(max_count // 4, 1), counts[item] - copies[item])
            copies[item] += count
            free = free - count * size
        selected = np.flatnonzero(copies)
        residuals = (free[:, None] + sizes[:, selected])[:, :, None] - sizes[:, None, :]
        fits = (residuals >= 0).all(axis=0) & (copies < counts)
        fits &= priority <= priority[selected, None]
        waste = np.where(fits, np.tensordot(scale, residuals.astype(np.float64) ** 2, 1), np.inf)
        removed, item = np.unravel_index(waste.argmin(), waste.shape)
        if waste[removed, item] >= scale @ free.astype(np.float64) ** 2 - 1e-12:
            break
        copies[selected[removed]] -= 1
        copies[item] += 1
        free = residuals[:, removed, item]
    return copies


def _compute_memory_ratios(sizes: Ints, counts: Ints, weights: Floats) -> tuple[float, float]:
    """Return the memory per core of the lower and the upper half of the items, by weight.

    Free capacity whose ratio lies between the two can be filled completely.
    """
    order = np.argsort(sizes[CORES] / sizes[MEMORY], kind="stable")
    sizes, counts, weights = sizes[:2, order], counts[order], weights[order]
    weight_sums = np.cumsum(weights * counts)
    low_counts = ((weight_sums - weight_sums[-1] / 2) / weights).clip(0, counts)
    cores, memory = sizes @ np.column_stack([low_counts, counts - low_counts])
    low_ratio, high_ratio = memory / np.maximum(cores, 1e-9)
    return low_ratio, high_ratio


def _vacate_scarce_hosts(problem: PackingProblem, plan: Plan) -> Plan:
    """Move whole patterns to empty hosts that support fewer boundaries."""
    is_empty = ~problem.subtract_plan(plan).used & problem.usable_hosts
    boundary_count, failed_keys = problem.boundary_count, set()
    for host, pattern in reversed(list(plan.items())):
        targets = is_empty & (boundary_count < boundary_count[host])
        key = (boundary_count[host], *pattern.items())
        if problem.used[host] or key in failed_keys or not targets.any():
            continue
        usage = np.array(list(pattern.values())) @ problem.sizes[:, list(pattern)]
        targets &= fits_within(usage[problem.cost_model], problem.free)
        for item in pattern:
            targets &= problem.find_feasible_hosts(item) if targets.any() else False
        if targets.any():
            target = int(np.where(targets, boundary_count, np.inf).argmin())
            plan[target], is_empty[target] = plan.pop(host), False
        else:
            failed_keys.add(key)
    return plan
