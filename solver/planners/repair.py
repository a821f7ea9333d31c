"""The repair planner migrates VMs off drained hosts and resolves violations, under every goal."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from corepair.placement.groups import GroupMembers
from corepair.solver.equivalence_classes import group_by_key
from corepair.solver.host_selector import rank_hosts
from corepair.solver.local_search.driver import as_operator
from corepair.solver.local_search.ejection_chain import EjectionChain
from corepair.solver.local_search.reinsertion import Reinserter
from corepair.solver.local_search.relocate import revert_redundant_migrations
from corepair.solver.planners import violations
from corepair.solver.state import CORES, MEMORY
from corepair.solver.strategy import Strategy

_MAX_EVICTION_FAILURES = 150
_MAX_BATCH_EVICTION_FAILURES = 500
_MAX_FAILED_CHAINS_PER_FLAVOR = 2
_MAX_SCOPE_ATTEMPTS = 8
_MAX_MEMBER_ATTEMPTS = 8


def repair_violations(chain: EjectionChain) -> None:
    # One repair can free capacity for another, so the stages repeat until nothing moves.
    chain.context.search.run({"repair": as_operator(_RepairPlanner(chain).run_stages)})


class _RepairPlanner:
    def __init__(self, chain: EjectionChain) -> None:
        self._chain, self._context, self._state = chain, chain.context, chain.context.state
        is_balancing = chain.context.request.goal == "balance"
        self._strategy: Strategy = "spread" if is_balancing else "balanced"
        self._failed_chains_by_flavor: Counter[Hashable] = Counter()
        self._failed_chain_count = 0
        self._is_first_round = True

    def run_stages(self) -> bool:
        """Returns whether any VM moved."""
        stages = self._migrate_misplaced_vms, self._repair_groups, self._repair_overfull_hosts
        initial_assignment = self._state.assignment.copy()
        self._failed_chains_by_flavor.clear()
        for stage in stages:
            stage()
        self._is_first_round = False
        return bool((self._state.assignment != initial_assignment).any())

    def _choose_host(self, vm_index: int) -> int | None:
        context, state, vm = self._context, self._state, self._state.vms[vm_index]
        fit = context.evaluate_fit(vm_index)
        if not fit.hosts.any():
            return None
        if fit.hosts[origin := state.origin.item(vm_index)]:
            return origin
        lacks_headroom = None
        if context.request.headroom:
            lacks_headroom = state.free_memory_mb - vm.memory_mb < context.headroom[MEMORY]
            lacks_headroom |= state.free_cores - fit.cores < context.headroom[CORES]
        names = rank_hosts(state, vm, self._strategy, candidates=fit.hosts, avoided=lacks_headroom)
        return state.host_indexes[names[0]]

    def _try_migrate(self, vm_index: int, *, evict: bool) -> bool:
        """Each failed ejection chain shortens later ones, and repeated failures bar the flavor."""
        context, vm = self._context, self._state.vms[vm_index]
        if context.budget.is_exhausted():
            return False
        flavor = context.get_reach(vm_index), vm.memory_mb, vm.groups
        evict = evict and self._failed_chains_by_flavor[flavor] < _MAX_FAILED_CHAINS_PER_FLAVOR
        max_failures = _MAX_EVICTION_FAILURES // (1 + self._failed_chain_count // 8) + 5
        moved = self._chain.try_reassign([vm_index], self._choose_host, max_failures * evict)
        if evict and not moved:
            self._failed_chains_by_flavor[flavor] += 1
            self._failed_chain_count += 1
        return moved

    def _try_migrate_any(self, vm_indexes: list[int]) -> bool:
        return any(self._try_migrate(i, evict=evict) for evict in (False, True) for i in vm_indexes)

    def _migrate_individually(self, vm_indexes: list[int]) -> list[int]:
        """VMs that fit without evictions go first. Returns the VMs that could not migrate."""
        for evict in False, True:
            vm_indexes = [i for i in vm_indexes if not self._try_migrate(i, evict=evict)]
        return vm_indexes

    def _migrate_misplaced_vms(self) -> None:
        """If this needs evictions or leaves VMs behind, the first round tries other methods too."""
        context, state, sizes = self._context, self._state, self._context.weights.sizes
        vm_indexes = [i for i in context.list_misplaced_vms() if not context.pinned_vms[i]]
        vm_indexes.sort(key=lambda index: (self._get_priority(index), -sizes[index]))
        initial_assignment = state.assignment.copy()
        remaining_vms = self._migrate_individually(vm_indexes)
        infeasible_vms = {i for i in remaining_vms if not context.find_allowed_hosts(i).any()}
        vm_indexes = [index for index in vm_indexes if index not in infeasible_vms]
        has_evicted = np.count_nonzero(state.assignment != initial_assignment) > len(vm_indexes)
        if not self._is_first_round or not (has_evicted or set(remaining_vms) - infeasible_vms):
            return
        best_score, best_assignment = self._compute_score(), state.assignment.copy()
        for method in self._migrate_as_batch, self._migrate_by_host:
            if context.budget.is_exhausted():
                break
            context.load_solution(initial_assignment)
            self._failed_chains_by_flavor.clear()
            if method(vm_indexes) and (score := self._compute_score()) < best_score:
                best_score, best_assignment = score, state.assignment.copy()
            if (best_assignment != state.origin)[vm_indexes].all():
                break
        context.load_solution(best_assignment)

    def _get_priority(self, vm_index: int) -> int:
        """0 for a running VM of a down host, 1 for its other VMs, and 2 for those of live hosts."""
        if self._state.hosts[self._state.origin[vm_index]].state != "down":
            return 2
        return 0 if self._state.vms[vm_index].state == "running" else 1

    def _compute_score(self) -> tuple[int, ...]:
        """Misplaced VMs of priority 0 and 1, hosts with misplaced VMs, misplaced VMs, and moves."""
        vm_indexes = self._context.list_misplaced_vms()
        counts = Counter(map(self._get_priority, vm_indexes))
        host_count = len(np.unique(self._state.assignment[vm_indexes]))
        return counts[0], counts[1], host_count, len(vm_indexes), self._state.move_count

    def _migrate_as_batch(self, vm_indexes: list[int]) -> bool:
        """Pack the VMs as consolidation does, which pairs other VMs if cores are short."""
        context, checkpoint = self._context, self._state.create_checkpoint()
        context.unassign_vms(vm_indexes)
        self._chain.evictor.reset_penalties()
        if not context.check_move_limit():
            return False
        if Reinserter(self._chain).reinsert_vms(vm_indexes, _MAX_BATCH_EVICTION_FAILURES):
            return False
        revert_redundant_migrations(context, self._state.list_changed_vms(checkpoint))
        return context.check_move_limit()

    def _migrate_by_host(self, vm_indexes: list[int]) -> bool:
        """Empty as many hosts as possible: down hosts first, then the least loaded."""
        context, state = self._context, self._state
        vms_by_host = group_by_key(vm_indexes, state.origin.item)
        if len(vms_by_host) < 2:
            return False
        costs = context.weights.sizes if context.max_moves == np.inf else np.ones(len(state.vms))
        for _, host_vms in sorted(
            vms_by_host.items(),
            key=lambda item: (state.hosts[item[0]].state != "down", costs[item[1]].sum()),
        ):
            self._migrate_individually(host_vms)
        return True

    def _repair_groups(self) -> None:
        for members in violations.list_violated_groups(self._context):
            if members.group.policy == "affinity":
                self._repair_affinity_group(members)
            else:
                self._repair_anti_affinity_group(members)

    def _repair_anti_affinity_group(self, members: GroupMembers) -> None:
        context, state = self._context, self._state

        def get_move_cost(vm_index: int) -> tuple[bool, bool, int]:
            host_fits = state.max_memory_mb[state.assignment[vm_index]] >= 0
            return not context.is_moved(vm_index), host_fits, state.vms[vm_index].memory_mb

        def count_members(scope: str) -> int:
            return len(violations.predict_members(context, members).scopes.get(scope, ()))

        for scope in list(members.scopes):
            while count_members(scope) > members.group.max_per_scope:
                vm_indexes = [state.vm_indexes[name] for name in members.scopes[scope]]
                movable_vms = [index for index in vm_indexes if not context.pinned_vms[index]]
                movable_vms.sort(key=get_move_cost)
                if not self._try_migrate_any(movable_vms[:_MAX_MEMBER_ATTEMPTS]):
                    break

    def _repair_affinity_group(self, members: GroupMembers) -> None:
        context, vms, pinned_vms = self._context, self._state.vms, self._context.pinned_vms
        vm_indexes = context.list_members(members)
        vms_outside = {
            scope: [index for index in vm_indexes if vms[index].name not in names]
            for scope, names in members.scopes.items()
        }

        def get_move_cost(scope: str) -> tuple[int, int]:
            unmoved_vms = [index for index in vms_outside[scope] if not context.is_moved(index)]
            return len(unmoved_vms), sum(vms[index].memory_mb for index in unmoved_vms)

        # The target scope is chosen once: arriving members join the members that were there first.
        previous = context.target_scopes.get(members.group.name)
        scopes = [previous] if previous in vms_outside else sorted(vms_outside, key=get_move_cost)
        complete_scopes = [scope for scope in scopes if not pinned_vms[vms_outside[scope]].any()]
        for max_failures in 0, _MAX_EVICTION_FAILURES:
            for scope in complete_scopes[:_MAX_SCOPE_ATTEMPTS]:
                context.set_target_scope(members, scope)
                if self._try_join_target_scope(members, vms_outside[scope], max_failures):
                    return
        largest_scope = min(scopes, key=lambda scope: len(vms_outside[scope]))
        context.set_target_scope(members, largest_scope)
        movable_vms = [index for index in vms_outside[largest_scope] if not pinned_vms[index]]
        if not sum(self._try_join_target_scope(members, [index], 0) for index in movable_vms):
            context.set_target_scope(members, previous)

    def _try_join_target_scope(
        self, members: GroupMembers, vm_indexes: list[int], max_failures: int
    ) -> bool:
        """Move the VMs to their group's target scope, if that leaves fewer members misplaced."""
        context, state = self._context, self._state
        checkpoint, misplaced_count = state.create_checkpoint(), members.count_misplaced()
        scope, in_scope = context.target_scopes[members.group.name], np.zeros_like(state.present)
        in_scope[state.get_scope_hosts(members.group)[scope]] = True

        def choose_host(vm_index: int) -> int | None:
            if vm_index not in vm_indexes:
                return self._choose_host(vm_index)
            hosts = np.flatnonzero(context.evaluate_fit(vm_index).hosts & in_scope)
            return int(hosts[state.emptiness[hosts].argmin()]) if len(hosts) else None

        moved = self._chain.try_reassign(vm_indexes, choose_host, max_failures)
        if moved and members.count_misplaced() < misplaced_count:
            return True
        state.restore_checkpoint(checkpoint)
        return False

    def _repair_overfull_hosts(self) -> None:
        context, state = self._context, self._state
        for host_index in violations.list_overfull_hosts(context):
            checkpoint = state.create_checkpoint()
            excess = violations.predict_excess(context, host_index)
            while excess and self._try_migrate_any(
                violations.rank_eviction_candidates(
                    context, context.list_movable_vms(host_index), excess
                )
            ):
                previous_excess, excess = excess, violations.predict_excess(context, host_index)
                if excess != previous_excess:
                    checkpoint = state.create_checkpoint()
            # Roll back the trailing moves that did not reduce the excess.
            state.restore_checkpoint(checkpoint)
