"""Assigns the bundles that belong to groups, following a plan wherever the groups allow it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from corepair.placement.groups import GroupMembers, get_scope
from corepair.placement.model import VM, Group, Host
from corepair.solver.budget import TimeBudget
from corepair.solver.construction.bundles import Bundle
from corepair.solver.construction.context import PackingContext
from corepair.solver.construction.prices import find_tightest_prices
from corepair.solver.construction.problem import PackingProblem, Plan
from corepair.solver.equivalence_classes import index_keys
from corepair.solver.state import Floats, Indexes, Ints, Mask

_MAX_SCOPE_TRIALS = 6
_QUOTA_BONUS, _PLANNED_BONUS = 4.0, 2.0
"""Added to a host's score if it has quota for the item, and if the plan uses it at all."""

Batch = dict[tuple[int, tuple[str, ...]], list[Bundle]]
"""Bundles by item and group names."""


@dataclass(slots=True)
class _Quotas:
    """The part of the plan that no bundle has consumed."""

    counts: defaultdict[int, dict[int, int]]
    """By item and host."""
    is_planned: Mask
    """The hosts that the plan or an assigned bundle uses."""
    consumed_count: int = 0

    def build_array(self, item: int) -> Ints:
        counts = np.zeros(len(self.is_planned), np.int64)
        counts[list(self.counts[item])] = list(self.counts[item].values())
        return counts

    def copy_for_batch(self, batch: Batch) -> "_Quotas":
        counts = {item: self.counts[item].copy() for item, _ in batch}
        return _Quotas(defaultdict(dict, counts), self.is_planned.copy())

    def consume_quota(self, item: int, host: int) -> None:
        self.is_planned[host] = True
        count = self.counts[item].pop(host, 0)
        self.consumed_count += count > 0
        if count > 1:
            self.counts[item][host] = count - 1


def list_bundle_groups(bundle: Bundle) -> tuple[str, ...]:
    if len(bundle) == 1:
        return bundle[0].groups
    return tuple(dict.fromkeys(name for vm in bundle for name in vm.groups))


