"""Assigns each bundle, largest first, to the host whose resulting load is lowest."""

import numpy as np

from corepair.solver.budget import TimeBudget
from corepair.solver.construction.context import CORE_COLUMNS
from corepair.solver.construction.prices import find_tightest_prices
from corepair.solver.construction.problem import PackingProblem, Plan
from corepair.solver.state import CORES, DEDICATED_CORES, MEMORY, Floats, Ints

_LOAD_COLUMNS = [CORES, MEMORY, DEDICATED_CORES]
_BISECTION_STEPS = 20


def plan_least_loaded(
    problem: PackingProblem,
    budget: TimeBudget,
    capacity: Ints,
    reference_capacity: Ints,
    *,
    minimize_waste: bool,
) -> Plan:
    """A host's load is its largest share of `reference_capacity` in `_LOAD_COLUMNS`.

    With `minimize_waste`, fewer stranded threads and then fewer boundaries outrank the load.
    """
    if not problem.counts.any() or not problem.eligible.any():
        return {}
    weights = problem.compute_weights(find_tightest_prices(problem))
    items = np.lexsort((-weights, problem.eligible_host_counts))
    problem = problem.subtract_plan({})
    scale = 1 / np.maximum(reference_capacity[:, _LOAD_COLUMNS], 1).T
    loads = (capacity - problem.free)[:, _LOAD_COLUMNS].T * scale
    plan: Plan = {}
    for item in items[problem.counts[items] > 0].tolist():
        if budget.is_exhausted():
            break
        count = int(problem.counts[item])
        candidates = np.flatnonzero(problem.find_feasible_hosts(item))
        ranks = _rank_by_waste(problem, item, candidates) if minimize_waste else candidates * 0
        sizes = problem.sizes[:, item, _LOAD_COLUMNS].T
        is_requested = sizes.any(axis=1)
        while count and len(candidates):
            is_best = ranks == ranks.min()
            hosts, candidates, ranks = candidates[is_best], candidates[~is_best], ranks[~is_best]
            steps = (sizes[:, problem.cost_model[hosts]] * scale[:, hosts])[is_requested]
            start = loads[:, hosts][is_requested]
            if len(hosts) > count:  # Only the hosts where one bundle ends lowest can get any.
                lowest = np.argsort((start + steps).max(axis=0), kind="stable")[:count]
                hosts, start, steps = hosts[lowest], start[:, lowest], steps[:, lowest]
            copies = _distribute_copies(count, start, steps, problem.count_copies(item, hosts))
            added = problem.sizes[problem.cost_model[hosts], item] * copies[:, None]
            problem.free[hosts] -= added
            loads[:, hosts] += added[:, _LOAD_COLUMNS].T * scale[:, hosts]
            count -= int(copies.sum())
            for host, host_copies in zip(hosts.tolist(), copies.tolist(), strict=True):
                if host_copies:
                    plan.setdefault(host, {})[item] = host_copies
    return plan


def _rank_by_waste(problem: PackingProblem, item: int, hosts: Ints) -> Ints:
    threads = problem.sizes[:, item, CORE_COLUMNS].sum(axis=1)
    scarcity = problem.boundary_count[hosts] - problem.boundary_count[hosts].min(initial=4)
    # An odd thread strands nothing with SMT off, which is no reason to prefer scarce hosts.
    even_threads = (threads.min() + 1) // 2 * 2 * (scarcity > 0)
    return np.asarray(np.maximum(threads[problem.cost_model[hosts]], even_threads) * 8 + scarcity)


def _distribute_copies(count: int, start: Floats, steps: Floats, max_copies: Ints) -> Ints:
    """Split `count` equal bundles over hosts, minimizing the highest load among the recipients."""
    max_copies = np.minimum(max_copies, count)
    if max_copies.sum() <= count:
        return max_copies

    def count_copies_below(load: float) -> Ints:
        return np.asarray(((load - start) / steps).min(axis=0).clip(0, max_copies), np.int64)

    low, high = 0.0, float((start + steps * (max_copies + 1)).max())
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (middle, high) if count_copies_below(middle).sum() < count else (low, middle)
    copies = count_copies_below(low)
    ties = count_copies_below(high) - copies
    # Ties go to the hosts with the lowest sum of loads over the resources.
    order = np.argsort((start + steps * copies).sum(axis=0), kind="stable")
    preceding_ties = np.cumsum(ties[order]) - ties[order]
    copies[order] += (count - copies.sum() - preceding_ties).clip(0, ties[order])
    return copies
