"""Prunes the failure cases that a counting argument proves to be survivable.

A host's *slots* for a class of equivalent VMs are the copies that it would accept. Suppose that the
lost VMs restart class by class, fewest slots first, each on any host that accepts it. A VM is
rejected only when all slots of its class are gone: with the failed hosts, or to VMs that restarted
earlier. So each failed unit has a *slot loss*, and a case is survivable for the class if the losses
of its units sum to at most the slots.

The argument holds for any positive weight of a memory slot relative to the other resource classes,
so each VM class uses the weight that proves the most.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from corepair.placement.cpu_cost import compute_core_cost
from corepair.placement.equivalence import get_vm_key
from corepair.placement.mobility import can_evacuate
from corepair.placement.model import VM, Fleet, Group
from corepair.solver import filters
from corepair.solver.equivalence_classes import group_by_key
from corepair.solver.state import DEDICATED_THREADS, MEMORY, THREADS, ClusterState, Floats, Indexes

Units = Mapping[str, Sequence[str]]
"""The hosts of each unit, which is a host or a rack."""
Case = tuple[str, ...]
"""The units that fail together."""

_MEMORY_WEIGHTS = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 32, 2, 4, 16)


@dataclass(frozen=True, slots=True)
class _SlotBound:
    """The counting argument for one VM class."""

    losses: Floats
    """The slot loss of each unit."""
    slot_count: float
    source_units: set[int]
    """The units that run a VM of the class."""

    def compute_deficit(self, k: int) -> float:
        """The worst case's uncovered share of its losses. At most 0 if every case is proven."""
        return float(1 - self.slot_count / np.sort(self.losses)[-k:].sum())


def generate_unproven_cases(
    fleet: Fleet, state: ClusterState, units: Units, k: int
) -> Iterator[Case]:
    """Yield each unproven case once, largest loss first. The fleet survives all other cases."""
    unit_names = list(units)
    # A host that is down is in no unit. It has no slots, so its index does not matter.
    unit_indexes = np.zeros(len(state.host_names), np.intp)
    for unit_index, hosts in enumerate(units.values()):
        unit_indexes[[state.host_indexes[host] for host in hosts]] = unit_index
    live_vms = (vm for vm in fleet.vms.values() if vm.host and fleet.hosts[vm.host].state != "down")
    vms_by_domain = group_by_key(live_vms, lambda vm: fleet.hosts[vm.host or ""].migration_domain)
    bounds = [
        bound
        for domain, vms in vms_by_domain.items()
        for bound in _compute_unproven_bounds(state, vms, domain, unit_indexes, k)
    ]
    bounds.sort(key=lambda bound: -bound.compute_deficit(k))
    seen_cases = set()
    for case in chain.from_iterable(zip_longest(*(_generate_cases(bound, k) for bound in bounds))):
        if case is not None and (sorted_case := tuple(sorted(case))) not in seen_cases:
            seen_cases.add(sorted_case)
            yield tuple(unit_names[unit_index] for unit_index in sorted_case)


