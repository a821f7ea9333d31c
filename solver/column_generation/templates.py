"""Consolidation by the pattern LP, for fleets whose VMs are large relative to their hosts."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from corepair.placement.cpu_cost import compute_min_threads
from corepair.solver.bounds.host_cover import HostCover
from corepair.solver.column_generation.patterns import solve_pattern_lp
from corepair.solver.equivalence_classes import group_by_key
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import CORES, MEMORY, Indexes, Ints

_MAX_ITEMS = 500


@dataclass(frozen=True, slots=True)
class Templates:
    """A solution of the pattern LP. Each pattern is a template for the VMs of one host."""

    context: RebalanceContext
    cover: HostCover
    bound: int
    """A lower bound on the hosts in use."""
    vm_items: Indexes
    """Each VM's item, or -1 if it is in no pattern. VMs of one item have equal size and reach."""
    host_classes: list[list[int]]
    """The hosts of one class have equal capacity, and are eligible for the same items."""
    patterns: list[tuple[int, Ints, float]]
    """A host class, the count of each item, and the fractional number of hosts."""

    def apply_patterns(self) -> list[int]:
        """Close the hosts without a pattern, and fill the others as far as the rule allows.

        Returns the VMs that are left unassigned.
        """
        context, state, host_patterns = self.context, self.context.state, self._match_hosts()
        vm_indexes: list[int] = []
        hosts_by_missing_item: defaultdict[int, list[int]] = defaultdict(list)
        for host_index in np.flatnonzero(context.usable_hosts).tolist():
            is_open = host_index in host_patterns or self.cover.required_hosts[host_index]
            context.open_hosts[host_index] = is_open
            missing_items = host_patterns.get(host_index, Counter())
            for vm_index in context.list_residents(host_index):
                if missing_items[item := self.vm_items.item(vm_index)] > 0:
                    missing_items[item] -= 1
                elif item >= 0 or not is_open:
                    vm_indexes.append(vm_index)
            for item in missing_items.elements():
                hosts_by_missing_item[item].append(host_index)
        context.unassign_vms(vm_indexes)
        # Group members have the fewest options. A domain's odd VMs pair if assigned consecutively.
        vm_indexes.sort(key=lambda i: (not state.vms[i].groups, context.get_odd_domain(i) or ""))
        unassigned_vms = []
        for vm_index in vm_indexes:
            hosts = hosts_by_missing_item[self.vm_items.item(vm_index)]
            fit = context.evaluate_fit(vm_index)
            costs = np.where(fit.hosts[hosts], fit.stranded_threads[hosts], np.inf)
            if costs.min(initial=np.inf) < np.inf:
                state.move_vm(vm_index, hosts.pop(int(costs.argmin())))
            else:
                unassigned_vms.append(vm_index)
        return unassigned_vms

    def list_surplus_hosts(self) -> list[int]:
        """Of each class, as many hosts as get no pattern: those with the fewest VMs."""
        state, used_counts = self.context.state, Counter[int]()
        for pattern, host_count in zip(self.patterns, self._round_host_counts(), strict=True):
            used_counts[pattern[0]] += host_count
        vm_counts = np.bincount(state.assignment, minlength=len(state.hosts))
        return [
            host_index
            for host_class, hosts in enumerate(self.host_classes)
            for host_index in sorted(hosts, key=lambda i: -vm_counts[i])[used_counts[host_class] :]
            if self.cover.optional_hosts[host_index]
        ]

    def _match_hosts(self) -> dict[int, Counter[int]]:
        """Give each pattern to the hosts of its class that already hold most of its items."""
        host_counts = self._round_host_counts()
        patterns_by_class = group_by_key(range(len(self.patterns)), lambda i: self.patterns[i][0])
        host_patterns: dict[int, Counter[int]] = {}
        for host_class, pattern_indexes in patterns_by_class.items():
            hosts = self.host_classes[host_class]
            item_counts = np.array([self.patterns[index][1] for index in pattern_indexes])
            overlap = np.zeros((len(hosts), len(pattern_indexes)))
            for row, host_index in enumerate(hosts):
                items = self.vm_items[self.context.list_residents(host_index)]
                current_counts = np.bincount(items[items >= 0], minlength=item_counts.shape[1])
                overlap[row] = np.minimum(current_counts, item_counts).sum(axis=1)
            for flat_index in np.argsort(-overlap, axis=None, kind="stable").tolist():
                row, column = divmod(flat_index, len(pattern_indexes))
                if host_counts[pattern_indexes[column]] and hosts[row] not in host_patterns:
                    host_counts[pattern_indexes[column]] -= 1
                    counts = dict(enumerate(item_counts[column].tolist()))
                    host_patterns[hosts[row]] = +Counter(counts)
        return host_patterns

    def _round_host_counts(self) -> list[int]:
        """Largest-remainder rounding, until the optional hosts are as many as in the LP."""
        patterns, required_hosts = self.patterns, self.cover.required_hosts
        counts = [math.floor(fractional_count + 1e-6) for _, _, fractional_count in patterns]
        remainders = [pattern[2] - count for pattern, count in zip(patterns, counts, strict=True)]
        unused_counts = [len(hosts) for hosts in self.host_classes]
        is_optional = [not required_hosts[hosts[0]] for hosts in self.host_classes]
        deficit = 0.0
        for (host_class, _, _), count, remainder in zip(patterns, counts, remainders, strict=True):
            unused_counts[host_class] -= count
            deficit += remainder * is_optional[host_class]
        for index in sorted(range(len(patterns)), key=lambda index: -remainders[index]):
            host_class = patterns[index][0]
            is_needed = deficit > 1e-6 or not is_optional[host_class]
            if unused_counts[host_class] and remainders[index] > 1e-6 and is_needed:
                counts[index] += 1
                unused_counts[host_class] -= 1
                deficit -= is_optional[host_class]
        return counts


