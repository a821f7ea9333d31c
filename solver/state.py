"""`ClusterState`: the mutable placement state that every search in the solver works on."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corepair.placement.capacity import CorePool, HostLoad, PoolLoad, get_host_capacity
from corepair.placement.cpu_cost import count_threads, get_shared_domain
from corepair.placement.equivalence import get_host_key
from corepair.placement.groups import GroupMembers, get_scope
from corepair.placement.model import VM, Fleet, Group, Host
from corepair.placement.occupancy import Occupancy
from corepair.placement.resources import ResourceClass

Mask = NDArray[np.bool_]
Indexes = NDArray[np.intp]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
"""Every amount is below 2**53, so floats hold it exactly and scoring needs no cast."""

UNASSIGNED = -1
CORES, MEMORY, THREADS, DEDICATED_CORES, DEDICATED_THREADS = range(5)
_BUILT_IN_COLUMNS = ("cores", "memory", "threads", "dedicated_cores", "dedicated_threads")
# The usage table has these columns after those of the resource classes.
_FREE_SINGLE_CORES, _FREE_DEDICATED_SINGLE_CORES, _MAX_MEMORY, _EMPTINESS = range(-4, 0)

MAX_CACHED_ELEMENTS = 2**23
"""The total length of the per-host arrays in one cache."""


class ClusterState:
    """An `Occupancy`, with its capacity and usage as arrays indexed by [host, resource].

    Hosts are indexed in the fleet's order. The index of a removed host is vacant until it is
    reused, and adding a host invalidates all masks. Arrays are read-only for callers. Those that
    depend on usage are refreshed in place when their property is read. Not thread-safe.

    `tracked_vms` are indexed too, and `assignment` holds the host index of each.
    """

    def __init__(self, fleet: Fleet, tracked_vms: Sequence[VM] = ()) -> None:
        self.occupancy = Occupancy(fleet)
        self.hosts = list(fleet.hosts.values())
        self.host_names = list(fleet.hosts)
        self.host_indexes = {name: index for index, name in enumerate(fleet.hosts)}
        self.loads = list(self.occupancy.loads.values())
        self.has_single_cores = self.overcommits = False
        self.host_types: list[Host] = []
        """One host for each distinct `get_host_key`. `host_type_indexes` points into it."""
        self.cache: dict[Hashable, Any] = {}
        """For values that filters derive from the hosts alone. Cleared when those change."""
        self._type_index_by_key: dict[Hashable, int] = {}
        self._vacant_indexes: list[int] = []
        self._flags: dict[str, Mask] = {}
        self._stale_hosts: set[int] = set()
        self._changed_hosts: set[int] = set()
        self._journal: list[tuple[str, str, VM | None]] | None = None
        """VM name, host name, and the VM if it was on that host before the change."""
        self._idle_threads: dict[str, dict[int, int]] | None = None
        self._idle_thread_arrays: dict[str, NDArray[np.int8]] = {}

        self.vms = list(tracked_vms)
        self.vm_indexes = {vm.name: index for index, vm in enumerate(self.vms)}
        origins = [UNASSIGNED if vm.host is None else self.host_indexes[vm.host] for vm in self.vms]
        self.origin: Indexes = np.array(origins, np.intp)
        self.assignment: Indexes = self.origin.copy()
        self.move_count = 0
        """The number of tracked VMs whose `assignment` differs from their `origin`."""

        counted = {name for host in self.hosts for name, _ in host.resources}
        for vms in (fleet.vms.values(), self.vms):
            counted.update(name for vm in vms for name, _ in vm.resources)
        self.resource_classes = [*_BUILT_IN_COLUMNS, *sorted(counted)]
        self._build_arrays()

    def _build_arrays(self) -> None:
        host_count, class_count = len(self.hosts), len(self.resource_classes)
        self.columns = {name: column for column, name in enumerate(self.resource_classes)}
        self._counted_classes = self.resource_classes[len(_BUILT_IN_COLUMNS) :]
        self._host_table = np.zeros((host_count, 2 * class_count + 2), order="F")
        self.capacity: Floats = self._host_table[:, :class_count]
        self.max_request: Floats = self._host_table[:, class_count:-2]
        """The largest amount that one VM may request: physical amounts, or `max_unit`."""
        self.width: Floats = self._host_table[:, -2]
        self.boundary_count: Floats = self._host_table[:, -1]
        self.host_type_indexes: Indexes = np.full(host_count, -1, np.intp)
        self._usage_table = np.zeros((host_count, class_count + 4), order="F")
        self._free: Floats = self._usage_table[:, :class_count]
        self._usage_columns: list[Floats] = list(self._usage_table.T)
        self._flags = {
            flag: np.pad(mask, (0, host_count - len(mask))) for flag, mask in self._flags.items()
        }
        self._idle_thread_arrays.clear()
        self.cache.clear()
        self._write_host_rows(list(self.host_indexes.values()))

    def _write_host_rows(self, indexes: list[int]) -> None:
        rows, type_indexes = [], []
        for index in indexes:
            host, capacity = self.hosts[index], self.loads[index].capacity
            key = get_host_key(host, capacity)
            type_indexes.append(self._type_index_by_key.setdefault(key, len(self.host_types)))
            if type_indexes[-1] == len(self.host_types):
                self.host_types.append(host)
            limits = _build_row(capacity.shared, capacity.memory_mb, capacity.dedicated)
            physical = _build_row(
                capacity.physical, capacity.physical_memory_mb, capacity.dedicated
            )
            for inventory in map(capacity.get_inventory, self._counted_classes):
                limits += (inventory.capacity,)
                physical += (inventory.max_request,)
            rows.append((*limits, *physical, capacity.width, len(capacity.boundaries)))
            self.has_single_cores |= bool(host.single_cores)
            self.overcommits |= host.cpu_ratio > 1 or host.memory_ratio > 1
        if self.host_type_indexes[indexes].tolist() != type_indexes:
            self.host_type_indexes[indexes] = type_indexes
            self.cache.clear()
        self._host_table[indexes] = rows or 0
        self._stale_hosts.update(indexes)

    def _add_resource_classes(self, resources: Iterable[tuple[ResourceClass, object]]) -> None:
        if names := [name for name, _ in resources if name not in self.columns]:
            self.resource_classes = [*self.resource_classes, *names]
            self._build_arrays()

    # Usage

    def refresh_arrays(self) -> None:
        """Rewrite the usage rows of the hosts that changed since the last call."""
        for index in self._stale_hosts:
            self._usage_table[index] = self._compute_usage_row(self.loads[index])
        self._changed_hosts |= self._stale_hosts
        self._stale_hosts.clear()

    def _compute_usage_row(self, load: HostLoad) -> list[float]:
        capacity, shared, dedicated = load.capacity, load.shared, load.dedicated
        row: list[float] = [
            cores := capacity.shared.cores - shared.cores,
            memory_mb := capacity.memory_mb - load.memory_mb,
            capacity.shared.threads - shared.threads,
            dedicated_cores := capacity.dedicated.cores - dedicated.cores,
            capacity.dedicated.threads - dedicated.threads,
        ]
        for name in self._counted_classes:
            row.append(capacity.get_limit(name) - load.get_usage(name))
        total_cores = capacity.shared.cores + capacity.dedicated.cores or 1
        if load.memory_mb:
            free_core_share = (cores + dedicated_cores) / total_cores
            emptiness = free_core_share + memory_mb / (capacity.memory_mb or 1)
        else:  # The largest empty host is opened first.
            emptiness = 3 + 1 / (total_cores * capacity.memory_mb + 1) ** 0.25
        row += (
            capacity.shared.single_cores - shared.idle_threads,
            capacity.dedicated.single_cores - dedicated.idle_threads,
            -1 if min(row) < 0 else min(memory_mb, capacity.physical_memory_mb),
            emptiness,
        )
        return row

    def get_free_column(self, column: int) -> Floats:
        """`free[:, column]`, without the cost of creating a view."""
        if self._stale_hosts:
            self.refresh_arrays()
        return self._usage_columns[column]

    @property
    def free(self) -> Floats:
        """`capacity - usage`. The idle threads of an occupied core are not free cores."""
        if self._stale_hosts:
            self.refresh_arrays()
        return self._free

    @property
    def usage(self) -> Floats:
        return self.capacity - self.free

    @property
    def free_cores(self) -> Floats:
        return self.get_free_column(CORES)

    @property
    def free_memory_mb(self) -> Floats:
        return self.get_free_column(MEMORY)

    @property
    def max_memory_mb(self) -> Floats:
        """The memory of the largest VM that fits. Negative if any resource class is overfull."""
        return self.get_free_column(_MAX_MEMORY)

    @property
    def emptiness(self) -> Floats:
        """From 0 for a full host to 2, and above 3 for a host without VMs."""
        return self.get_free_column(_EMPTINESS)

    @property
    def used(self) -> Mask:
        return self.free_memory_mb < self.capacity[:, MEMORY]  # Every VM has some memory.

    @property
    def present(self) -> Mask:
        return self.host_type_indexes >= 0

    def get_free_single_cores(self, dedicated: bool) -> Floats:
        """The cores without a sibling minus the idle threads, which may be negative."""
        column = _FREE_DEDICATED_SINGLE_CORES if dedicated else _FREE_SINGLE_CORES
        return self.get_free_column(column)

    def get_idle_threads(self, domain: str) -> NDArray[np.int8] | None:
        """The idle threads of a trust domain's last core on each host. None if there are none."""
        if self._idle_threads is None:  # Built on first use, so that bulk packing skips its upkeep.
            self._idle_threads = {}
            for index in self.host_indexes.values():
                for name in self.loads[index].domains:
                    self._update_idle_threads(name, index)
        if (by_host := self._idle_threads.get(domain)) is None:
            return None
        if (array := self._idle_thread_arrays.get(domain)) is None:
            if len(self._idle_thread_arrays) * len(self.hosts) > MAX_CACHED_ELEMENTS:
                self._idle_thread_arrays.clear()
            self._idle_thread_arrays[domain] = array = np.zeros(len(self.hosts), np.int8)
            array[list(by_host)] = list(by_host.values())
        return array

    def _update_idle_threads(self, domain: str, index: int) -> None:
        assert self._idle_threads is not None
        load = self.loads[index]
        if threads := -load.domains.get(domain, 0) % load.capacity.width:
            self._idle_threads.setdefault(domain, {})[index] = threads
        elif (by_host := self._idle_threads.get(domain)) and by_host.pop(index, 0) and not by_host:
            del self._idle_threads[domain]
        if (array := self._idle_thread_arrays.get(domain)) is not None:
            array[index] = threads

    def pop_changed_hosts(self) -> set[int]:
        """The indexes of the hosts that changed since the last call, or of all hosts at first."""
        self.refresh_arrays()
        changed, self._changed_hosts = self._changed_hosts, set()
        return changed

    # Requests

    def build_usage_row(self, load: HostLoad) -> tuple[int, ...]:
        built_in = _build_row(load.shared, load.memory_mb, load.dedicated)
        return (*built_in, *map(load.get_usage, self._counted_classes))

    def build_request_row(self, vm: VM) -> tuple[int, ...]:
        """The core columns are 0, because the cost in cores depends on the host."""
        threads, amounts = count_threads(vm), dict(vm.resources)
        shared, dedicated = (0, threads) if vm.dedicated else (threads, 0)
        counted = [amounts.get(name, 0) for name in self._counted_classes]
        return (0, vm.memory_mb, shared, 0, dedicated, *counted)

    @cached_property
    def requests(self) -> Floats:
        """`build_request_row` for each tracked VM."""
        rows = np.array([self.build_request_row(vm) for vm in self.vms], np.float64, order="F")
        return rows.reshape(len(self.vms), len(self.resource_classes))

    # Assignment

    def assign_vm(self, vm: VM, host_name: str) -> None:
        """Add `vm` to a host without checking the constraints."""
        if self._journal is not None:
            self._journal.append((vm.name, host_name, None))
        self._set_residency(vm, host_name, True)

    def unassign_vm(self, vm: VM, host_name: str) -> None:
        resident = self.occupancy.residents[host_name][vm.name]
        if self._journal is not None:
            self._journal.append((vm.name, host_name, resident))
        self._set_residency(resident, host_name, False)

    def move_vm(self, vm_index: int, host_index: int) -> None:
        """Move a tracked VM from its current host, if any, to `host_index` or to `UNASSIGNED`."""
        vm = self.vms[vm_index]
        if (source := self.assignment.item(vm_index)) != UNASSIGNED:
            self.unassign_vm(vm, self.host_names[source])
        if host_index != UNASSIGNED:
            self.assign_vm(vm, self.host_names[host_index])

    def apply_assignment(self, assignment: Indexes) -> None:
        """Move the tracked VMs to match a saved copy of `assignment`."""
        for vm_index in np.flatnonzero(self.assignment != assignment).tolist():
            self.move_vm(vm_index, assignment.item(vm_index))

    def _set_residency(self, vm: VM, host_name: str, is_resident: bool) -> None:
        if is_resident:
            if vm.resources:
                self._add_resource_classes(vm.resources)
            self.occupancy.add_vm(vm, host_name)
        else:
            self.occupancy.remove_vm(vm, host_name)
        index = self.host_indexes[host_name]
        self._stale_hosts.add(index)
        if (
            self._idle_threads is not None
            and vm.vcpus % self.loads[index].capacity.width
            and (domain := get_shared_domain(vm)) is not None
        ):
            self._update_idle_threads(domain, index)
        if (vm_index := self.vm_indexes.get(vm.name)) is not None and host_name != vm.migrating_to:
            previous, origin = self.assignment.item(vm_index), self.origin.item(vm_index)
            self.assignment[vm_index] = current = index if is_resident else UNASSIGNED
            self.move_count += (current != origin) - (previous != origin)

    # Checkpoints

    def create_checkpoint(self) -> int:
        """Assignments are journaled from the first checkpoint until `discard_checkpoints`."""
        if self._journal is None:
            self._journal = []
        return len(self._journal)

    def restore_checkpoint(self, checkpoint: int) -> None:
        """Undo the net effect of all later assignments. Later checkpoints become invalid."""
        assert self._journal is not None, "restore_checkpoint was called after discard_checkpoints"
        changes, residents = self._journal[checkpoint:], self.occupancy.residents
        del self._journal[checkpoint:]
        if not any(map(itemgetter(2), changes)):  # No VM was unassigned, so no change cancels out.
            for vm_name, host_name, _ in reversed(changes):
                self._set_residency(residents[host_name][vm_name], host_name, False)
            return
        previous: dict[str, dict[str, VM | None]] = {}
        for vm_name, host_name, resident in reversed(changes):
            previous.setdefault(vm_name, {})[host_name] = resident
        for vm_name, by_host in previous.items():
            for host_name, resident in by_host.items():
                current = residents[host_name].get(vm_name)
                if current is not None and current is not resident:
                    self._set_residency(current, host_name, False)
            for host_name, resident in by_host.items():
                if resident is not None and vm_name not in residents[host_name]:
                    self._set_residency(resident, host_name, True)

    def discard_checkpoints(self) -> None:
        self._journal = None

    def list_changed_vms(self, checkpoint: int) -> list[int]:
        """The indexes of the tracked VMs that were assigned or unassigned since `checkpoint`."""
        names = dict.fromkeys(name for name, _, _ in (self._journal or [])[checkpoint:])
        return [self.vm_indexes[name] for name in names if name in self.vm_indexes]

    @contextmanager
    def temporary_changes(self) -> Iterator[None]:
        """Undo the block's assignments on exit."""
        is_outermost = self._journal is None
        checkpoint = self.create_checkpoint()
        try:
            yield
        finally:
            self.restore_checkpoint(checkpoint)
            if is_outermost:
                self.discard_checkpoints()

    # Hosts and groups. These changes are not journaled.

    def put_host(self, host: Host, residents: Iterable[VM] | None = None) -> None:
        """Add or replace a host. It keeps its VMs unless `residents` replaces them all."""
        occupancy, name = self.occupancy, host.name
        vms = list(occupancy.residents.get(name, {}).values() if residents is None else residents)
        load = HostLoad(get_host_capacity(host))
        if (previous := occupancy.hosts.get(name)) is None:
            if not self._vacant_indexes:
                self._add_vacant_indexes(host, load)
            self.host_indexes[name] = self._vacant_indexes.pop()
        else:
            self._remove_all_residents(name)
            if (previous.rack, previous.migration_domain) != (host.rack, host.migration_domain):
                self.cache.clear()
        index = self.host_indexes[name]
        self.host_names[index], occupancy.residents[name] = name, {}
        self.hosts[index] = occupancy.hosts[name] = host
        self.loads[index] = occupancy.loads[name] = load
        self._add_resource_classes(host.resources)
        self._write_host_rows([index])
        for vm in vms:
            self._set_residency(vm, name, True)

    def _add_vacant_indexes(self, placeholder: Host, placeholder_load: HostLoad) -> None:
        size, count = len(self.hosts), max(len(self.hosts) // 4, 16)
        self._vacant_indexes += reversed(range(size, size + count))
        self.host_names += [""] * count
        self.hosts += [placeholder] * count
        self.loads += [placeholder_load] * count
        self._build_arrays()

    def _remove_all_residents(self, host_name: str) -> None:
        for vm in list(self.occupancy.residents[host_name].values()):
            self._set_residency(vm, host_name, False)

    def remove_host(self, name: str) -> None:
        """Remove a host and the VMs on it."""
        self._remove_all_residents(name)
        occupancy, index = self.occupancy, self.host_indexes.pop(name)
        del occupancy.hosts[name], occupancy.loads[name], occupancy.residents[name]
        self._stale_hosts.discard(index)
        self._vacant_indexes.append(index)
        self.host_type_indexes[index], self.host_names[index] = -1, ""
        self._host_table[index] = self._usage_table[index] = 0
        for mask in self._flags.values():
            mask[index] = False
        self.cache.clear()

    def put_group(self, group: Group) -> None:
        """Add or replace a group. It must exist before its first VM is assigned."""
        occupancy = self.occupancy
        previous = occupancy.group_members.get(group.name)
        if previous is not None and previous.group == group:
            return
        occupancy.group_members[group.name] = members = GroupMembers(group)
        if previous is not None and previous.scopes:
            for host_name, residents in occupancy.residents.items():
                for vm in residents.values():
                    if group.name in vm.groups:
                        members.add_vm(vm.name, occupancy.hosts[host_name])

    def get_scope_hosts(self, group: Group) -> dict[str, list[int]]:
        """The host indexes in each scope of `group`."""
        key = "scopes", group.scope, group.policy
        scopes: dict[str, list[int]] | None = self.cache.get(key)
        if scopes is None:
            self.cache[key] = scopes = {}
            for name, host in self.occupancy.hosts.items():
                scopes.setdefault(get_scope(group, host), []).append(self.host_indexes[name])
        return scopes

    def build_mask(self, host_names: Iterable[str]) -> Mask:
        """Unknown names are ignored."""
        mask = np.zeros(len(self.hosts), np.bool_)
        indexes = map(self.host_indexes.get, host_names)
        mask[[index for index in indexes if index is not None]] = True
        return mask

    def get_flag_mask(self, flag: str) -> Mask:
        """The hosts on which `set_flag` set `flag`."""
        if flag not in self._flags:
            self._flags[flag] = self.build_mask(())
        return self._flags[flag]

    def set_flag(self, flag: str, host_name: str, value: bool) -> None:
        self.get_flag_mask(flag)[self.host_indexes[host_name]] = value


def _build_row(
    shared: CorePool | PoolLoad, memory_mb: int, dedicated: CorePool | PoolLoad
) -> tuple[int, ...]:
    return shared.cores, memory_mb, shared.threads, dedicated.cores, dedicated.threads
