"""What the planners of one request share: the cluster state, and where each VM may migrate."""

import math
from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from corepair.placement.cpu_cost import get_shared_domain
from corepair.placement.equivalence import build_vm_key_getter
from corepair.placement.groups import GroupMembers, get_scope
from corepair.placement.mobility import can_leave_host
from corepair.placement.model import VM, Fleet
from corepair.solver import filters
from corepair.solver.budget import TimeBudget
from corepair.solver.equivalence_classes import index_keys
from corepair.solver.local_search.driver import LocalSearch
from corepair.solver.local_search.weights import VMWeights
from corepair.solver.planners.request import RebalanceRequest
from corepair.solver.scorers import compute_stranded_threads
from corepair.solver.state import CORES, MEMORY, UNASSIGNED, ClusterState, Floats, Indexes, Mask

_get_key_without_memory = build_vm_key_getter("memory_mb")


@dataclass(frozen=True, slots=True, eq=False)
class Reach:
    """The hosts that are eligible for a VM, within its migration domain and its affinity groups.

    Equivalent VMs share one instance, so its identity serves as a key.
    """

    hosts: Mask
    targets: Mask
    """The subset of `hosts` that the request allows as migration targets."""


@dataclass(frozen=True, slots=True)
class HostFit:
    """Where a VM fits in the current state, and what it would add to each host."""

    hosts: Mask
    cores: Floats
    stranded_threads: Floats


