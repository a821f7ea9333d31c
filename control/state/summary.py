"""Aggregate counts and capacity totals of the fleet."""

from collections import Counter
from dataclasses import dataclass
from typing import get_args

from corepair.control.state.records import Isolation, VMState
from corepair.control.state.store import FleetStore
from corepair.placement.model import HostState


@dataclass(frozen=True, slots=True)
class FleetTotals:
    revision: int
    paused: str | None
    hosts: dict[str, int]
    """By state."""
    hosts_adopted: int
    hosts_overfull: int
    vms: dict[str, int]
    """By state."""
    isolation: dict[str, int]
    cores: int
    cores_used: int
    memory_mb: int
    memory_used_mb: int
    stranded_threads: int


def summarize_fleet(store: FleetStore) -> FleetTotals:
    with store.open_view() as cache:
        occupancy = cache.cluster_state.occupancy
        loads = occupancy.loads.values()
        states = Counter(host.state for host in occupancy.hosts.values())
        return FleetTotals(
            revision=cache.revision,
            paused=cache.paused,
            hosts={state: states[state] for state in get_args(HostState)},
            hosts_adopted=sum(record.adopted for record in cache.hosts.values()),
            hosts_overfull=sum(bool(load.list_exceeded_limits()) for load in loads),
            vms={state: cache.vm_state_counts[state] for state in get_args(VMState)},
            isolation={status: cache.isolation_counts[status] for status in get_args(Isolation)},
            cores=sum(load.capacity.shared.cores + load.capacity.dedicated.cores for load in loads),
            cores_used=sum(load.shared.cores + load.dedicated.cores for load in loads),
            memory_mb=sum(load.capacity.memory_mb for load in loads),
            memory_used_mb=sum(load.memory_mb for load in loads),
            stranded_threads=occupancy.stranded_threads,
        )
