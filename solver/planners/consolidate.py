"""The consolidate planner minimizes the hosts in use. Closing a host migrates all its VMs."""

from collections.abc import Callable

import numpy as np

from corepair.solver.bounds.host_cover import HostCover
from corepair.solver.column_generation.templates import Templates, solve_templates
from corepair.solver.local_search.defragment import compute_demand
from corepair.solver.local_search.driver import Outcome, stop_after_failures, stop_when
from corepair.solver.local_search.ejection_chain import EjectionChain
from corepair.solver.local_search.reinsertion import Reinserter
from corepair.solver.local_search.relocate import revert_redundant_migrations
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.planners.host_closing import ClosingSelector
from corepair.solver.state import CORES, MEMORY, Indexes

_MAX_CONSECUTIVE_FAILURES = 4
_MAX_EVICTION_FAILURES = 150
_MAX_BATCH_EVICTION_FAILURES = 250
_MAX_BATCH_ATTEMPTS = 4
_MIN_RETAINED_MOVE_SHARE = 0.8
"""The least share of the templates' moves that remains once redundant ones are reverted."""
_SHORT_LP_WORK, _LONG_LP_WORK = 500_000_000, 6_000_000_000
_LONG_LP_RATIO = 1.05
"""The LP gets `_LONG_LP_WORK` if the first solution's hosts exceed the bound by this ratio."""
_TIGHT_BOUND_RATIO = 1.01
_MARGINAL_COST_RATIO = 1.02
"""Below this ratio of hosts to the bound, each further host must justify the moves that it adds."""


def compute_moves_per_host(context: RebalanceContext) -> float:
    """The maximum number of moves that closing one more host justifies."""
    return max(60, 4 * len(context.state.vms) / max(len(np.unique(context.state.origin)), 1))


def consolidate_hosts(chain: EjectionChain, report_progress: Callable[[str], None]) -> int:
    """Returns a lower bound on the hosts in use."""
    if not chain.context.state.vms:
        return 0
    return _ConsolidatePlanner(chain, report_progress).run_stages()


