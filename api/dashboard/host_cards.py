"""The view model of a host and its core map, shared by several pages."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from corepair.control.state.cache import FleetCache
from corepair.control.state.records import HostRecord
from corepair.placement.capacity import HostLoad, get_host_capacity
from corepair.placement.model import VM
from corepair.reports.core_map import CoreMap, build_core_map

HOST_SORT_KEYS: dict[str, Callable[[HostLoad], float]] = {
    "most stranded": lambda load: -load.stranded_threads,
    "fullest": lambda load: -load.shared.cores / (load.capacity.shared.cores or 1),
    "emptiest": lambda load: load.shared.cores / (load.capacity.shared.cores or 1),
}


@dataclass(frozen=True, slots=True)
class HostCard:
    record: HostRecord
    core_map: CoreMap
    load: HostLoad


def build_host_card(cache: FleetCache, name: str, vms: Collection[VM] | None = None) -> HostCard:
    """Build the card of host `name` with `vms`, which default to its current VMs."""
    if vms is None:
        vms = cache.cluster_state.occupancy.residents[name].values()
    load = HostLoad(get_host_capacity(host := cache.get_host(name)))
    for vm in vms:
        load.add_vm(vm)
    return HostCard(cache.hosts[name], build_core_map(host, vms), load)
