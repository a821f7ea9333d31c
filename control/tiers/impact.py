"""Computes the impact of boundary changes on the VMs' hosts, without applying them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from corepair.control.state.cache import FleetCache
from corepair.control.state.records import VMRecord, remove_isolation
from corepair.placement.capacity import HostLoad, get_host_capacity, uses_resource
from corepair.placement.constraints import get_ineligibility_cause
from corepair.placement.cpu_cost import compute_core_cost
from corepair.placement.mobility import can_leave_host
from corepair.placement.model import BOUNDARY_STRENGTH, VM, Host
from corepair.placement.rejections import describe_cause


@dataclass(frozen=True, slots=True)
class RequiredMove:
    vm: str
    """The VM's key."""
    host: str
    reason: str


@dataclass(frozen=True, slots=True)
class BoundaryImpact:
    vms_raised: int
    vms_lowered: int
    cores_added: int
    """With no VM migrated. Negative if cores are freed."""
    stranded_threads_added: int
    overfull_hosts: tuple[str, ...]
    must_move: tuple[RequiredMove, ...]
    """VMs whose host is ineligible for them, and enough others to resolve each overfull host."""


def compute_boundary_impact(cache: FleetCache, changed: Sequence[VMRecord]) -> BoundaryImpact:
    new = {record.id: record for record in changed}
    strength_deltas = [
        BOUNDARY_STRENGTH[r.policy.boundary] - BOUNDARY_STRENGTH[cache.vms[r.id].policy.boundary]
        for r in changed
    ]
    cores = stranded = 0
    overfull: list[str] = []
    must_move: list[RequiredMove] = []
    for name in sorted({host for record in changed for host in record.hosts}):
        host, adopted = cache.get_host(name), cache.hosts[name].adopted
        residents = cache.vms_by_host[name].values()
        updated_vms = [new.get(record.id, record).get_vm_on_host(name) for record in residents]
        before = cache.cluster_state.occupancy.loads[name]
        after = _build_load(host, updated_vms if adopted else map(remove_isolation, updated_vms))
        cores += _count_used_cores(after) - _count_used_cores(before)
        stranded += after.stranded_threads - before.stranded_threads
        if after.list_exceeded_limits():
            overfull.append(name)
        if adopted:
            keys = {record.key for record in residents if record.id in new}
            must_move += _select_required_moves(host, after, updated_vms, keys)
    return BoundaryImpact(
        vms_raised=sum(step > 0 for step in strength_deltas),
        vms_lowered=sum(step < 0 for step in strength_deltas),
        cores_added=cores,
        stranded_threads_added=stranded,
        overfull_hosts=tuple(overfull),
        must_move=tuple(must_move),
    )


def _build_load(host: Host, vms: Iterable[VM]) -> HostLoad:
    load = HostLoad(get_host_capacity(host))
    for vm in vms:
        load.add_vm(vm)
    return load


def _count_used_cores(load: HostLoad) -> int:
    return load.shared.cores + load.dedicated.cores


def _select_required_moves(
    host: Host, load: HostLoad, vms: list[VM], changed: set[str]
) -> list[RequiredMove]:
    """Removes the selected VMs from `load`. Selects movable VMs first, in decreasing size."""
    required_moves, remaining_vms = [], []
    for vm in vms:
        if vm.name in changed and (cause := get_ineligibility_cause(host, vm, load.capacity)):
            required_moves.append(
                RequiredMove(vm.name, host.name, f"its host {describe_cause(cause)}")
            )
            load.remove_vm(vm)
        else:
            remaining_vms.append(vm)
    width = load.capacity.width
    remaining_vms.sort(
        key=lambda vm: (not can_leave_host(vm, host), -compute_core_cost(vm, width)[0], vm.name)
    )
    for vm in remaining_vms:
        for cause in (shortage.cause for shortage in load.list_exceeded_limits()):
            if uses_resource(vm, cause):
                required_moves.append(
                    RequiredMove(vm.name, host.name, f"its host {describe_cause(cause)}")
                )
                load.remove_vm(vm)
                break
    return required_moves