class RebalanceContext:
    """`state` tracks the placed VMs. Its assignment is the placement after the plan has run."""

    def __init__(self, fleet: Fleet, request: RebalanceRequest, budget: TimeBudget) -> None:
        self.request, self.budget, self.search = request, budget, LocalSearch(budget)
        placed_vms = [vm for vm in fleet.vms.values() if vm.host is not None]
        self.state = state = ClusterState(fleet, placed_vms)
        self.vm_memory_mb: Floats = np.ascontiguousarray(state.requests[:, MEMORY])
        self.max_moves = math.inf if request.max_moves is None else request.max_moves
        self.move_limit_reached = False

        self.active_hosts = state.build_mask(h.name for h in state.hosts if h.state == "active")
        self.usable_hosts: Mask = self.active_hosts & ~state.build_mask(request.hosts)
        """The hosts that may hold VMs after the plan."""
        self.open_hosts: Mask = self.usable_hosts.copy()
        """The usable hosts that the search is not currently emptying."""
        closed_hosts = state.build_mask(request.frozen_hosts | request.closed_hosts)
        self.target_hosts: Mask = self.usable_hosts & ~closed_hosts
        """The usable hosts that a migration may enter."""
        for name in request.unobserved_hosts & fleet.hosts.keys():
            state.set_flag("unobserved", name, True)
        self.pinned_vms: Mask = np.array([self._is_pinned(vm, fleet) for vm in state.vms], np.bool_)
        self.forbidden_hosts: dict[int, list[int]] = {}
        for vm_name, host_name in request.forbidden:
            if vm_name in state.vm_indexes and host_name in state.host_indexes:
                self.forbid_move(state.vm_indexes[vm_name], state.host_indexes[host_name])

        self.moves_are_optional = False
        """Set once repairs are done. Optional moves must respect headroom and soft groups."""
        self.headroom: dict[int, Floats] = {
            column: np.ceil(state.capacity[:, column] * request.headroom - 1e-9)
            for column in (CORES, MEMORY)
        }
        self.initial_free = state.free.copy()
        self.weights = VMWeights(state, self.usable_hosts)
        self.target_scopes: dict[str, str] = {}
        """For each split affinity group under repair, the scope that its members migrate to."""
        self.migration_domain = index_keys(host.migration_domain for host in state.hosts)[1]
        self._affinity_groups = {
            name
            for name, members in state.occupancy.group_members.items()
            if members.group.policy == "affinity"
            and not members.group.soft
            and len(self.list_members(members)) > 1
        }
        self._host_memory_sizes = sorted(set(state.max_request[:, MEMORY].tolist()))
        self._reach_by_key: dict[Hashable, Reach] = {}
        self._reach_by_vm: list[Reach | None] = [None] * len(state.vms)

    def _is_pinned(self, vm: VM, fleet: Fleet) -> bool:
        host = fleet.hosts[vm.host or ""]
        return (
            host.name in self.request.frozen_hosts
            or (host.state == "down" and not self.request.evacuate)
            or vm.migrating_to is not None
            or not can_leave_host(vm, host)
        )

    def list_hard_groups(self, vm_index: int) -> list[GroupMembers]:
        return list(filters.iterate_groups(self.state, self.state.vms[vm_index], soft=False))

    def list_members(self, members: GroupMembers) -> list[int]:
        names = dict.fromkeys(name for vm_names in members.scopes.values() for name in vm_names)
        return [self.state.vm_indexes[name] for name in names]

    def list_residents(self, host_index: int) -> list[int]:
        residents = self.state.occupancy.residents[self.state.host_names[host_index]]
        return [self.state.vm_indexes[name] for name in residents]

    def list_movable_vms(self, host_index: int) -> list[int]:
        return [index for index in self.list_residents(host_index) if not self.pinned_vms[index]]

    def list_moved_vms(self) -> list[int]:
        vm_indexes: list[int] = np.flatnonzero(~self.unmoved_vms).tolist()
        return vm_indexes

    def is_moved(self, vm_index: int) -> bool:
        return self.state.assignment.item(vm_index) != self.state.origin.item(vm_index)

    @property
    def unmoved_vms(self) -> Mask:
        return np.asarray(self.state.assignment == self.state.origin)

    @property
    def used_host_count(self) -> int:
        return int(np.count_nonzero(self.state.used))

    def sum_by_host(self, vm_values: Floats | Mask) -> Floats:
        """Every VM must be assigned."""
        totals = np.bincount(self.state.assignment, vm_values, len(self.state.hosts))
        return np.asarray(totals, np.float64)

    def check_move_limit(self, extra_moves: int = 0) -> bool:
        """Whether `extra_moves` more are within `max_moves`. If not, sets `move_limit_reached`."""
        is_within_limit = self.state.move_count + extra_moves <= self.max_moves
        self.move_limit_reached |= not is_within_limit
        return is_within_limit

    def unassign_vms(self, vm_indexes: list[int]) -> None:
        for vm_index in vm_indexes:
            self.state.move_vm(vm_index, UNASSIGNED)

    def load_solution(self, assignment: Indexes) -> None:
        """Continue the search from `assignment`. Invalidates all checkpoints."""
        self.state.discard_checkpoints()
        self.state.apply_assignment(assignment)

    def forbid_move(self, vm_index: int, host_index: int) -> None:
        self.forbidden_hosts.setdefault(vm_index, []).append(host_index)

    def set_target_scope(self, members: GroupMembers, scope: str | None) -> None:
        if scope is None:
            self.target_scopes.pop(members.group.name, None)
        else:
            self.target_scopes[members.group.name] = scope
        for vm_index in self.list_members(members):
            self._reach_by_vm[vm_index] = None

    def get_reach(self, vm_index: int) -> Reach:
        return self._reach_by_vm[vm_index] or self._compute_reach(vm_index)

    def _compute_reach(self, vm_index: int) -> Reach:
        state = self.state
        vm, origin = state.vms[vm_index], state.hosts[state.origin.item(vm_index)]
        affinity_scopes = tuple(
            (group, get_scope(group, origin), self.target_scopes.get(name))
            for name in vm.groups
            if name in self._affinity_groups
            and (group := state.occupancy.group_members[name].group)
        )
        key = (
            _get_key_without_memory(vm),
            bisect_left(self._host_memory_sizes, vm.memory_mb),
            origin.migration_domain,
            tuple((group.scope, *scopes) for group, *scopes in affinity_scopes),
        )
        if key not in self._reach_by_key:
            hosts = self.usable_hosts & filters.find_eligible_hosts(state, vm)
            exclusions = filters.get_migration_exclusions(state, origin.migration_domain)
            for excluded in exclusions.values():
                hosts &= ~excluded
            for group, origin_scope, target_scope in affinity_scopes:
                scope_hosts, in_scope = state.get_scope_hosts(group), np.zeros_like(hosts)
                in_scope[scope_hosts[origin_scope] + scope_hosts[target_scope or origin_scope]] = 1
                hosts &= in_scope
            targets = hosts & self.target_hosts
            for excluded in filters.get_agent_exclusions(state, vm).values():
                targets &= ~excluded
            self._reach_by_key[key] = Reach(hosts, targets)
        reach = self._reach_by_vm[vm_index] = self._reach_by_key[key]
        return reach

    def get_flavor_key(self, vm_index: int) -> Hashable:
        """VMs with equal keys fit on the same hosts at the same cost, `forbidden_hosts` aside."""
        vm = self.state.vms[vm_index]
        return self.get_reach(vm_index), vm.memory_mb, vm.groups, self.get_odd_domain(vm_index)

    def get_equivalence_key(self, vm_index: int) -> Hashable:
        """Like `get_flavor_key`, but a VM with forbidden hosts is equivalent to no other VM."""
        return vm_index if vm_index in self.forbidden_hosts else self.get_flavor_key(vm_index)

    def get_odd_domain(self, vm_index: int) -> str | None:
        """The VM's shared trust domain, if its vCPUs leave a core of its origin partly filled."""
        vm, load = self.state.vms[vm_index], self.state.loads[self.state.origin.item(vm_index)]
        return get_shared_domain(vm) if vm.vcpus % max(load.capacity.width, 2) else None

    def is_misplaced(self, vm_index: int) -> bool:
        """Whether the VM's host is being drained, or is not eligible for it."""
        return not self.get_reach(vm_index).hosts.item(self.state.assignment.item(vm_index))

    @cached_property
    def _initially_misplaced_vms(self) -> list[int]:
        origins = enumerate(self.state.origin.tolist())
        return [index for index, origin in origins if not self.get_reach(index).hosts.item(origin)]

    def list_misplaced_vms(self) -> list[int]:
        return list(filter(self.is_misplaced, self._initially_misplaced_vms))

    def find_reachable_hosts(self, vm_index: int) -> Mask:
        """The open hosts that the VM may end on, regardless of the other VMs."""
        reach, origin = self.get_reach(vm_index), self.state.origin.item(vm_index)
        hosts = reach.targets & self.open_hosts
        if vm_index in self.forbidden_hosts:
            hosts[self.forbidden_hosts[vm_index]] = False
        hosts[origin] = reach.hosts[origin] and self.open_hosts[origin]
        return hosts

    def find_allowed_hosts(self, vm_index: int) -> Mask:
        """The hosts, other than its current one, that accept the VM if they have free capacity."""
        vm, hosts = self.state.vms[vm_index], self.find_reachable_hosts(vm_index)
        if (host_index := self.state.assignment.item(vm_index)) != UNASSIGNED:
            hosts[host_index] = False
        filters.apply_policy_filters(self.state, vm, hosts)
        if self.moves_are_optional and vm.groups:
            for members in filters.iterate_groups(self.state, vm, soft=True):
                hosts &= self._find_preferred_hosts(vm, members)
        return hosts

    def _find_preferred_hosts(self, vm: VM, members: GroupMembers) -> Mask:
        """The hosts on which `vm` adds no violation to the soft group."""
        group, scope_hosts = members.group, self.state.get_scope_hosts(members.group)
        counts = {scope: len(names) - (vm.name in names) for scope, names in members.scopes.items()}
        max_count = max(counts.values(), default=0)
        attracts = group.policy == "affinity" and max_count > 0
        hosts = np.full(len(self.state.hosts), not attracts)
        for scope, count in counts.items():
            if count >= (max_count if attracts else group.max_per_scope):
                hosts[scope_hosts[scope]] = attracts
        return hosts

    @property
    def _enforced_headroom(self) -> dict[int, Floats]:
        return self.headroom if self.moves_are_optional and self.request.headroom else {}

    def get_available(self, column: int) -> Floats:
        """Each host's free capacity in `column`, less the enforced headroom. Read only."""
        free, headroom = self.state.get_free_column(column), self._enforced_headroom
        return free - headroom[column] if column in headroom else free

    def sum_available(self, column: int, hosts: Mask) -> float:
        return float(self.get_available(column)[hosts].clip(0).sum())

    def evaluate_fit(self, vm_index: int) -> HostFit:
        state, vm = self.state, self.state.vms[vm_index]
        cores, idle_threads = filters.compute_added_cost(state, vm)
        hosts = self.find_allowed_hosts(vm_index)
        hosts &= filters.find_fitting_hosts(state, vm, cores, self._enforced_headroom)
        return HostFit(hosts, cores, compute_stranded_threads(state, vm, idle_threads))

    def fits_on_host(self, vm_index: int, host_index: int) -> bool:
        # The scalar form rejects most candidates without evaluating all hosts.
        if self.state.loads[host_index].get_fit_failure_cause(self.state.vms[vm_index]):
            return False
        return bool(self.evaluate_fit(vm_index).hosts[host_index])

    def compute_released_cost(self, vm_index: int) -> tuple[int, int]:
        """The cores and the stranded threads that its host no longer has once the VM leaves."""
        vm, load = self.state.vms[vm_index], self.state.loads[self.state.assignment.item(vm_index)]
        pool = load.dedicated if vm.dedicated else load.shared
        cores, stranded_threads = pool.cores, load.stranded_threads
        load.remove_vm(vm)
        released = cores - pool.cores, stranded_threads - load.stranded_threads
        load.add_vm(vm)
        return released