def _compute_unproven_bounds(
    state: ClusterState, vms: Sequence[VM], domain: str | None, unit_indexes: Indexes, k: int
) -> Iterator[_SlotBound]:
    """Yield the bound of each VM class in one migration domain that leaves some case unproven."""

    def get_class_key(vm: VM) -> Hashable:
        limits = [(group.policy, group.scope, n) for group, n in _count_full_scopes(state, vm)]
        return get_vm_key(vm), can_evacuate(vm), *limits

    vm_classes = sorted(
        group_by_key(vms, get_class_key).values(),
        key=lambda members: _sum_usable_slots(
            state, members[0], _count_slots(state, members[0], domain, 1)
        ),
    )
    widths = {int(n) for n in state.width[[h.migration_domain == domain for h in state.hosts]]}
    if state.has_single_cores:
        widths.add(1)  # Threads can run out before cores. The core cost at width 1 counts them.
    core_costs = np.array(
        [[compute_core_cost(vm, width)[0] for width in widths] for vm, *_ in vm_classes]
    )
    requests = np.array([state.build_request_row(vm) for vm, *_ in vm_classes], np.float64)
    requests[:, [THREADS, DEDICATED_THREADS]] = 0  # `core_costs` covers these.
    source_units = unit_indexes[[state.host_indexes[vm.host or ""] for vm in chain(*vm_classes)]]
    class_sizes, end = [len(members) for members in vm_classes], 0
    for class_index, (vm, *_) in enumerate(vm_classes):
        start, end, earlier = end, end + class_sizes[class_index], slice(class_index + 1)
        # The most slots of this class that one VM of each earlier class consumes, per resource.
        by_cores = np.ceil(core_costs[earlier] / core_costs[class_index]).max(axis=1)
        columns = np.flatnonzero(requests[class_index])
        by_column = np.ceil(requests[earlier, columns] / requests[class_index, columns])
        bounds = []
        for memory_weight in _MEMORY_WEIGHTS:
            slots = _count_slots(state, vm, domain, memory_weight)
            weighted = by_column * np.where(columns == MEMORY, memory_weight, 1)
            consumed = np.maximum(by_cores, weighted.max(axis=1)).clip(max=max(slots.max(), 1))
            losses = np.bincount(unit_indexes, slots).astype(np.float64)
            losses += np.bincount(
                source_units[:end], consumed.repeat(class_sizes[earlier]), len(losses)
            )
            slot_count = _sum_usable_slots(state, vm, slots)
            bounds.append(_SlotBound(losses, slot_count, set(source_units[start:end].tolist())))
            if bounds[-1].compute_deficit(k) <= 0:
                break
        else:
            yield min(bounds, key=lambda bound: bound.compute_deficit(k))


def _count_slots(state: ClusterState, vm: VM, domain: str | None, memory_weight: float) -> Floats:
    """Per host. Each copy is charged as a separate trust domain, which is never cheaper."""
    slots = filters.count_fitting_copies(state, vm, {MEMORY: memory_weight})
    exclusions = (
        filters.get_migration_exclusions(state, domain),
        filters.get_agent_exclusions(state, vm),
    )
    for excluded in chain(*(masks.values() for masks in exclusions)):
        slots[excluded] = 0
    return slots


def _count_full_scopes(state: ClusterState, vm: VM) -> Iterator[tuple[Group, int]]:
    """Yield each hard group of `vm`, with the most scopes that its other members can fill."""
    for members in filters.iterate_groups(state, vm, soft=False):
        other_count = sum(map(len, members.scopes.values())) - 1
        yield members.group, other_count // members.group.max_per_scope


def _sum_usable_slots(state: ClusterState, vm: VM, slots: Floats) -> float:
    """Excludes the slots that groups may block. 0 for an immovable VM or under hard affinity."""
    slot_count = float(slots.sum()) * can_evacuate(vm)
    for group, full_scope_count in _count_full_scopes(state, vm):
        if group.policy == "affinity":
            return 0
        slots_by_scope = (slots[hosts].sum() for hosts in state.get_scope_hosts(group).values())
        slot_count -= sum(sorted(slots_by_scope, reverse=True)[:full_scope_count])
    return slot_count


def _generate_cases(bound: _SlotBound, k: int) -> Iterator[tuple[int, ...]]:
    """Yield every k units that include a source unit and whose losses exceed the slots."""
    losses = bound.losses

    def extend_case(case: tuple[int, ...], start: int, slots: float) -> Iterator[tuple[int, ...]]:
        if not (missing_count := k - len(case)):
            yield case
            return
        for position in range(start, len(other_units) - missing_count + 1):
            if prefix_sums[position + missing_count] - prefix_sums[position] <= slots:
                return
            unit = int(other_units[position])
            yield from extend_case((*case, unit), position + 1, slots - losses[unit])

    other_units = np.argsort(-losses, kind="stable")
    for source_unit in sorted(bound.source_units, key=lambda unit: -losses[unit]):
        other_units = other_units[other_units != source_unit]
        prefix_sums = np.concatenate(([0], losses[other_units].cumsum()))
        if len(other_units) < k - 1 or losses[source_unit] + prefix_sums[k - 1] <= bound.slot_count:
            return
        yield from extend_case((source_unit,), 0, bound.slot_count - losses[source_unit])
