"""The status of the OpenStack integration, for `corepair openstack doctor` and metrics."""

import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from corepair.control.db.tables.openstack import sync_state
from corepair.control.openstack.scheduling.filter_auth import is_filter_auth_failing
from corepair.control.openstack.sync.cloud_sync import read_sync_state
from corepair.control.openstack.translation import AGGREGATE_TRAIT_PREFIX
from corepair.control.service import Service
from corepair.control.settings import OpenStackSettings
from corepair.control.state.cache import FleetCache

FILTER_HEARTBEAT_INTERVAL_SECONDS = 60


@dataclass(frozen=True, slots=True)
class CloudStatus:
    cloud: str | None
    now: datetime
    sync_seconds: float
    synced_at: datetime | None
    full_sync_at: datetime | None
    filter_seen_at: datetime | None
    """When a scheduler last fetched the policy, to within a minute."""
    filter_auth_failing: bool
    """Whether a scheduler got a 401 or 403 in the last five minutes."""
    paused: str | None
    hosts: int
    adopted_hosts: int
    unmeasured_hosts: int
    """Adopted hosts that no agent has measured. They serve no promised VM."""
    vms: int
    promised_tenants: int
    """Tenants that are assigned to a tier, and so boot only on adopted hosts."""
    broken_promises: int
    """VMs that were promised isolation and are on hosts that cannot give it."""
    isolation: dict[str, int]
    notes: list[str]
    """The warnings of the last full sync."""


def get_cloud_status(service: Service) -> CloudStatus:
    settings, state = service.get_settings(OpenStackSettings), read_sync_state(service)
    with service.store.open_view() as cache:
        hosts = [host for host in cache.hosts.values() if host.origin == "nova"]
        vms = [vm for vm in cache.vms.values() if vm.origin == "nova" and vm.host]
        promised_tenants = sum(tenant.tier is not None for tenant in cache.tenants.values())
        paused = cache.paused
    exposed = [vm for vm in vms if vm.isolation in ("unprotected", "violated")]
    return CloudStatus(
        cloud=settings.openstack_cloud,
        now=service.store.clock(),
        sync_seconds=settings.openstack_sync_seconds,
        synced_at=state.synced_at if state else None,
        full_sync_at=state.full_sync_at if state else None,
        filter_seen_at=state.filter_seen_at if state else None,
        filter_auth_failing=is_filter_auth_failing(service),
        paused=paused,
        hosts=len(hosts),
        adopted_hosts=sum(host.adopted for host in hosts),
        unmeasured_hosts=sum(host.adopted and host.measured is None for host in hosts),
        vms=len(vms),
        promised_tenants=promised_tenants,
        broken_promises=sum(vm.policy.promised and vm.policy.boundary != "host" for vm in exposed),
        isolation=dict(Counter(str(vm.isolation) for vm in vms)),
        notes=state.report.notes if state else [],
    )


@dataclass(frozen=True, slots=True)
class AggregateHosts:
    name: str
    hosts: list[str]
    adopted: list[str]


def group_hosts_by_aggregate(cache: FleetCache) -> dict[str, AggregateHosts]:
    """The hosts of each aggregate, as of the last full sync."""
    aggregates: dict[str, AggregateHosts] = {}
    for host in sorted(cache.hosts.values(), key=lambda host: host.name):
        for trait in host.declared.traits:
            if (name := trait.removeprefix(AGGREGATE_TRAIT_PREFIX)) != trait:
                aggregate = aggregates.setdefault(name, AggregateHosts(name, [], []))
                aggregate.hosts.append(host.name)
                if host.adopted:
                    aggregate.adopted.append(host.name)
    return aggregates


class FilterHeartbeatRecorder:
    """One instance per process: `service.part(FilterSightings)`."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._next_record_at = 0.0

    def record_heartbeat(self) -> None:
        if time.monotonic() >= self._next_record_at:
            statement = sync_state.update().values(filter_seen_at=self._service.store.clock())
            with self._service.database.write() as connection:
                if connection.execute(statement).rowcount:
                    self._next_record_at = time.monotonic() + FILTER_HEARTBEAT_INTERVAL_SECONDS
