"""Selects the hosts that consolidation can close with the fewest moves."""

import math
from bisect import bisect_right

import numpy as np

from corepair.solver.bounds.host_cover import HostCover
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import CORES, Floats, Indexes

_SUBGRADIENT_ITERATIONS = 24


class ClosingSelector:
    """Closing a host costs one move per VM, but can save moves that only pair VMs.

    When cores are short, each trust domain's idle threads on the open hosts must be filled. An odd
    VM that migrates anyway fills one at no cost; otherwise one extra move fills two. A host is
    therefore cheap if it has odd VMs and idle threads of domains with many idle threads. The price
    of each domain is a Lagrange multiplier, found by the subgradient method.
    """

    def __init__(self, context: RebalanceContext, cover: HostCover) -> None:
        state, weights = context.state, context.weights
        self._cover = cover
        self._move_counts = context.sum_by_host(context.unmoved_vms)
        self._memory_mb = context.sum_by_host(context.vm_memory_mb)
        domains: dict[str, int] = {}
        idle_entries = [
            (host_index, domains.setdefault(domain, len(domains)))
            for host_index, load in enumerate(state.loads)
            for domain, vcpus in load.domains.items()
            if vcpus % load.capacity.width
        ]
        odd_vm_entries = [
            (host_index, domains[name])
            for vm_index, host_index in enumerate(state.assignment.tolist())
            if (name := context.get_odd_domain(vm_index)) in domains
        ]
        # Closing the host of an entry removes or fills one idle thread of the entry's domain.
        entries = np.array(idle_entries + odd_vm_entries, np.intp).reshape(-1, 2)
        self._entry_hosts, self._entry_domains = entries.T
        self._idle_counts = np.bincount(entries[: len(idle_entries), 1], minlength=len(domains))
        required_cores = weights.compute_min_shared_cores(weights.uses_shared_cores)
        self._core_slack = cover.limits[cover.all_hosts, CORES].sum() - required_cores

    def select_hosts(self, max_moves: float = math.inf, quota: Indexes | None = None) -> list[int]:
        """As many hosts as the cover and `max_moves` allow, cheapest first.

        `quota` gives, per host class of the cover, how many hosts are considered before all others.
        """
        best_hosts = self._select_greedily(self._move_counts, max_moves, quota)
        if max_moves == math.inf and not self._estimate_pairing_moves(best_hosts):
            return best_hosts
        prices = np.full(len(self._idle_counts), 0.5)
        for iteration in range(1, _SUBGRADIENT_ITERATIONS + 1):
            entry_savings = prices[self._entry_domains] / 2
            savings = np.bincount(self._entry_hosts, entry_savings, len(self._move_counts))
            hosts = self._select_greedily(self._move_counts - savings, max_moves, quota)
            best_hosts = min(best_hosts, hosts, key=lambda h: (-len(h), self.estimate_moves(h)))
            step = (
                self._count_unfilled_threads(hosts) / (self._idle_counts + 1) * 2 / iteration**0.5
            )
            prices = (prices + step.clip(-0.3, 0.3)).clip(0, 1)
        return best_hosts

    def estimate_moves(self, hosts: list[int]) -> float:
        return float(self._move_counts[hosts].sum()) + self._estimate_pairing_moves(hosts)

    def _count_unfilled_threads(self, hosts: list[int]) -> Floats:
        """For each domain, the idle threads that remain once `hosts` are closed."""
        is_closed = np.zeros(len(self._move_counts))
        is_closed[hosts] = 1
        weights = is_closed[self._entry_hosts]
        filled_counts = np.bincount(self._entry_domains, weights, len(self._idle_counts))
        return np.asarray(self._idle_counts - filled_counts, np.float64)

    def _estimate_pairing_moves(self, hosts: list[int]) -> float:
        slack = self._core_slack - self._cover.limits[hosts, CORES].sum()
        return max(float((self._count_unfilled_threads(hosts).clip(0) // 2).sum() - slack), 0)

    def _select_greedily(self, costs: Floats, max_moves: float, quota: Indexes | None) -> list[int]:
        cover = self._cover
        order = np.lexsort((self._memory_mb, costs, self._memory_mb > 0))
        candidates = order[cover.optional_hosts[order]].tolist()
        slack, host_classes = cover.compute_slack(cover.all_hosts), cover.host_classes.tolist()
        hosts: list[int] = []
        exhausted_classes = set()
        unlimited = [len(candidates)] * len(cover.surplus)
        for remaining in [unlimited] if quota is None else [quota.tolist(), unlimited]:
            deferred_hosts = []
            for host_index in candidates:
                if (host_class := host_classes[host_index]) in exhausted_classes:
                    continue
                if remaining[host_class] <= 0:
                    deferred_hosts.append(host_index)
                elif (cover.supply[host_index] <= slack).all():
                    slack -= cover.supply[host_index]
                    hosts.append(host_index)
                    remaining[host_class] -= 1
                else:
                    exhausted_classes.add(host_class)
            candidates = deferred_hosts
        if max_moves == math.inf:
            return hosts
        counts = range(1, len(hosts) + 1)
        return hosts[
            : bisect_right(counts, max_moves, key=lambda n: self.estimate_moves(hosts[:n]))
        ]
