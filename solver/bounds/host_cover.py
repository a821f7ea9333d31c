"""A covering LP that bounds the hosts in use after consolidation from below."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from corepair.solver.budget import TimeBudget
from corepair.solver.equivalence_classes import index_keys
from corepair.solver.linear_program import LinearProgram
from corepair.solver.local_search.weights import list_additive_columns
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import CORES, DEDICATED_CORES, THREADS, Floats, Indexes, Mask

_MAX_REGIONS = 200


class HostCover:
    """Each constraint requires a region's hosts to supply the VMs that cannot leave the region.

    The constraints treat VMs as divisible, so a set of hosts that meets all may still be too small.
    """

    def __init__(self, context: RebalanceContext) -> None:
        self._context, state = context, context.state
        reaches, self.reach_indexes = index_keys(map(context.get_reach, range(len(state.vms))))
        self.reaches: Mask = np.array([reach.hosts for reach in reaches], np.bool_)
        self.fixed_vms: Mask = ~self.reaches[self.reach_indexes, state.assignment]
        """The VMs that stay on their host, including the misplaced ones that repair left there."""
        self.fixed_vms |= context.pinned_vms | (self.reaches.sum(axis=1) <= 1)[self.reach_indexes]
        self.required_hosts = state.build_mask(vm.migrating_to or "" for vm in state.vms)
        """The hosts that cannot be closed."""
        self.required_hosts[state.assignment[self.fixed_vms]] = True
        self.optional_hosts: Mask = context.usable_hosts & ~self.required_hosts
        self.all_hosts: Mask = context.usable_hosts | self.required_hosts

        limits = state.capacity.copy()
        for column, headroom in context.headroom.items():
            limits[:, column] -= headroom
        retained = state.capacity - np.minimum(state.free, context.initial_free.clip(0))
        self.limits: Floats = np.maximum(limits * context.target_hosts[:, None], retained)
        """By host and resource class. A host may retain its usage, even within the headroom."""
        supplies, demands = zip(*self._generate_constraints(), strict=True)
        self.supply: Floats = np.column_stack(supplies)
        """By host and constraint."""
        self._demand: Floats = np.array(demands, np.float64)
        self.host_classes: Indexes = np.unique(
            np.column_stack([self.supply, self.optional_hosts]), axis=0, return_inverse=True
        )[1].reshape(-1)
        self.bound, self.surplus = self._solve_lp()
        """The minimum host count, and the hosts per class that such a cover leaves out."""

    def require_host_count(self, host_count: int) -> None:
        self._demand[-1] = max(self._demand[-1], host_count)  # That constraint counts all hosts.

    def compute_slack(self, hosts: Mask) -> Floats:
        """Each constraint's slack if `hosts` and the required hosts are in use."""
        return np.asarray(self.supply[hosts | self.required_hosts].sum(axis=0) - self._demand)

    def _list_regions(self) -> list[Mask]:
        """All hosts, each migration domain, and the reaches with the most VMs."""
        domains, usable_hosts = self._context.migration_domain, self._context.usable_hosts
        regions = [(domains == domain) & usable_hosts for domain in np.unique(domains)]
        vm_counts = Counter(self.reach_indexes[~self.fixed_vms].tolist())
        regions += [self.reaches[index] for index, _ in vm_counts.most_common()]
        distinct_regions = {region.tobytes(): region for region in regions}
        return [self.all_hosts, *list(distinct_regions.values())[:_MAX_REGIONS]]

    def _generate_constraints(self) -> Iterator[tuple[Floats, float]]:
        """Yields each host's supply, and the total demand."""
        context, state, weights = self._context, self._context.state, self._context.weights
        cores, max_usage = self.limits[:, CORES], np.maximum(state.capacity, state.usage)
        # For each resource class but shared cores: the hosts' supply, and the VMs' requests.
        resources = [
            (self.limits[:, c], state.requests[:, c]) for c in list_additive_columns(state)
        ]
        dedicated_cores = weights.min_cores * ~weights.uses_shared_cores
        resources.append((max_usage[:, DEDICATED_CORES], dedicated_cores))
        threads = np.minimum(cores * state.width, max_usage[:, THREADS])
        if (threads < cores * weights.width)[self.all_hosts].any():
            resources.append((threads, state.requests[:, THREADS]))
        for region in self._list_regions():
            is_confined = (self.reaches & ~region).sum(axis=1)[self.reach_indexes] == 0
            vms = np.where(self.fixed_vms, region[state.assignment], is_confined)
            rows = [(cores * region, weights.compute_min_shared_cores(vms))]
            rows += [(supply * region, requests[vms].sum()) for supply, requests in resources]
            rows = [(supply, min(demand, supply.sum())) for supply, demand in rows if demand]
            yield from rows
            host_counts = (self._count_min_hosts(*row, region) for row in rows)
            yield region.astype(np.float64), max(host_counts, default=0)
        scope_counts = (
            (len(context.list_members(members)) - members.count_misplaced()) / group.max_per_scope
            for members in state.occupancy.group_members.values()
            if (group := members.group).policy == "anti-affinity" and not group.soft
        )
        yield self.all_hosts.astype(np.float64), math.ceil(max(scope_counts, default=0))

    def _count_min_hosts(self, supply: Floats, demand: float, region: Mask) -> int:
        shortage = demand - supply[self.required_hosts].sum()
        required_count = int((self.required_hosts & region).sum())
        return required_count + count_min_terms(supply[self.optional_hosts], shortage)

    def _solve_lp(self) -> tuple[int, Indexes]:
        hosts = np.flatnonzero(self.optional_hosts)
        classes, first_positions, class_sizes = np.unique(
            self.host_classes[hosts], return_index=True, return_counts=True
        )
        supply = self.supply[hosts[first_positions]]
        shortages = -self.compute_slack(self.required_hosts)
        is_unmet = (shortages > 0) & supply.any(axis=0)
        if len(classes) > 1:
            counts = _solve_covering_lp(supply[:, is_unmet] / shortages[is_unmet], class_sizes)
        else:
            counts = (shortages[is_unmet] / supply[:, is_unmet]).max(axis=1, initial=0)
        surplus = np.zeros(self.host_classes.max() + 1, np.intp)
        surplus[classes] = class_sizes - np.ceil(counts - 1e-6)
        return int(self.required_hosts.sum()) + math.ceil(counts.sum() - 1e-4), surplus


def count_min_terms(amounts: Floats | Sequence[float], total: float) -> int:
    """The minimum number of `amounts` whose sum reaches `total`."""
    return int(np.searchsorted(np.cumsum(np.sort(amounts)[::-1]), total)) + 1 if total > 0 else 0


def _solve_covering_lp(shares: Floats, class_sizes: Indexes) -> Floats:
    """Minimize the sum of `counts`, subject to `counts @ shares >= 1` and `class_sizes`."""
    program = LinearProgram()
    rows = [program.add_row(lower=1 - 1e-9) for _ in shares.T]
    counts = [
        program.add_column(1, zip(rows, class_shares, strict=True), upper=size)
        for class_shares, size in zip(shares.tolist(), class_sizes.tolist(), strict=True)
    ]
    if not program.solve_to_optimality(TimeBudget()):
        return np.zeros(len(class_sizes))  # A trivial bound, but a valid one.
    return np.array([count.solution_value() for count in counts])
