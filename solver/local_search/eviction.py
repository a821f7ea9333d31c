"""Frees capacity for a VM that fits on no host, by evicting the VMs that are cheapest to move."""

import numpy as np

from corepair.placement.cpu_cost import compute_core_cost
from corepair.solver.equivalence_classes import index_keys
from corepair.solver.filters import compute_added_cost
from corepair.solver.local_search.relocate import try_relocate
from corepair.solver.local_search.weights import list_additive_columns
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import (
    CORES,
    DEDICATED_CORES,
    MEMORY,
    UNASSIGNED,
    Floats,
    Indexes,
    Mask,
)

_MAX_CANDIDATE_VMS = 6_000
_MAX_HOST_ATTEMPTS = 3
_MAX_EVICTIONS_PER_HOST = 64
_MOVED_VM_PRICE = 0.05
"""The price of evicting a VM that already migrates. Evicting any other VM costs 1."""
_NO_TARGET_PRICE = 6.0
"""The surcharge for evicting a VM that fits nowhere else, if it is as large as the inserted VM."""


class Evictor:
    """Prices eviction sets on many hosts at once.

    A flavor's penalty rises each time that one of its VMs needs an eviction. A long chain
    therefore shifts from evicting flavors that are hard to place to those that are easy.
    """

    def __init__(self, context: RebalanceContext) -> None:
        self._context, self._state = context, context.state
        self._random = np.random.default_rng(0)
        vm_indexes, host_count = range(len(context.state.vms)), len(context.state.hosts)
        flavors, self._flavors = index_keys(map(context.get_flavor_key, vm_indexes))
        self._penalties = np.zeros(len(flavors))
        reaches, reach_indexes = index_keys(map(context.get_reach, vm_indexes))
        host_counts = np.array([reach.hosts.sum() for reach in reaches])
        self._has_narrow_reach = host_counts[reach_indexes] < context.usable_hosts.sum() / 2
        # One row per host, padded with -1: its movable VMs, the cores that each releases, and the
        # cores that each needs on another host.
        self._residents: Indexes = np.zeros((host_count, 0), np.intp)
        self._released_cores = self._required_cores = np.zeros((host_count, 0))
        self._stale_hosts = set(range(host_count))

    def reset_penalties(self) -> None:
        self._penalties[:] = 0

    def insert_vm(self, vm_index: int, candidates: Mask | bool = True) -> list[int] | None:
        """Assign an unassigned VM. Returns the evicted VMs, or None if it stays unassigned."""
        hosts = np.flatnonzero(self._context.find_allowed_hosts(vm_index) & candidates)
        if not len(hosts):
            return None
        self._penalties[self._flavors[vm_index]] += 1
        hosts = self._sample_hosts(hosts)
        self._refresh_rows(hosts)
        if not self._residents.shape[1]:
            return None
        prices = self._compute_prices(vm_index, hosts)
        costs, selected = self._select_eviction_sets(vm_index, hosts, prices.copy())
        for row in np.argsort(costs)[:_MAX_HOST_ATTEMPTS].tolist():
            if costs[row] < np.inf:
                order = np.lexsort((prices[row], ~selected[row]))
                residents = self._residents[hosts[row], order[np.isfinite(prices[row, order])]]
                if evicted := self._evict_until_fit(vm_index, hosts.item(row), residents.tolist()):
                    return evicted
        return None

    def _sample_hosts(self, hosts: Indexes) -> Indexes:
        """Limit `hosts` to a random sample that is biased towards free cores and memory."""
        sample_size = max(_MAX_CANDIDATE_VMS // max(self._residents.shape[1], 16), 16)
        if len(hosts) <= sample_size:
            return hosts
        cores, memory_mb = (self._context.get_available(c)[hosts] for c in (CORES, MEMORY))
        scores = self._random.random(len(hosts))
        scores += 0.3 * (cores > 0) + 0.3 * memory_mb / max(memory_mb.max(), 1)
        return hosts[np.argpartition(-scores, sample_size)[:sample_size]]

    def _refresh_rows(self, hosts: Indexes) -> None:
        self._stale_hosts |= self._state.pop_changed_hosts()
        for host_index in self._stale_hosts.intersection(hosts.tolist()):
            self._stale_hosts.remove(host_index)
            vm_indexes = self._context.list_movable_vms(host_index)
            if (count := len(vm_indexes)) > self._residents.shape[1]:
                padding = (0, 0), (0, count - self._residents.shape[1])
                self._residents = np.pad(self._residents, padding, constant_values=-1)
                self._released_cores = np.pad(self._released_cores, padding)
                self._required_cores = np.pad(self._required_cores, padding)
            self._residents[host_index] = -1
            if vm_indexes:
                costs = (self._estimate_cores(index, host_index) for index in vm_indexes)
                released, required = zip(*costs, strict=True)
                self._residents[host_index, :count] = vm_indexes
                self._released_cores[host_index, :count] = released
                self._required_cores[host_index, :count] = required

    def _estimate_cores(self, vm_index: int, host_index: int) -> tuple[float, float]:
        """The cores that evicting the VM releases, and the cores that it needs elsewhere."""
        vm, width = self._state.vms[vm_index], self._state.loads[host_index].capacity.width
        cores = compute_core_cost(vm, width)[0]
        if (domain := self._context.get_odd_domain(vm_index)) is None:
            return cores, cores
        if self._context.compute_released_cost(vm_index)[0] < cores:
            return vm.vcpus / width, cores  # Its last core is shared with another VM.
        idle_threads = self._state.get_idle_threads(domain)
        return cores, cores - int(idle_threads is not None and np.count_nonzero(idle_threads) > 1)

    def _compute_prices(self, vm_index: int, hosts: Indexes) -> Floats:
        """The price of evicting each resident of `hosts`."""
        context, residents = self._context, self._residents[hosts]
        required_cores = self._required_cores[hosts].astype(np.intp)
        # Entry n + 1 is the most memory available on a host with at least n available cores.
        targets = context.open_hosts & context.target_hosts
        cores, memory_mb = (context.get_available(column)[targets] for column in (CORES, MEMORY))
        max_memory_mb = np.zeros(required_cores.max() + 2)
        entries = (cores.clip(-1, required_cores.max()) + 1).astype(np.intp)
        np.maximum.at(max_memory_mb, entries, memory_mb)
        max_memory_mb = np.maximum.accumulate(max_memory_mb[::-1])[::-1]
        resident_memory_mb, flavors = context.vm_memory_mb[residents], self._flavors[residents]
        has_no_target = max_memory_mb[required_cores + 1] < resident_memory_mb
        # That capacity is probably out of reach for a flavor that has already needed an eviction.
        has_no_target |= self._has_narrow_reach[residents] & (self._penalties[flavors] > 0)

        size_ratio = context.weights.sizes[residents] / context.weights.sizes[vm_index]
        is_unmoved = self._state.origin[residents] == hosts[:, None]
        prices = np.where(is_unmoved, 1.0, _MOVED_VM_PRICE) + 0.1 * size_ratio
        prices += 0.02 * np.minimum(resident_memory_mb / context.vm_memory_mb[vm_index], 8)
        noise = 1 + 0.2 * self._random.random(prices.shape)
        penalties = np.sqrt(1 + self._penalties[flavors])
        prices += has_no_target * _NO_TARGET_PRICE * size_ratio * penalties * noise
        prices[(residents < 0) | (flavors == self._flavors[vm_index])] = np.inf
        return np.asarray(prices)

    def _list_shortages(self, vm_index: int, hosts: Indexes) -> list[tuple[Floats, Floats]]:
        """Per requested resource class: each host's shortage, and what each resident releases."""
        context, state, residents = self._context, self._state, self._residents[hosts]
        vm, is_shared = state.vms[vm_index], context.weights.uses_shared_cores
        available = context.get_available(DEDICATED_CORES if vm.dedicated else CORES)[hosts]
        released = self._released_cores[hosts] * (is_shared[residents] == is_shared[vm_index])
        shortages = [((compute_added_cost(state, vm)[0][hosts] - available).clip(0), released)]
        for column in list_additive_columns(state):
            if amount := state.requests[vm_index, column]:
                shortage = (amount - context.get_available(column)[hosts]).clip(0)
                shortages.append((shortage, state.requests[residents, column]))
        return shortages

    def _select_eviction_sets(
        self, vm_index: int, hosts: Indexes, prices: Floats
    ) -> tuple[Floats, Mask]:
        """Greedy set cover of each host's shortages. Returns each set's cost and its residents."""
        shortages = self._list_shortages(vm_index, hosts)
        costs = np.zeros(len(hosts))
        selected, is_covered = np.zeros(prices.shape, np.bool_), np.zeros(len(hosts), np.bool_)
        rows = np.arange(len(hosts))
        for _ in range(_MAX_EVICTIONS_PER_HOST):
            coverage = sum(
                np.minimum(released[rows], shortage[rows, None]) / (shortage[rows, None] + 1e-9)
                for shortage, released in shortages
            )
            columns = (prices[rows] / (coverage + 1e-9)).argmin(axis=1)
            costs[rows] += prices[rows, columns]
            prices[rows, columns], selected[rows, columns] = np.inf, True
            for shortage, released in shortages:
                shortage[rows] = np.maximum(shortage[rows] - released[rows, columns], 0)
            is_covered[rows] = sum(shortage[rows] for shortage, _ in shortages) == 0
            min_cost = costs[is_covered].min(initial=np.inf)
            rows = rows[~is_covered[rows] & (costs[rows] < min_cost)]
            if not len(rows):
                break
        costs[~is_covered] = np.inf
        return costs, selected

    def _evict_until_fit(self, vm_index: int, host_index: int, residents: list[int]) -> list[int]:
        """Evict `residents` in order until the VM fits, then reassign those that still fit.

        Returns the evicted VMs. If there are none, the assignment is unchanged.
        """
        context, state, sizes = self._context, self._state, self._context.weights.sizes
        checkpoint = state.create_checkpoint()
        for position, resident in enumerate(residents):
            state.move_vm(resident, UNASSIGNED)
            if try_relocate(context, vm_index, host_index):
                earlier = sorted(residents[:position], key=lambda index: -sizes[index])
                return [resident, *(i for i in earlier if not try_relocate(context, i, host_index))]
        state.restore_checkpoint(checkpoint)
        return []
