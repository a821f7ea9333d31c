"""Places the VMs that have no host, before an analysis. Imports numpy only if there are any."""

from dataclasses import dataclass

from corepair.placement.mobility import can_evacuate
from corepair.placement.model import Fleet


@dataclass(frozen=True, slots=True)
class PendingPlacement:
    fleet: Fleet
    """Includes the new placements."""
    placed_count: int
    unplaced: dict[str, str]
    """The rejection message for each VM that no host accepts."""


def place_pending_vms(fleet: Fleet, time_limit: float) -> PendingPlacement:
    if all(vm.host is not None for vm in fleet.vms.values()):
        return PendingPlacement(fleet, 0, {})
    from corepair.solver.analysis.placement import pack_all

    packing = pack_all(fleet, "balanced", time_limit)
    unplaced = {name: str(rejection) for name, rejection in packing.unplaced.items()}
    return PendingPlacement(
        fleet.with_placements(packing.placements), len(packing.placements), unplaced
    )


def unassign_vms_of_down_hosts(fleet: Fleet) -> Fleet:
    """Make the evacuable VMs of down hosts pending, so that they take capacity elsewhere."""
    down_hosts = {name for name, host in fleet.hosts.items() if host.state == "down"}
    vms = [name for name, vm in fleet.vms.items() if vm.host in down_hosts and can_evacuate(vm)]
    return fleet.with_placements(dict.fromkeys(vms)) if vms else fleet
