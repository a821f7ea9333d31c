"""Objective terms that need auxiliary variables."""

from ortools.sat.python.cp_model import CpModel, LinearExpr

from corepair.placement.capacity import HostLoad
from corepair.placement.groups import GroupMembers
from corepair.solver.cp_sat.constraints import HostUsageTerms
from corepair.solver.cp_sat.variables import GroupVariables, sum_terms


def add_stranded_threads(model: CpModel, load: HostLoad, usage: HostUsageTerms) -> LinearExpr:
    """`HostLoad.stranded_threads`."""
    capacity, terms = load.capacity, []
    for pool, pool_load, idle_threads in (
        (capacity.shared, load.shared, usage.shared_idle_threads),
        (capacity.dedicated, load.dedicated, usage.dedicated_idle_threads),
    ):
        maximum = max(pool.cores * capacity.width, pool_load.idle_threads)
        if pool.single_cores:
            idle_threads = _add_excess(model, idle_threads, pool.single_cores, maximum)
        terms.append(idle_threads)
    return sum_terms(terms)


def add_misplaced_count(
    model: CpModel, members: GroupMembers, variables: GroupVariables
) -> LinearExpr:
    """`GroupMembers.count_misplaced`."""
    fixed_count = len({name for vm_names in members.scopes.values() for name in vm_names})
    max_count, arrivals = fixed_count + variables.vm_count, variables.arrivals
    sizes = [
        sum_terms([arrivals.get(scope, 0), len(members.scopes.get(scope, ()))])
        for scope in arrivals | members.scopes
    ]
    if members.group.policy == "anti-affinity":
        limit = members.group.max_per_scope
        return sum_terms(_add_excess(model, size, limit, max_count) for size in sizes)
    largest = model.new_int_var(0, max_count, "")
    model.add_max_equality(largest, [0, *sizes])
    return fixed_count + sum_terms(arrivals.values()) - largest


def _add_excess(model: CpModel, amount: LinearExpr, limit: int, max_excess: int) -> LinearExpr:
    """`max(amount - limit, 0)`."""
    excess = model.new_int_var(0, max_excess, "")
    model.add_max_equality(excess, [amount - limit, 0])
    return excess