class _ConsolidatePlanner:
    def __init__(self, chain: EjectionChain, report_progress: Callable[[str], None]) -> None:
        self._context = context = chain.context
        self._state, self._report_progress = context.state, report_progress
        context.open_hosts = context.usable_hosts.copy()
        self._cover, self._reinserter = HostCover(context), Reinserter(chain)
        self._selector = ClosingSelector(context, self._cover)
        self._bound, self._moves_per_host = self._cover.bound, compute_moves_per_host(context)
        self._initial = self._best = context.state.assignment.copy()
        self._best_host_count = context.used_host_count
        self._best_cost = self._initial_cost = self._compute_cost()
        self._templates: Templates | None = None
        self._untried_hosts: list[int] | None = None
        """The hosts that are cheapest to close, if `_close_cover_surplus` has deferred them."""
        self._first_batch_size: int | None = None
        self._move_allowance = context.max_moves - context.state.move_count

    def run_stages(self) -> int:
        stages = (
            self._close_cheapest_hosts,
            self._tighten_bound,
            self._close_cover_surplus,
            self._close_template_surplus,
            self._apply_templates,
            self._close_deferred_hosts,
            self._close_hosts_individually,
            self._reduce_moves,
        )
        if self._can_improve():
            for stage in stages:
                stage()
            self._context.load_solution(self._best)
        return self._bound

    def _close_cheapest_hosts(self) -> None:
        """A fast first solution with few moves. Most fleets reach the bound without evictions."""
        hosts = self._selector.select_hosts(self._move_allowance)
        if self._move_allowance < np.inf:
            self._close_batch(hosts)
            self._first_batch_size = len(hosts)
        elif self._complete_solution(self._restart_without_hosts(hosts), max_failures=0):
            self._record_solution()

    def _tighten_bound(self) -> None:
        if self._can_improve():
            self._load_initial_solution()
            is_close = self._best_host_count <= self._bound * _LONG_LP_RATIO
            work = _SHORT_LP_WORK if is_close else _LONG_LP_WORK
            if templates := solve_templates(self._context, self._cover, work):
                self._templates, self._bound = templates, max(self._bound, templates.bound)
            self._cover.require_host_count(self._bound)

    def _close_cover_surplus(self) -> None:
        """The cover selects hosts well if its bound is tight, or if all hosts are of one class."""
        if not self._can_improve():
            return
        cover, batch_size = self._cover, self._first_batch_size
        is_reliable = (
            (self._templates is not None and len(self._templates.host_classes) == 1)
            or self._bound <= cover.bound * _TIGHT_BOUND_RATIO
            or self._move_allowance < np.inf
        )
        if batch_size is None:
            hosts = self._selector.select_hosts()
            if is_reliable and self._count_remaining_hosts(hosts) <= self._bound:
                self._close_batch(hosts)
                batch_size = len(hosts)
            else:
                self._untried_hosts = hosts
        if is_reliable and self._can_improve():
            hosts = self._selector.select_hosts(self._move_allowance, cover.surplus)
            if batch_size is None or len(hosts) > batch_size:
                self._close_batch(hosts, cover.surplus)

    def _get_applicable_templates(self) -> Templates | None:
        is_applicable = not self._context.move_limit_reached and self._can_improve()
        return self._templates if is_applicable else None

    def _close_template_surplus(self) -> None:
        """Keep open as many hosts of each class as the pattern LP uses."""
        if (templates := self._get_applicable_templates()) and len(templates.host_classes) > 1:
            self._load_initial_solution()
            self._close_batch(templates.list_surplus_hosts())

    def _apply_templates(self) -> None:
        """Fill each host with a pattern of the LP, unless that takes too many moves to be best."""
        if templates := self._get_applicable_templates():
            self._load_initial_solution()
            unassigned_vms = templates.apply_patterns()
            self._context.weights.update_prices(self._context.open_hosts)
            min_moves = int(self._state.move_count * _MIN_RETAINED_MOVE_SHARE)
            min_cost = self._bound * self._moves_per_host + min_moves
            if self._is_better(self._bound, min_cost) and self._complete_solution(unassigned_vms):
                self._record_solution()

    def _close_deferred_hosts(self) -> None:
        has_gap = self._best_host_count > self._bound * _TIGHT_BOUND_RATIO
        if self._untried_hosts is not None and has_gap:
            self._close_batch(self._untried_hosts)

    def _close_hosts_individually(self) -> None:
        context, state, cover = self._context, self._state, self._cover
        context.load_solution(self._best)
        context.open_hosts = context.usable_hosts & state.used
        context.weights.update_prices(context.open_hosts)
        candidates = cover.optional_hosts.copy()

        def close_cheapest_host() -> Outcome:
            is_redundant = (cover.supply <= cover.compute_slack(context.open_hosts)).all(axis=1)
            hosts = np.flatnonzero(context.open_hosts & candidates & is_redundant)
            move_counts = context.sum_by_host(context.unmoved_vms)
            move_weight = 1 if context.max_moves < np.inf else 0.01
            costs = context.sum_by_host(context.weights.sizes) + move_counts * move_weight
            if not len(hosts):
                return Outcome.EXHAUSTED
            host_index, checkpoint = hosts.item(costs[hosts].argmin()), state.create_checkpoint()
            if not context.check_move_limit(int(move_counts[host_index])):
                return Outcome.EXHAUSTED
            candidates[host_index] = False
            vm_indexes = self._unassign_residents([host_index])
            if not self._reinserter.reinsert_vms(vm_indexes, _MAX_EVICTION_FAILURES):
                revert_redundant_migrations(context, state.list_changed_vms(checkpoint))
                if self._record_solution():
                    context.open_hosts &= state.used
                    return Outcome.IMPROVED
            state.restore_checkpoint(checkpoint)
            context.open_hosts[host_index] = True
            return Outcome.REJECTED

        context.search.run(
            {"close_host": close_cheapest_host},
            stop_when(lambda: self._best_host_count <= self._bound),
            stop_after_failures(_MAX_CONSECUTIVE_FAILURES),
        )

    def _reduce_moves(self) -> None:
        """Targeting a bound that is then missed wastes moves, so target the host count reached."""
        context = self._context
        if self._can_improve() and self._best is not self._initial and context.max_moves == np.inf:
            self._cover.require_host_count(self._best_host_count)
            hosts = self._selector.select_hosts()
            if self._count_remaining_hosts(hosts) != self._best_host_count:
                return
            vm_indexes = self._restart_without_hosts(hosts)
            if not self._reinserter.reinsert_vms(vm_indexes, _MAX_EVICTION_FAILURES):
                revert_redundant_migrations(context, context.list_moved_vms())
                self._record_solution()

    def _close_batch(self, hosts: list[int], quota: Indexes | None = None) -> None:
        """Close all of `hosts`, or fewer if that exceeds the move limit."""
        context, selector = self._context, self._selector
        for _ in range(_MAX_BATCH_ATTEMPTS):
            host_count = self._count_remaining_hosts(hosts)
            context.move_limit_reached |= context.max_moves < np.inf and host_count > self._bound
            if host_count >= self._best_host_count or context.budget.is_exhausted():
                return
            if not self._complete_solution(self._restart_without_hosts(hosts)):
                return
            if context.check_move_limit():
                self._record_solution()
                return
            excess_moves = self._state.move_count - context.max_moves
            hosts = selector.select_hosts(selector.estimate_moves(hosts) - excess_moves, quota)

    def _complete_solution(
        self, vm_indexes: list[int], max_failures: int = _MAX_BATCH_EVICTION_FAILURES
    ) -> bool:
        """Assign the unassigned VMs, reopening hosts as needed. Returns whether all have a host."""
        context = self._context
        vm_indexes = self._reinserter.reinsert_vms(vm_indexes, max_failures)
        while vm_indexes:
            if context.budget.is_exhausted() or not self._reopen_hosts(vm_indexes):
                return False
            vm_indexes = self._reinserter.assign_remaining_vms(vm_indexes, max_failures)
        revert_redundant_migrations(context, context.list_moved_vms())
        return True

    def _reopen_hosts(self, vm_indexes: list[int]) -> bool:
        """Reopen capacity for half of the VMs' cores. Returns whether any host was reopened."""
        context, limits, sizes = self._context, self._cover.limits, self._context.weights.sizes
        cores, mb_per_core = compute_demand(context, vm_indexes)
        usable_cores = np.minimum(limits[:, CORES], limits[:, MEMORY] / mb_per_core)
        scores = usable_cores + np.bincount(self._state.origin, minlength=len(limits)) * 1e-3
        missing_cores, has_reopened = cores / 2, False
        for index in sorted(
            vm_indexes, key=lambda i: (context.get_reach(i).hosts.sum(), -sizes[i])
        ):
            reach, origin = context.get_reach(index), self._state.origin[index]
            hosts = reach.targets.copy()
            hosts[origin] = reach.hosts[origin]
            if (hosts := hosts & ~context.open_hosts).any():
                host_index = int(np.where(hosts, scores, -1).argmax())
                context.open_hosts[host_index] = has_reopened = True
                if (missing_cores := missing_cores - usable_cores[host_index]) <= 0:
                    break
        return has_reopened

    def _load_initial_solution(self) -> None:
        self._context.load_solution(self._initial)
        self._context.open_hosts = self._context.usable_hosts.copy()

    def _restart_without_hosts(self, hosts: list[int]) -> list[int]:
        self._load_initial_solution()
        vm_indexes = self._unassign_residents(hosts)
        self._context.weights.update_prices(self._context.open_hosts)
        return vm_indexes

    def _unassign_residents(self, hosts: list[int]) -> list[int]:
        self._context.open_hosts[hosts] = False
        vm_indexes = [index for host in hosts for index in self._context.list_residents(host)]
        self._context.unassign_vms(vm_indexes)
        return vm_indexes

    def _count_remaining_hosts(self, closed_hosts: list[int]) -> int:
        return int(self._cover.all_hosts.sum()) - len(closed_hosts)

    def _can_improve(self) -> bool:
        return self._best_host_count > self._bound and not self._context.budget.is_exhausted()

    def _compute_cost(self) -> float:
        return self._context.used_host_count * self._moves_per_host + self._state.move_count

    def _is_better(self, host_count: int, cost: float) -> bool:
        """Far from the bound, fewer hosts are better. Near it, the cost in moves decides."""
        threshold = int(self._bound * _MARGINAL_COST_RATIO)
        best = max(self._best_host_count, threshold), self._best_cost
        return (max(host_count, threshold), cost) < best

    def _record_solution(self) -> bool:
        """Keep the assignment if it is the best so far, and costs less than the initial one."""
        context, cost = self._context, self._compute_cost()
        host_count, move_count = context.used_host_count, self._state.move_count
        is_better = self._is_better(host_count, cost) and cost < self._initial_cost
        if not (is_better and context.check_move_limit()):
            return False
        self._best = self._state.assignment.copy()
        self._best_host_count, self._best_cost = host_count, cost
        self._report_progress(
            f"{host_count:,} hosts in {move_count:,} moves; the bound is {self._bound:,}"
        )
        return True
