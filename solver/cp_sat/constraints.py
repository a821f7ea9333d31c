"""The constraints of `placement.constraints` in CP-SAT form.

Eligibility needs no constraint: a host that rejects a VM class has no variable for it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ortools.sat.python.cp_model import CpModel, IntVar, LinearExpr, LinearExprT

from corepair.placement.capacity import HostLoad
from corepair.placement.cpu_cost import compute_core_cost, count_threads, get_shared_domain
from corepair.placement.groups import GroupMembers
from corepair.placement.model import VM
from corepair.placement.resources import ResourceClass
from corepair.solver.cp_sat.variables import GroupVariables, sum_terms


@dataclass(frozen=True, slots=True)
class HostUsageTerms:
    """One host's usage, including that of the VMs that stay on it."""

    amounts: dict[ResourceClass, LinearExpr]
    shared_idle_threads: LinearExpr
    dedicated_idle_threads: LinearExpr


def add_resource_fit(
    model: CpModel, load: HostLoad, arrivals: Sequence[tuple[VM, IntVar]], used: LinearExprT
) -> HostUsageTerms:
    """`ResourceFit` on one host. `arrivals` has one VM of each class, with the class's count."""
    capacity = load.capacity
    terms: dict[ResourceClass, list[LinearExprT]] = {}
    idle_threads = []
    for dedicated, pool, pool_load, core_class, thread_class in (
        (False, capacity.shared, load.shared, "cores", "threads"),
        (True, capacity.dedicated, load.dedicated, "dedicated_cores", "dedicated_threads"),
    ):
        in_pool = [(vm, count) for vm, count in arrivals if vm.dedicated == dedicated]
        terms[core_class], idle_terms = _add_core_cost(model, load, in_pool, pool.cores)
        idle_threads.append(pool_load.idle_threads + sum_terms(idle_terms))
        if pool.threads < pool.cores * capacity.width:  # Otherwise the core limit implies it.
            terms[thread_class] = [count_threads(vm) * count for vm, count in in_pool]
    terms["memory"] = [vm.memory_mb * count for vm, count in arrivals]
    for vm, count in arrivals:
        for resource_class, amount in vm.resources:
            terms.setdefault(resource_class, []).append(amount * count)
    amounts = {}
    for resource_class, added in terms.items():
        amounts[resource_class] = sum_terms([load.get_usage(resource_class), *added])
        if added:
            model.add(amounts[resource_class] <= capacity.get_limit(resource_class) * used)
    return HostUsageTerms(amounts, *idle_threads)


def _add_core_cost(
    model: CpModel, load: HostLoad, arrivals: Sequence[tuple[VM, IntVar]], max_cores: int
) -> tuple[list[LinearExprT], list[LinearExprT]]:
    """The terms of the cores and of the idle threads that `arrivals` add to one core pool."""
    width = load.capacity.width
    cores: list[LinearExprT] = []
    idle_threads: list[LinearExprT] = []
    remainders: dict[str, list[LinearExprT]] = defaultdict(list)
    for vm, count in arrivals:
        domain = get_shared_domain(vm) if load.capacity.supports_shared_domains else None
        if domain is not None and vm.vcpus % width:
            cores.append(vm.vcpus // width * count)
            remainders[domain].append(vm.vcpus % width * count)
        else:
            cores_per_vm, idle_threads_per_vm = compute_core_cost(vm, width)
            cores.append(cores_per_vm * count)
            idle_threads.append(idle_threads_per_vm * count)
    for domain, vcpus in remainders.items():
        idle_before = -load.domains.get(domain, 0) % width
        added_cores = model.new_int_var(0, max_cores, "")
        idle_after = width * added_cores + idle_before - sum_terms(vcpus)
        model.add_linear_constraint(idle_after, 0, width - 1)
        cores.append(added_cores)
        idle_threads.append(idle_after - idle_before)
    return cores, idle_threads


def add_group_policy(model: CpModel, members: GroupMembers, variables: GroupVariables) -> None:
    """`GroupPolicy` for one hard group."""
    if members.group.policy == "anti-affinity":
        for scope, count in variables.arrivals.items():
            model.add(count <= members.group.max_per_scope - len(members.scopes.get(scope, ())))
    elif variables.has_new_vm or not members.scopes:
        # The first arrival decides which scope has the most members, and the others must follow.
        is_chosen = [model.new_bool_var("") for _ in variables.arrivals]
        model.add_at_most_one(is_chosen)
        for count, chosen in zip(variables.arrivals.values(), is_chosen, strict=True):
            model.add(count <= variables.vm_count * chosen)
