"""Aggregates items of similar size into classes, so that the LPs scale to hundreds of sizes."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from operator import le, sub

import numpy as np

from corepair.solver.construction.problem import PackingProblem, Plan
from corepair.solver.state import CORES, MEMORY, Ints

_SIZE_RATIOS = (1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.45, 1.6, 1.8, 2.0)
"""The ratio of the largest to the smallest memory size in a class. The first that suffices wins."""


@dataclass(frozen=True, slots=True)
class SizeClasses:
    problem: PackingProblem
    """Has one item per class, with the mean memory size of its members."""
    members: list[Ints]


def build_size_classes(problem: PackingProblem, max_classes: int) -> SizeClasses | None:
    """Return None if even the largest size ratio gives more than `max_classes`."""
    items = np.flatnonzero(problem.counts)
    sizes = problem.sizes[np.bincount(problem.cost_model).argmax(), items]
    for ratio in _SIZE_RATIOS:
        steps = np.log(sizes + 1) / np.log(ratio)
        steps[:, CORES] *= 2
        buckets = steps[:, problem.ranking_columns].astype(np.int64)
        keys = np.column_stack([problem.eligibility_class[items], buckets])
        distinct_keys, labels = np.unique(keys, axis=0, return_inverse=True)
        if len(distinct_keys) <= max_classes:
            break
    else:
        return None
    classes = [items[labels.ravel() == label] for label in range(len(distinct_keys))]
    representatives, memory_mb = [], []
    for members in classes:
        mean = np.average(problem.sizes[:, members], axis=1, weights=problem.counts[members])
        deviation = np.abs(problem.sizes[:, members, CORES] - mean[:, None, CORES]).sum(axis=0)
        representatives.append(members[deviation.argmin()])
        memory_mb.append(round(mean[0, MEMORY]))
    class_problem = replace(
        problem,
        sizes=problem.sizes[:, representatives],
        counts=np.array([problem.counts[members].sum() for members in classes], np.int64),
        vcpus=problem.vcpus[representatives],
        eligibility_class=problem.eligibility_class[representatives],
    )
    class_problem.sizes[:, :, MEMORY] = memory_mb
    return SizeClasses(class_problem, classes)


def disaggregate_plan(problem: PackingProblem, classes: SizeClasses, class_plan: Plan) -> Plan:
    """Fill each slot of a class with its largest member that leaves memory for the later slots.

    A slot stays empty if that member does not fit.
    """
    counts, sizes = problem.counts.tolist(), problem.sizes.tolist()
    get_memory_mb = problem.sizes[0, :, MEMORY].tolist().__getitem__
    queues = [sorted(members.tolist(), key=get_memory_mb) for members in classes.members]
    mean_mb = classes.problem.sizes[0, :, MEMORY].tolist()
    plan: Plan = {}
    for host, class_pattern in class_plan.items():
        free, max_request = problem.free[host].tolist(), problem.max_request[host].tolist()
        reserved_mb = sum(mean_mb[label] * count for label, count in class_pattern.items())
        for label in sorted(class_pattern, key=lambda label: -mean_mb[label]):
            for _ in range(class_pattern[label]):
                reserved_mb -= mean_mb[label]
                max_mb = min(free[MEMORY] - reserved_mb, max_request[MEMORY])
                index = max(bisect_right(queues[label], max_mb, key=get_memory_mb) - 1, 0)
                item = queues[label][index]
                size = sizes[problem.cost_model[host]][item]
                if not all(map(le, size, map(min, free, max_request))):
                    continue
                free = list(map(sub, free, size))
                pattern = plan.setdefault(host, {})
                pattern[item] = pattern.get(item, 0) + 1
                counts[item] -= 1
                if not counts[item]:
                    del queues[label][index]
    return plan
