"""Reoptimizes part of a packing with CP-SAT, one criterion at a time."""

from collections.abc import Callable, Mapping, Sequence

from ortools.sat.python.cp_model import LinearExpr, LinearExprT

from corepair.placement.capacity import HostCapacity
from corepair.placement.model import VM
from corepair.solver.construction.context import CORES_AND_MEMORY, PackingContext
from corepair.solver.cp_sat.model import PlacementModel
from corepair.solver.cp_sat.variables import sum_terms
from corepair.solver.planners.pack.objective import FULL_LOAD, Criterion, PackingObjective, Score
from corepair.solver.planners.pack.search import PackingSearch
from corepair.solver.state import CORES, MEMORY, UNASSIGNED


def reoptimize_hosts(
    search: PackingSearch,
    hosts: Sequence[int],
    vms: Sequence[VM],
    work_limits: Mapping[Criterion, float],
) -> Score:
    """Improve the incumbent in place. Each of `vms` is unassigned or on one of the open `hosts`.

    The largest of `work_limits` also limits the total. A criterion that has no work, or is at its
    lower bound, is only constrained not to worsen. Returns the proven bound of each criterion
    within `hosts`, given that no earlier criterion worsens.
    """
    context, objective, state = search.context, search.objective, search.context.state
    with state.temporary_changes():
        context.unassign_vms(reversed(vms))  # A rollback then assigns them in the order of `vms`.
        model = PlacementModel(state.occupancy, vms, [state.host_names[host] for host in hosts])
        expressions = _build_expressions(model, context, objective, hosts)
    proven_bounds: Score = {}
    remaining_work = max(work_limits.values())
    for criterion in objective.criteria:
        expression, value = expressions[criterion], search.score[criterion]
        work_limit = min(work_limits.get(criterion, 0), remaining_work)
        if (
            work_limit > 0
            and value > (lower_bound := search.compute_lower_bounds(search.score)[criterion])
            and not search.budget.is_exhausted()
        ):
            pairs = ((vm.name, context.get_host(vm.name)) for vm in vms)
            model.set_hint({name: state.host_names[h] for name, h in pairs if h != UNASSIGNED})
            model.model.add(expression >= lower_bound)
            model.model.add(expression <= value)
            solution = model.minimize_objective(expression, work_limit, search.budget, packing=True)
            remaining_work -= solution.work
            if solution.placements is not None:
                proven_bounds[criterion], checkpoint = solution.bound, state.create_checkpoint()
                context.unassign_vms(reversed(vms))
                for vm in (vm for vm in vms if vm.name in solution.placements):
                    state.assign_vm(vm, solution.placements[vm.name])
                if objective.is_better(score := objective.compute_score(context), search.score):
                    search.score = score
                else:
                    state.restore_checkpoint(checkpoint)
        model.model.add(expression <= search.score[criterion])
    return proven_bounds


def _build_expressions(
    model: PlacementModel,
    context: PackingContext,
    objective: PackingObjective,
    hosts: Sequence[int],
) -> dict[Criterion, LinearExprT]:
    """The CP-SAT form of `objective.compute_score`. The model's VMs are unassigned in `context`."""
    base, occupancy = objective.compute_score(context), context.state.occupancy

    def sum_penalties(compute_penalty: Callable[[VM, HostCapacity], int]) -> LinearExpr:
        return sum_terms(
            penalty * count
            for vms, counts in model.classes
            for host, count in counts.items()
            if (penalty := compute_penalty(vms[0], occupancy.loads[host].capacity))
        )

    misses = objective.compute_local_penalties(context, [vms[0] for vms, _ in model.classes])[0]
    vcpus = sum(vms[0].vcpus * len(vms) for vms, _ in model.classes)
    opened = (used for host, used in model.used.items() if not occupancy.residents[host])
    stranded = sum_terms(n - occupancy.loads[h].stranded_threads for h, n in model.stranded.items())
    expressions: dict[Criterion, LinearExprT] = {
        "unplaced": base["unplaced"] - vcpus + model.unplaced_vcpus,
        "misses": base["misses"] - misses + model.soft_group_violations,
        "hosts": base["hosts"] + sum_terms(opened),
        "stranded": base["stranded"] + stranded + sum_penalties(objective.count_disabled_siblings),
        "scarcity": base["scarcity"] + sum_penalties(objective.compute_scarcity),
    }
    if "peak" in objective.criteria:
        loads, target_load = objective.compute_loads(context).tolist(), objective.target_load
        ratios = (context.capacity // objective.reference_capacity.clip(1))[:, CORES_AND_MEMORY]
        max_load = max(base["peak"], FULL_LOAD * int(ratios.max() + 1))
        peak, increases = model.model.new_int_var(base["peak"], max_load, ""), []
        for host in hosts:
            name, capacity = context.state.host_names[host], objective.reference_capacity[host]
            load = model.model.new_int_var(loads[host], max_load, "")
            threads = model.cores[name] * occupancy.loads[name].capacity.width
            model.model.add(load * int(capacity[CORES]) >= FULL_LOAD * threads)
            model.model.add(load * int(capacity[MEMORY]) >= FULL_LOAD * model.memory_mb[name])
            model.model.add(peak >= load)
            increases.append(model.model.new_int_var(0, max_load, ""))
            model.model.add(max(loads[host] - target_load, 0) + increases[-1] >= load - target_load)
        expressions |= {"peak": peak, "excess": base["excess"] + sum_terms(increases)}
    return expressions
