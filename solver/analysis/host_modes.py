"""Recommends which hosts should run core scheduling, and which should have SMT off.

Core scheduling sells at least as many vCPUs as SMT off on any host, so SMT is turned off only for
`process` VMs that no other host is eligible for: on the fewest hosts that hold the current ones or,
if that sells more, on enough hosts that both groups of hosts fill at the same rate.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from corepair.placement.capacity import HostLoad, get_host_capacity
from corepair.placement.mobility import can_leave_host
from corepair.placement.model import Fleet, Host, HostBoundary
from corepair.placement.occupancy import Occupancy
from corepair.solver.analysis.placement import admit_until_full, get_in_service_hosts, pack_all
from corepair.solver.state import ClusterState

_EXPECTED_PACKING_COUNT = 7
"""The packings that share the time limit: one per result, and three for the recommendation."""

HostModes = Mapping[str, HostBoundary]


@dataclass(frozen=True, slots=True)
class ModeAssignment:
    modes: HostModes
    hosts_used: int
    unplaced: list[str]
    vcpus_for_sale: int
    """The placed vCPUs plus, if `unplaced` is empty, more of the same mix up to a rejection."""


def compare_mode_assignments(fleet: Fleet, time_limit: float) -> dict[str, ModeAssignment]:
    """Evaluate the recommended modes, the current modes, and each mode on all hosts."""
    time_limit /= _EXPECTED_PACKING_COUNT
    hosts = get_in_service_hosts(fleet.hosts)
    movable_vms = (
        name
        for name, vm in fleet.vms.items()
        if vm.host not in hosts or can_leave_host(vm, hosts[vm.host])
    )
    sources = {name: vm.host for name, vm in fleet.vms.items() if vm.migrating_to is not None}
    emptied = replace(fleet.with_placements(sources | dict.fromkeys(movable_vms)), hosts=hosts)
    results = {"recommended": _recommend_modes(fleet, emptied, time_limit)}
    alternatives: dict[str, HostModes] = {
        "current": {name: host.boundary for name, host in hosts.items()},
        "all_core_scheduling": dict.fromkeys(hosts, "vm"),
        "all_smt_off": dict.fromkeys(hosts, "process"),
    }
    for name, modes in alternatives.items():
        duplicate = next((result for result in results.values() if result.modes == modes), None)
        results[name] = duplicate or _evaluate_modes(emptied, modes, time_limit)
    if "host" not in results["current"].modes.values():
        results["recommended"] = min(
            results["current"], results["recommended"], key=_score_assignment
        )
    return results


def _score_assignment(assignment: ModeAssignment) -> tuple[int, int]:
    return len(assignment.unplaced), -assignment.vcpus_for_sale


def _recommend_modes(fleet: Fleet, emptied: Fleet, time_limit: float) -> ModeAssignment:
    process_vcpus, other_vcpus = Counter[str | None](), Counter[str | None]()
    for vm in fleet.vms.values():
        (process_vcpus if vm.boundary == "process" else other_vcpus)[vm.host] += vm.vcpus
    # The packer breaks ties by host order, so the hosts that need the least change come first.
    hosts = sorted(
        emptied.hosts.values(),
        key=lambda host: (
            host.boundary != "process",
            -process_vcpus[host.name],
            other_vcpus[host.name],
        ),
    )
    smt_safe_hosts = {
        host.name
        for host in hosts
        if "process" in get_host_capacity(replace(host, boundary="vm")).boundaries
    }
    base_fleet = _place_process_vms(emptied, hosts, smt_safe_hosts, time_limit)
    process_hosts = _find_process_hosts(base_fleet)

    def evaluate_smt_off(names: set[str]) -> ModeAssignment:
        modes: dict[str, HostBoundary] = dict.fromkeys(emptied.hosts, "vm")
        modes.update(dict.fromkeys(names - smt_safe_hosts, "process"))
        return _evaluate_modes(base_fleet, modes, time_limit)

    minimal = evaluate_smt_off(process_hosts)
    if minimal.unplaced or not process_hosts:
        return minimal
    occupancy = Occupancy(base_fleet)
    process_load = sum(_compute_load_share(occupancy.loads[name]) for name in process_hosts)
    proportional_count = math.ceil(process_load * len(hosts) / minimal.hosts_used)
    extra_count = proportional_count - len(process_hosts | smt_safe_hosts)
    empty_hosts = [
        host.name
        for host in hosts
        if host.name not in smt_safe_hosts and not occupancy.residents[host.name]
    ]
    if extra_count <= 0 or not empty_hosts:
        return minimal
    proportional = evaluate_smt_off(process_hosts | set(empty_hosts[:extra_count]))
    return min(minimal, proportional, key=_score_assignment)


def _find_process_hosts(fleet: Fleet) -> set[str]:
    return {vm.host for vm in fleet.vms.values() if vm.boundary == "process" and vm.host}


def _compute_load_share(load: HostLoad) -> float:
    core_share = load.shared.cores / max(load.capacity.shared.cores, 1)
    return max(core_share, load.memory_mb / max(load.capacity.memory_mb, 1))


def _place_process_vms(
    emptied: Fleet, hosts: list[Host], smt_safe_hosts: set[str], time_limit: float
) -> Fleet:
    """Try the hosts that are SMT-safe or keep a `process` VM, then those with SMT off, then all."""
    smt_off_hosts = {host.name for host in hosts if host.boundary == "process"}
    vms = {name: vm for name, vm in emptied.vms.items() if vm.host or vm.boundary == "process"}
    fleet = replace(emptied, vms=vms)
    open_hosts: set[str] = set()
    for names in (
        smt_safe_hosts | _find_process_hosts(emptied),
        smt_off_hosts,
        emptied.hosts.keys(),
    ):
        open_hosts.update(names)
        if names and any(vm.host is None for vm in fleet.vms.values()):
            candidates = {
                host.name: replace(
                    host, boundary="process", state="active" if host.name in open_hosts else "down"
                )
                for host in hosts
            }
            packing = pack_all(replace(fleet, hosts=candidates), "pack", time_limit)
            fleet = fleet.with_placements(packing.placements)
    return replace(emptied, vms={**emptied.vms, **fleet.vms})


def _evaluate_modes(fleet: Fleet, modes: HostModes, time_limit: float) -> ModeAssignment:
    hosts = {name: replace(host, boundary=modes[name]) for name, host in fleet.hosts.items()}
    fleet = replace(fleet, hosts=hosts)
    packing = pack_all(fleet, "pack", time_limit)
    fleet = fleet.with_placements(packing.placements)
    state = ClusterState(fleet)
    # The packer did not check the immovable VMs, whose hosts may be invalid under the new mode.
    violating_vms = [
        vm.name
        for vm in fleet.vms.values()
        if vm.host is not None
        and not can_leave_host(vm, hosts[vm.host])
        and (
            vm.boundary not in (load := state.occupancy.loads[vm.host]).capacity.boundaries
            or load.list_exceeded_limits()
        )
    ]
    unplaced = {*packing.unplaced, *violating_vms}
    vcpus = sum(vm.vcpus for name, vm in fleet.vms.items() if name not in unplaced)
    hosts_used = state.occupancy.hosts_used
    if not unplaced:
        vcpus += admit_until_full(state, list(fleet.vms.values())).vcpus
    return ModeAssignment(modes, hosts_used, sorted(unplaced), vcpus)
