"""Evaluates modified fleets, after placing the VMs that the modifications displace."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from corepair.placement.checker import check_fleet
from corepair.placement.mobility import can_leave_host
from corepair.placement.model import Fleet
from corepair.placement.occupancy import Occupancy
from corepair.placement.plan import FailoverResult
from corepair.placement.throughput import ThroughputEstimate, Workload, estimate_fleet_throughput
from corepair.solver.analysis.placement import admit_until_full, pack_all
from corepair.solver.failover.simulator import check_n_plus_one
from corepair.solver.state import ClusterState


@dataclass(frozen=True, slots=True)
class ScenarioResult:
    host_count: int
    hosts_used: int
    vm_count: int
    vcpus: int
    moved_count: int
    """VMs whose host differs from that in the original fleet."""
    unplaced: dict[str, str]
    stranded_threads: int
    headroom_vcpus: int
    """The vCPUs of further VMs of the same mix, admitted until one is rejected."""
    n_plus_one_result: FailoverResult
    throughput: ThroughputEstimate

    @property
    def n_plus_one(self) -> bool | None:
        return None if self.n_plus_one_result == "unknown" else self.n_plus_one_result == "survives"


def evaluate_scenarios(
    fleets: Mapping[str, Fleet],
    workload: Workload,
    utilization: float,
    time_limit: float,
    progress: Callable[[str, float], None],
) -> dict[str, ScenarioResult]:
    """`fleets` maps scenario names to fleets. The first is the original, unmodified fleet."""
    original = next(iter(fleets.values()))
    results: dict[str, ScenarioResult] = {}
    for name, fleet in fleets.items():
        progress(name, len(results) / len(fleets))
        results[name] = _evaluate_scenario(
            original, fleet, workload, utilization, time_limit / len(fleets)
        )
    return results


def _evaluate_scenario(
    original: Fleet, modified: Fleet, workload: Workload, utilization: float, time_limit: float
) -> ScenarioResult:
    """Keep valid placements and place the other VMs. If some do not fit, try a full repacking."""
    pinned_vms = _find_immovable_vms(original, modified)
    fleet = _evict_violating_vms(modified, pinned_vms)
    lost_vms = {name for name in pinned_vms & fleet.vms.keys() if fleet.vms[name].host is None}
    fleet = replace(fleet, vms={name: vm for name, vm in fleet.vms.items() if name not in lost_vms})
    packing = pack_all(fleet, "balanced", time_limit)
    if packing.unplaced and any(vm.host for vm in fleet.vms.values()):
        emptied = fleet.with_placements(dict.fromkeys(fleet.vms.keys() - pinned_vms))
        repacking = pack_all(emptied, "pack", time_limit)
        if not repacking.unplaced:
            fleet, packing = emptied, repacking
    fleet = fleet.with_placements(packing.placements)
    unplaced = dict.fromkeys(sorted(lost_vms), "it is not movable, and cannot stay")
    unplaced.update((name, str(rejection)) for name, rejection in packing.unplaced.items())
    state = ClusterState(fleet)
    return ScenarioResult(
        host_count=len(fleet.hosts),
        hosts_used=state.occupancy.hosts_used,
        vm_count=len(modified.vms),
        vcpus=sum(vm.vcpus for vm in modified.vms.values()),
        moved_count=sum(
            vm.host is not None and original.vms[name].host not in (None, vm.host)
            for name, vm in fleet.vms.items()
            if name in original.vms
        ),
        unplaced=unplaced,
        stranded_threads=state.occupancy.stranded_threads,
        headroom_vcpus=0 if unplaced else admit_until_full(state, list(fleet.vms.values())).vcpus,
        n_plus_one_result="fails" if unplaced else check_n_plus_one(fleet),
        throughput=sum(
            estimate_fleet_throughput(fleet, workload, utilization).values(), ThroughputEstimate()
        ),
    )


def _find_immovable_vms(original: Fleet, modified: Fleet) -> set[str]:
    """Return the VMs that cannot leave their host, given that host's state in `modified`."""
    hosts = {**original.hosts, **modified.hosts}
    vms = original.vms.values()
    return {vm.name for vm in vms if vm.host and not can_leave_host(vm, hosts[vm.host])}


def _evict_violating_vms(fleet: Fleet, pinned_vms: set[str]) -> Fleet:
    """Unassign VMs until no constraint is violated. Immovable and large VMs have priority."""
    if not check_fleet(fleet):
        return fleet
    occupancy = Occupancy(replace(fleet, vms={}))
    evicted_vms = []
    for vm in sorted(
        fleet.vms.values(), key=lambda vm: (vm.movable and vm.name not in pinned_vms, -vm.vcpus)
    ):
        if vm.host is not None and occupancy.get_rejection_cause(vm, vm.host):
            evicted_vms.append(vm.name)
        elif vm.host is not None:
            occupancy.add_vm(vm, vm.host)
    return fleet.with_placements(dict.fromkeys(evicted_vms))