def solve_templates(context: RebalanceContext, cover: HostCover, work: int) -> Templates | None:
    """The LP relaxes anti-affinity, dedicated cores and counted classes, and pairs all domains."""
    state, weights = context.state, context.weights
    widths, width_indexes = np.unique(state.width.astype(np.int64), return_inverse=True)
    # By width and VM.
    threads = np.array(
        [[compute_min_threads(vm, [w]) for vm in state.vms] for w in widths.tolist()]
    )
    threads *= weights.uses_shared_cores
    memory_mb, fixed_vms = context.vm_memory_mb.astype(np.int64), np.flatnonzero(cover.fixed_vms)
    capacities = np.column_stack([cover.limits[:, CORES] * state.width, cover.limits[:, MEMORY]])
    capacities, fixed_hosts = capacities.astype(np.int64), state.assignment[fixed_vms]
    fixed_usage = [threads[width_indexes[fixed_hosts], fixed_vms], memory_mb[fixed_vms]]
    np.subtract.at(capacities, fixed_hosts, np.column_stack(fixed_usage))

    # An item is a row of: reach index, memory, and threads for each width.
    free_vms = np.flatnonzero(~cover.fixed_vms & weights.uses_shared_cores)
    reaches, reach_indexes = np.unique(cover.reaches, axis=0, return_inverse=True)
    rows = np.column_stack([reach_indexes.reshape(-1)[cover.reach_indexes], memory_mb, *threads])
    items, inverse, counts = np.unique(
        rows[free_vms], axis=0, return_inverse=True, return_counts=True
    )
    vm_items = np.full(len(state.vms), -1, np.intp)
    vm_items[free_vms] = inverse.reshape(-1)
    min_cores = weights.compute_min_shared_cores(weights.uses_shared_cores)
    idle_threads = int(min_cores * weights.width - threads.sum())
    if len(widths) == 1 and idle_threads > 0 and context.usable_hosts[state.assignment].all():
        # The threads that stay idle under any pairing are items that fit on every host.
        items, counts = np.vstack([items, (len(reaches), 0, 1)]), np.append(counts, idle_threads)
        reaches = np.vstack([reaches, context.usable_hosts])
    if not 0 < len(items) <= _MAX_ITEMS:
        return None

    allowed, required_count = reaches[items[:, 0]], int(cover.required_hosts.sum())
    host_classes: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index in np.flatnonzero(context.usable_hosts).tolist():
        key = capacities[index].tobytes(), width_indexes[index], cover.required_hosts[index]
        host_classes[key, allowed[:, index].tobytes()].append(index)
    examples = [hosts[0] for hosts in host_classes.values()]
    solution = solve_pattern_lp(
        np.array([np.column_stack([column, items[:, 1]]) for column in items[:, 2:].T]),
        counts,
        capacities[examples].clip(0),
        np.array([len(hosts) for hosts in host_classes.values()]),
        np.where(cover.required_hosts[examples], 0.0, 1.0),
        allowed[:, examples],
        context.budget,
        cost_model=width_indexes[examples],
        known_bound=cover.bound - required_count,
        work_limit=work,
    )
    if solution is None:
        return None
    bound = math.ceil(solution.bound) + required_count
    return Templates(context, cover, bound, vm_items, [*host_classes.values()], solution.patterns)