class GroupAssigner:
    """Affinity groups go first, by descending weight, each to the scope with the most quota."""

    def __init__(
        self, context: PackingContext, problem: PackingProblem, plan: Plan, budget: TimeBudget
    ) -> None:
        self._context, self._problem, self._budget = context, problem, budget
        self._members = context.state.occupancy.group_members
        self._prices = find_tightest_prices(problem)
        self._weights = problem.compute_weights(self._prices)
        self._priorities = list(zip(problem.eligible_host_counts, -self._weights, strict=True))
        self._max_host_value = max(float((context.capacity @ self._prices).max()), 1e-12)
        self._scopes: dict[tuple[str, str], tuple[dict[str, int], Indexes]] = {}
        self._quotas = _Quotas(defaultdict(dict), problem.subtract_plan(plan).used)
        for host, pattern in plan.items():
            for item, count in pattern.items():
                self._quotas.counts[item][host] = count

    def assign_bundles(self, bundles_by_item: list[list[Bundle]]) -> Plan | None:
        """Return the remaining plan, or None unless every group bundle consumed a quota."""
        batches: dict[str, Batch] = defaultdict(lambda: defaultdict(list))
        bundle_count = 0
        for item, bundles in enumerate(bundles_by_item):
            for bundle in bundles:
                if names := list_bundle_groups(bundle):
                    groups = (self._members[name].group for name in names)
                    affinities = [group for group in groups if group.policy == "affinity"]
                    affinities.sort(key=lambda group: (group.soft, group.scope != "rack"))
                    batches[affinities[0].name if affinities else ""][item, names].append(bundle)
                    bundle_count += 1
        anti_affinity_batch = batches.pop("", {})
        for name in sorted(batches, key=lambda name: -self._compute_weight(batches[name])):
            if not self._budget.is_exhausted():
                self._assign_affinity_group(self._members[name], batches[name])
        self._assign_batch(anti_affinity_batch, self._context.is_open, self._quotas)
        plan: Plan = defaultdict(dict)
        for item, counts in self._quotas.counts.items():
            for host, count in counts.items():
                plan[host][item] = count
        return plan if self._quotas.consumed_count == bundle_count else None

    def _compute_weight(self, batch: Batch) -> float:
        return sum(float(self._weights[key[0]]) * len(bundles) for key, bundles in batch.items())

    def _get_scope_indexes(self, group: Group) -> tuple[dict[str, int], Indexes]:
        """Return the scope index of each scope name, and of each host."""
        if (key := (group.policy, group.scope)) not in self._scopes:
            self._scopes[key] = index_keys(get_scope(group, h) for h in self._context.state.hosts)
        return self._scopes[key]

    def _build_residual_problem(self) -> PackingProblem:
        return replace(self._problem, free=self._context.get_free_capacity())

    def _assign_affinity_group(self, members: GroupMembers, batch: Batch) -> None:
        group, quotas = members.group, self._quotas
        indexes, scopes = self._get_scope_indexes(group)
        names = sorted(members.scopes, key=lambda name: -len(members.scopes[name]))
        for scope in [indexes[name] for name in names] or [self._select_scope(batch, scopes)]:
            batch = self._assign_batch(batch, scopes == scope, quotas)
        if group.soft and batch:
            scope = self._select_scope(batch, scopes, group.name)
            batch = self._assign_batch(batch, scopes == scope, quotas, group.name)
            self._assign_batch(batch, self._context.is_open, quotas, group.name)

    def _select_scope(self, batch: Batch, scopes: Ints, ignored_group: str = "") -> int:
        """Try the top-ranked scopes, and return the first with the fewest unplaced vCPUs."""
        problem, counts = self._build_residual_problem(), Counter[int]()
        for (item, _), bundles in batch.items():
            counts[item] += len(bundles)
        values = np.bincount(
            scopes, np.where(self._context.is_open, problem.free @ self._prices, 0)
        )
        fitting_weight, matched_quota, total_quota = np.zeros((3, len(values)))
        for item, count in counts.items():
            copies = problem.count_copies(item) * problem.find_feasible_hosts(item)
            quota = np.bincount(scopes, np.minimum(self._quotas.build_array(item), copies))
            fitting_weight += np.minimum(np.bincount(scopes, copies), count) * self._weights[item]
            matched_quota += np.minimum(quota, count) * self._weights[item]
            total_quota += quota * self._weights[item]
        fitting_weight = np.minimum(fitting_weight, values + 1e-12)
        limit = (
            _MAX_SCOPE_TRIALS if fitting_weight.max() >= self._compute_weight(batch) - 1e-9 else 2
        )
        by_quota = np.lexsort(
            (-values, -total_quota, -matched_quota.round(12), -fitting_weight.round(12))
        )
        by_capacity = np.lexsort((-values, -fitting_weight.round(12)))
        unplaced_vcpus = {}
        for scope in dict.fromkeys(by_quota[:limit].tolist() + by_capacity[:limit].tolist()):
            quotas = self._quotas.copy_for_batch(batch)
            with self._context.state.temporary_changes():
                unplaced = self._assign_batch(batch, scopes == scope, quotas, ignored_group)
            unplaced_vcpus[scope] = sum(
                problem.vcpus[key[0]] * len(unplaced[key]) for key in unplaced
            )
            if not unplaced:
                break
        return int(min(unplaced_vcpus, key=unplaced_vcpus.__getitem__))

    def _assign_batch(
        self, batch: Batch, candidates: Mask, quotas: _Quotas, ignored_group: str = ""
    ) -> Batch:
        """Return the bundles that found no host among `candidates`."""
        unplaced: Batch = {}
        hosts = np.flatnonzero(candidates)
        for item, names in sorted(batch, key=lambda key: self._priorities[key[0]]):
            stack = batch[item, names][::-1]
            groups = [self._members[name] for name in names if name != ignored_group]
            # Soft groups are relaxed in steps, so that their members still spread evenly.
            slack = 0
            while not self._budget.is_exhausted() and self._assign_item(
                item, stack, groups, slack, hosts, quotas
            ):
                slack += 1 + slack // 4
            if stack:
                unplaced[item, names] = stack
        return unplaced

    def _assign_item(
        self,
        item: int,
        stack: list[Bundle],
        groups: list[GroupMembers],
        slack: int,
        hosts: Ints,
        quotas: _Quotas,
    ) -> bool:
        """Pop the assigned bundles off `stack`. Returns whether a soft group blocked any other."""
        context, problem = self._context, self._build_residual_problem()
        if not len(hosts := hosts[problem.find_feasible_hosts(item, hosts)]):
            return False
        scores: Floats = problem.free[hosts] @ self._prices / self._max_host_value
        has_quota = quotas.build_array(item)[hosts] > 0
        scores += _QUOTA_BONUS * has_quota + _PLANNED_BONUS * quotas.is_planned[hosts]
        has_soft_conflict = False
        while stack and scores[best := int(scores.argmax())] > -np.inf:
            host = int(hosts[best])
            if members := _find_conflict(groups, stack[-1][0], context.state.hosts[host], slack):
                has_soft_conflict |= members.group.soft
                indexes, scopes = self._get_scope_indexes(members.group)
                if members.group.policy == "affinity":
                    scores[~np.isin(scopes[hosts], [indexes[n] for n in members.scopes])] = -np.inf
                scores[scopes[hosts] == scopes[host]] = -np.inf
            elif context.try_assign(stack[-1], host):
                stack.pop()
                quotas.consume_quota(item, host)
                scores[best] = context.get_free_capacity(host) @ self._prices / self._max_host_value
                scores[best] += _QUOTA_BONUS * (host in quotas.counts[item]) + _PLANNED_BONUS
            else:
                scores[best] = -np.inf
        return has_soft_conflict and bool(stack)


def _find_conflict(
    groups: list[GroupMembers], vm: VM, host: Host, slack: int
) -> GroupMembers | None:
    """Return the first group that rejects `vm`. A soft group admits `slack` extra per scope."""
    for members in groups:
        group = members.group
        if members.get_rejection_cause(vm, host):
            member_count = len(members.scopes.get(get_scope(group, host), ()))
            if not group.soft or not slack or member_count >= group.max_per_scope + slack:
                return members
    return None
