"""Next fit: the fallback when time has expired, so that a time limit costs hosts and not VMs."""

from collections import Counter

import numpy as np

from corepair.solver.construction.problem import PackingProblem, Plan
from corepair.solver.filters import fits_within
from corepair.solver.state import CORES

_MAX_BUNDLES_PER_HOST = 256


def plan_next_fit(problem: PackingProblem) -> Plan:
    """The bundles are shuffled, so that each host gets the size distribution of the batch."""
    problem, patterns = problem.subtract_plan({}), dict[int, Counter[int]]()
    hosts = np.lexsort((-problem.free[:, CORES], problem.boundary_count, ~problem.used))
    for eligibility_class in np.argsort(problem.eligible.sum(axis=1), kind="stable"):
        counts = problem.counts * (problem.eligibility_class == eligibility_class)
        queue = np.repeat(np.arange(len(counts)), counts)
        np.random.default_rng(0).shuffle(queue)
        for host in hosts[problem.eligible[eligibility_class, hosts]].tolist():
            if not len(head := queue[:_MAX_BUNDLES_PER_HOST]):
                break
            sizes = problem.sizes[problem.cost_model[host], head]
            fits = problem.find_feasible_items(host, head)
            fits &= fits_within(np.cumsum(sizes * fits[:, None], axis=0), problem.free[host])
            if count := int(fits.sum()):
                patterns.setdefault(host, Counter()).update(head[fits].tolist())
                problem.free[host] -= sizes[fits].sum(axis=0)
                queue[count : len(head)] = head[~fits]
                queue = queue[count:]
    return {host: dict(pattern) for host, pattern in patterns.items()}
