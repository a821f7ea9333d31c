"""Orders the migrations of an assignment, so that each is legal once the earlier ones complete."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from corepair.placement.groups import get_scope
from corepair.solver.host_selector import rank_hosts
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import UNASSIGNED, Indexes

_MAX_SINGLE_BLOCKER_ATTEMPTS = 200


@dataclass(frozen=True, slots=True)
class MigrationStep:
    vm_index: int
    source: int
    target: int
    unblocked_vm: int | None = None
    """Set if `target` is a temporary host: the VM that can migrate as a result of this step."""


def order_migrations(context: RebalanceContext) -> tuple[list[MigrationStep], dict[int, int]]:
    """Returns the steps, and the target of each VM that is deadlocked under every order tried.

    Deadlocked VMs stay on their origin. The assignment ends as the result of the steps.
    """
    state, targets, deadlocked = context.state, context.state.assignment.copy(), dict[int, int]()
    while True:
        for cycles_first in False, True:
            context.load_solution(state.origin)
            scheduler = _Scheduler(context, targets, cycles_first)
            if scheduler.schedule_steps():
                return scheduler.steps, deadlocked
        deadlocked.update(scheduler.pending)
        for vm_index in scheduler.pending:
            targets[vm_index] = state.origin[vm_index]
            # A partial repair may leave an affinity group more split than it was.
            for members in context.list_hard_groups(vm_index):
                if members.group.name in context.target_scopes:
                    vm_indexes = context.list_members(members)
                    targets[vm_indexes] = state.origin[vm_indexes]


class _Scheduler:
    """Prefers steps that cannot block another step, then those that another step depends on.

    With `cycles_first`, a step without dependents comes last, in case its target is the only
    temporary host.
    """

    def __init__(self, context: RebalanceContext, targets: Indexes, cycles_first: bool) -> None:
        self._context, self._state, self._cycles_first = context, context.state, cycles_first
        self.steps: list[MigrationStep] = []
        moved_vms = np.flatnonzero(targets != context.state.origin).tolist()
        self.pending: dict[int, int] = {index: targets.item(index) for index in moved_vms}
        """The target of each VM that has not reached it."""
        self._arrivals: defaultdict[int, dict[int, None]] = defaultdict(dict)
        for vm_index, target in self.pending.items():
            self._arrivals[target][vm_index] = None
        self._changed_hosts = set(self._arrivals)
        self._contended_hosts: set[int] = set()
        """Hosts that may have capacity for some of their arrivals, but not for all."""

    def schedule_steps(self) -> bool:
        """Returns whether every VM reached its target."""
        while self.pending:
            if self._changed_hosts:
                self._add_uncontended_steps()
            elif not (self._add_contended_step() or self._break_cycle() or self._add_legal_steps()):
                return False
        return True

    def _is_legal(self, vm_index: int) -> bool:
        state, target_name = self._state, self._state.host_names[self.pending[vm_index]]
        return not state.occupancy.get_rejection_cause(state.vms[vm_index], target_name)

    def _add_step(self, vm_index: int, target: int, unblocked_vm: int | None = None) -> None:
        source = self._state.assignment.item(vm_index)
        self._state.move_vm(vm_index, target)
        if target == self.pending[vm_index]:
            del self.pending[vm_index], self._arrivals[target][vm_index]
            unblocked_vm = None
        self.steps.append(MigrationStep(vm_index, source, target, unblocked_vm))
        self._changed_hosts.add(source)
        self._changed_hosts.update(self.pending[i] for i in self._list_pending_peers(vm_index))

    def _list_pending_peers(self, vm_index: int) -> list[int]:
        """The other pending members of the VM's hard groups."""
        return [
            peer_index
            for members in self._context.list_hard_groups(vm_index)
            for peer_index in self._context.list_members(members)
            if peer_index in self.pending and peer_index != vm_index
        ]

    def _has_dependents(self, vm_index: int) -> bool:
        arrivals = self._arrivals.get(self._state.assignment.item(vm_index))
        return bool(arrivals or self._list_pending_peers(vm_index))

    def _add_uncontended_steps(self) -> None:
        state, ready_vms = self._state, list[int]()
        for host_index in sorted(self._changed_hosts):
            if arrivals := self._arrivals.get(host_index):
                load = state.loads[host_index].copy()
                for vm_index in arrivals:
                    load.add_vm(state.vms[vm_index])
                if load.list_exceeded_limits():
                    self._contended_hosts.add(host_index)
                else:
                    ready_vms.extend(arrivals)
        self._changed_hosts.clear()
        # Repairs come first and hosts empty one at a time, so that a partial run is useful.
        ready_vms.sort(
            key=lambda i: (not self._context.is_misplaced(i), state.assignment.item(i), i)
        )
        for vm_index in ready_vms:
            is_deferred = self._cycles_first and not self._has_dependents(vm_index)
            if not is_deferred and self._is_legal(vm_index):
                self._add_step(vm_index, self.pending[vm_index])

    def _add_contended_step(self) -> bool:
        memory_mb = self._context.vm_memory_mb
        while self._contended_hosts:
            host_index = self._contended_hosts.pop()
            for vm_index in sorted(self._arrivals[host_index], key=lambda i: -memory_mb[i]):
                if self._is_legal(vm_index) and self._has_dependents(vm_index):
                    self._add_step(vm_index, host_index)
                    self._contended_hosts.add(host_index)
                    return True
        return False

    def _add_legal_steps(self) -> bool:
        step_count = len(self.steps)
        for vm_index in filter(self._is_legal, list(self.pending)):
            self._add_step(vm_index, self.pending[vm_index])
        return len(self.steps) > step_count

    def _break_cycle(self) -> bool:
        """Migrate the VMs that block one VM to temporary hosts, and then migrate that VM."""
        blocked_vms = list(filter(self._has_dependents, self.pending))
        blocked_vms.sort(key=lambda index: -self._context.vm_memory_mb[index])
        immovable_vms: set[int] = set()
        for find_detours, vm_indexes in (
            (self._find_single_detour, blocked_vms[:_MAX_SINGLE_BLOCKER_ATTEMPTS]),
            (self._find_multiple_detours, blocked_vms),
        ):
            for vm_index in vm_indexes:
                if detours := find_detours(vm_index, immovable_vms):
                    for blocker_index, temporary_host in detours.items():
                        self._add_step(blocker_index, temporary_host, vm_index)
                    self._add_step(vm_index, self.pending[vm_index])
                    return True
        return False

    def _find_blockers(self, vm_index: int, immovable_vms: set[int]) -> set[int]:
        """The pending VMs on the VM's target, or in its target scope of an anti-affinity group."""
        state, target = self._state, self.pending[vm_index]
        vm_indexes = self._context.list_residents(target)
        for members in self._context.list_hard_groups(vm_index):
            if members.group.policy == "anti-affinity":
                names = members.scopes.get(get_scope(members.group, state.hosts[target]), ())
                vm_indexes += [state.vm_indexes[name] for name in names]
        blockers = {index for index in vm_indexes if index in self.pending}
        blockers -= immovable_vms | {vm_index}
        return blockers

    def _find_single_detour(self, vm_index: int, immovable_vms: set[int]) -> dict[int, int]:
        """The smallest blocker that unblocks the VM by itself, with its temporary host."""
        state, memory_mb = self._state, self._context.vm_memory_mb
        for blocker in sorted(self._find_blockers(vm_index, immovable_vms), key=memory_mb.item):
            with state.temporary_changes():
                state.move_vm(blocker, UNASSIGNED)
                if not self._is_legal(vm_index):
                    continue
            if (host_index := self._select_temporary_host(blocker, vm_index)) is None:
                immovable_vms.add(blocker)
                continue
            with state.temporary_changes():
                state.move_vm(blocker, host_index)
                if self._is_legal(vm_index):
                    return {blocker: host_index}
        return {}

    def _find_multiple_detours(self, vm_index: int, immovable_vms: set[int]) -> dict[int, int]:
        """Temporary hosts for blockers, largest first, until the VM is unblocked."""
        blockers, detours = self._find_blockers(vm_index, immovable_vms), dict[int, int]()
        with self._state.temporary_changes():
            for blocker in sorted(blockers, key=lambda index: -self._context.vm_memory_mb[index]):
                if (host_index := self._select_temporary_host(blocker, vm_index)) is not None:
                    self._state.move_vm(blocker, host_index)
                    detours[blocker] = host_index
                    if self._is_legal(vm_index):
                        return detours
                elif not detours:
                    immovable_vms.add(blocker)
        return {}

    def _select_temporary_host(self, vm_index: int, blocked_vm: int) -> int | None:
        state, hosts = self._state, self._context.get_reach(vm_index).targets.copy()
        hosts[self._context.forbidden_hosts.get(vm_index, [])] = False
        hosts[[state.assignment[vm_index], self.pending[blocked_vm]]] = False
        has_arrivals = np.zeros_like(hosts)
        has_arrivals[[index for index, arrivals in self._arrivals.items() if arrivals]] = True
        vm = state.vms[vm_index]
        names = rank_hosts(state, vm, "spread", candidates=hosts, avoided=has_arrivals)
        return state.host_indexes[names[0]] if names else None
