"""Constructs one packing: bundle the VMs, plan, assign the group members, and assign the rest."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import numpy as np

from corepair.solver import filters
from corepair.solver.budget import TimeBudget
from corepair.solver.construction.bundles import Bundle, build_bundles, fill_stranded_threads
from corepair.solver.construction.context import PackingContext
from corepair.solver.construction.group_assignment import GroupAssigner, list_bundle_groups
from corepair.solver.construction.problem import PackingProblem, Plan, build_problem

Heuristic = Callable[[PackingProblem, TimeBudget], Plan]


def construct_packing(context: PackingContext, heuristic: Heuristic, budget: TimeBudget) -> None:
    """Assign the unassigned VMs. Those whose bundle does not fit are planned again one by one."""
    if not context.is_open.any():
        return
    if (vms := fill_stranded_threads(context)) and not budget.is_exhausted():
        _assign_bundles(context, build_bundles(context, vms), heuristic, budget)
    if (vms := fill_stranded_threads(context)) and not budget.is_exhausted():
        _assign_bundles(context, [(vm,) for vm in vms], heuristic, budget)
        fill_stranded_threads(context)


def _assign_bundles(
    context: PackingContext, bundles: list[Bundle], heuristic: Heuristic, budget: TimeBudget
) -> None:
    if budget.is_exhausted():
        return
    state = context.state
    problem, queues = build_problem(context, bundles)
    plan: Plan | None = heuristic(problem, budget)
    if state.occupancy.group_members and any(map(list_bundle_groups, bundles)):
        plan = GroupAssigner(context, problem, plan or {}, budget).assign_bundles(queues)
        queues = [[bundle for bundle in q if not list_bundle_groups(bundle)] for q in queues]
    if plan is None:
        counts, free = np.array(list(map(len, queues)), np.int64), context.get_free_capacity()
        plan = heuristic(replace(problem, counts=counts, free=free, used=state.used), budget)
    state.discard_checkpoints()
    # Plans model eligibility, capacity and groups. Any further constraint is checked per bundle.
    needs_check = any(stage is not filters.filter_groups for stage in filters.POLICY_FILTERS)
    iterators = list(map(iter, queues))
    for host in sorted(plan):
        for item, count in plan[host].items():
            for bundle in islice(iterators[item], count):
                if needs_check:
                    context.try_assign(bundle, host)
                else:
                    for vm in bundle:
                        state.assign_vm(vm, state.host_names[host])
