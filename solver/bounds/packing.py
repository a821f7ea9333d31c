"""Bounds that hold for every feasible packing. VMs that have a host stay on it."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from corepair.placement.cpu_cost import compute_core_cost, count_threads, get_shared_domain
from corepair.placement.groups import get_scope
from corepair.placement.model import VM
from corepair.solver.budget import TimeBudget
from corepair.solver.column_generation.diving import (
    MAX_ITEM_TYPES,
    compute_work_limit,
    list_plan_patterns,
    solve_relaxation,
)
from corepair.solver.construction.aggregate_lp import solve_aggregate_lp
from corepair.solver.construction.context import CORE_COLUMNS, CORES_AND_MEMORY, PackingContext
from corepair.solver.construction.greedy_fill import plan_greedy_fill
from corepair.solver.construction.prices import (
    compute_fractional_host_count,
    compute_max_vcpus,
    generate_price_vectors,
    sort_by_vcpu_density,
)
from corepair.solver.construction.problem import PackingProblem, build_problem
from corepair.solver.state import CORES, Floats, Ints, Mask

_MAX_SUBPROBLEMS = 32
_MAX_ALLOCATION_RATIO = 1000


class PackingBounds:
    """Bounds on packing the batch of `context`. Later changes to `context` do not affect them."""

    def __init__(self, context: PackingContext) -> None:
        self._used_host_count = int(context.state.used.sum())
        self._capacity = context.capacity
        vms, idle_threads = context.state.vms, context.find_idle_threads()
        problem, bundles = build_problem(context, ((vm,) for vm in vms), optimistic=True)
        for domain in idle_threads.keys() & map(get_shared_domain, vms) if idle_threads else ():
            for host, threads in idle_threads[domain].items():
                problem.free[host, CORES] += threads
        is_placeable = _find_placeable_items(problem)
        self._problem = problem = replace(problem, counts=problem.counts * is_placeable)
        vms = [vm for item in np.flatnonzero(is_placeable) for (vm,) in bundles[item]]
        self.placeable_vcpus = int(problem.counts @ problem.vcpus)
        """The vCPUs of the VMs that fit some host when placed alone."""
        self.min_stranded_threads, self._remainder_threads = _bound_stranded_threads(
            context, vms, idle_threads
        )
        """If all placeable VMs are placed. This also applies to the two soft-group bounds."""
        self.min_hosts_for_soft_groups, self.min_soft_group_misses = _bound_anti_affinity(
            context, vms, soft=True
        )
        self._min_hosts_for_groups, excess_vcpus = _bound_anti_affinity(context, vms, soft=False)
        self.max_vcpus = self.placeable_vcpus - excess_vcpus
        self._lp_bound = 0.0
        self._min_hosts_by_vcpus: dict[int, int] = {}
        self._relaxations = _list_relaxations(problem, context) if vms else []
        for relaxed in self._relaxations:
            vcpus = min(compute_max_vcpus(relaxed, p) for p in generate_price_vectors(relaxed))
            unplaced_vcpus = int(relaxed.counts @ relaxed.vcpus) - math.floor(vcpus + 1e-6)
            self.max_vcpus = min(self.max_vcpus, self.placeable_vcpus - unplaced_vcpus)

    def compute_min_hosts(self, vcpus: int) -> int:
        """Return a lower bound on the hosts in use once at least `vcpus` are placed."""
        if vcpus in self._min_hosts_by_vcpus:
            return self._min_hosts_by_vcpus[vcpus]
        unplaced_vcpus = self.placeable_vcpus - vcpus
        opened_count = self._lp_bound - unplaced_vcpus * self._problem.vcpu_penalty
        for relaxed in self._relaxations:
            required_vcpus = int(relaxed.counts @ relaxed.vcpus) - unplaced_vcpus
            for prices in generate_price_vectors(relaxed) if required_vcpus > 0 else ():
                weight = _compute_min_weight(relaxed, prices, required_vcpus)
                if not unplaced_vcpus and relaxed is self._problem:
                    weight += self._remainder_threads * prices[CORES]
                opened_count = max(
                    opened_count, compute_fractional_host_count(relaxed, prices, weight)
                )
        bound = self._used_host_count + max(math.ceil(opened_count - 1e-6), 0)
        bound = max(bound, 0 if unplaced_vcpus else self._min_hosts_for_groups, int(vcpus > 0))
        self._min_hosts_by_vcpus[vcpus] = bound
        return bound

    def compute_min_peak_load(self, reference_capacity: Ints, scale: int, vcpus: int) -> int:
        """Bound the peak share of `reference_capacity`, times `scale`, with `vcpus` placed."""
        problem, hosts = self._problem, self._problem.usable_hosts

        def bound_resource_load(column: int) -> int:
            demand = _compute_min_weight(problem, np.eye(problem.free.shape[1])[column], vcpus)
            usage = (self._capacity - problem.free)[hosts, column]
            capacity = reference_capacity[hosts, column]
            return bisect_left(
                range(scale * (_MAX_ALLOCATION_RATIO + 1)),
                demand - 1e-3,
                key=lambda load: np.maximum(capacity * load // scale - usage, 0).sum(),
            )

        return max(map(bound_resource_load, CORES_AND_MEMORY)) if vcpus else 0

    def tighten_with_lp(self, budget: TimeBudget) -> None:
        """Apply the aggregate LP and the pattern LP, each if the problem is small enough."""
        problem = self._problem
        bound = solve_aggregate_lp(problem, budget).bound
        if 0 < problem.item_count <= MAX_ITEM_TYPES:
            patterns = list_plan_patterns(problem, plan_greedy_fill(problem, budget))
            classes, work_limit = problem.group_equivalent_hosts(), compute_work_limit(problem)
            if solution := solve_relaxation(problem, classes, patterns, bound, budget, work_limit):
                bound = max(bound, solution.bound)
        self._lp_bound = bound
        self._min_hosts_by_vcpus.clear()
        unplaced_vcpus = math.ceil((bound - len(problem.free)) / problem.vcpu_penalty - 1e-6)
        self.max_vcpus = min(self.max_vcpus, self.placeable_vcpus - unplaced_vcpus)


def _compute_min_weight(problem: PackingProblem, prices: Floats, vcpus: int) -> float:
    _, weight_sums, vcpu_sums = sort_by_vcpu_density(problem, prices)
    return float(np.interp(vcpus, vcpu_sums, weight_sums))


def _find_placeable_items(problem: PackingProblem) -> Mask:
    items = unplaceable = np.arange(len(problem.counts))
    hosts = [members[0] for members in problem.group_equivalent_hosts()]
    for host in sorted(hosts, key=lambda host: -problem.free[host, CORES]):
        if not len(unplaceable := unplaceable[~problem.find_feasible_items(host, unplaceable)]):
            break
    return np.isin(items, unplaceable, invert=True)


def _list_relaxations(problem: PackingProblem, context: PackingContext) -> list[PackingProblem]:
    """Return `problem`, and for each eligible host set the items that are confined to it.

    With several core widths, a last relaxation counts cores where `problem` counts threads.
    """
    relaxations = [problem]
    for hosts in problem.eligible[:_MAX_SUBPROBLEMS]:
        has_other_hosts = (problem.eligible & ~hosts).any(axis=1)
        counts = problem.counts * ~has_other_hosts[problem.eligibility_class]
        if counts.any() and has_other_hosts.any():
            relaxations.append(replace(problem, counts=counts, eligible=problem.eligible & hosts))
    widths = np.array([capacity.width for capacity in context.cost_models])
    if len(set(widths)) > 1:
        scale = np.ones((len(widths), problem.free.shape[1]), np.int64)
        scale[:, CORE_COLUMNS] = math.lcm(*widths) // widths[:, None]
        sizes, free = problem.sizes * scale[:, None], problem.free * scale[problem.cost_model]
        relaxations.append(replace(problem, sizes=sizes, free=free))
    return relaxations


def _bound_stranded_threads(
    context: PackingContext, vms: list[VM], idle_threads: dict[str, dict[int, int]]
) -> tuple[int, int]:
    """Return a bound on all stranded threads, and on those of domains with no idle thread yet."""
    state, models = context.state, context.cost_models
    width = math.gcd(*state.width[context.is_open].astype(np.int64).tolist()) or 1
    has_shared_domains = any(capacity.supports_shared_domains for capacity in models)
    has_one_width = len({capacity.width for capacity in models}) == 1
    stranded, remainder = state.occupancy.stranded_threads, 0
    domain_vcpus: dict[str, int] = defaultdict(int)
    for vm in vms:
        if has_shared_domains and (domain := get_shared_domain(vm)):
            domain_vcpus[domain] += vm.vcpus
        elif vm.boundary != "process":
            stranded += (
                compute_core_cost(vm, width)[1] if has_one_width else -count_threads(vm) % width
            )
    for domain, vcpus in domain_vcpus.items():
        idle = sum(idle_threads.get(domain, {}).values())
        stranded += max(idle - vcpus, (idle - vcpus) % width) - idle
        remainder += 0 if idle else -vcpus % width
    pools = (
        pool for load in state.loads for pool in (load.capacity.physical, load.capacity.dedicated)
    )
    return 0 if any(pool.single_cores for pool in pools) else stranded, remainder


def _bound_anti_affinity(context: PackingContext, vms: list[VM], *, soft: bool) -> tuple[int, int]:
    """Return the hosts that anti-affinity needs for `vms`, and the excess that fits no scope.

    The excess is in vCPUs for hard groups, and in VMs for soft groups.
    """
    sizes_by_group: dict[str, list[int]] = defaultdict(list)
    for vm in vms:
        for name in vm.groups:
            sizes_by_group[name].append(1 if soft else vm.vcpus)
    scopes: dict[str, set[str]] = {}
    min_hosts, excess = 0, Counter[str]()
    for name, sizes in sizes_by_group.items():
        members = context.state.occupancy.group_members[name]
        group, limit = members.group, members.group.max_per_scope
        if group.soft != soft or group.policy == "affinity":
            continue
        if group.scope not in scopes:
            hosts = np.flatnonzero(context.is_open).tolist()
            scopes[group.scope] = {get_scope(group, context.state.hosts[host]) for host in hosts}
        free_slots = sum(max(limit - len(names), 0) for names in members.scopes.values())
        overflow = max(len(sizes) - free_slots, 0)
        empty_count = len(scopes[group.scope]) - len(members.scopes.keys() & scopes[group.scope])
        min_hosts = max(min_hosts, len(members.scopes) + min(-(-overflow // limit), empty_count))
        excess[name] = sum(sorted(sizes)[: max(overflow - empty_count * limit, 0)])
    groups_overlap = not soft and any(len(vm.groups) > 1 for vm in vms)
    return min_hosts, max(excess.values(), default=0) if groups_overlap else excess.total()
