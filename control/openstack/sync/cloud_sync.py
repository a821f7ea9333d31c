"""Reconciles the service's state with Nova, which is authoritative and is read without a lock.

A VM is removed only if Nova reports its server as deleted, never because a list omits it. A VM that
was claimed or moved after the read started is skipped until the next sync.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import msgspec
from sqlalchemy import select

from corepair.control.backup import RESTORE_PAUSE_REASON
from corepair.control.db.tables import from_ms, to_ms
from corepair.control.db.tables.openstack import sync_state
from corepair.control.inventory.backdating import backdate_usage
from corepair.control.inventory.observations import record_deletions, record_observations
from corepair.control.openstack import translation
from corepair.control.openstack.connection import (
    ACTOR,
    get_cloud_client,
    get_cloud_name,
    get_host_detail,
)
from corepair.control.openstack.nova import queries
from corepair.control.openstack.nova.client import CloudClient, CloudError
from corepair.control.openstack.nova.records import ComputeService, Server, assume_utc
from corepair.control.openstack.sync import host_sync
from corepair.control.openstack.sync.flavor_keys import FlavorResolver, FlavorSize
from corepair.control.openstack.sync.server_history import TIMESTAMP_TOLERANCE, get_size
from corepair.control.openstack.sync.server_reconciliation import ServerReconciler, ServerUpdate
from corepair.control.plans.execution import list_running_moves
from corepair.control.service import Service
from corepair.control.settings import OpenStackSettings
from corepair.control.state.ledger import LedgerEntry, read_last_entries, read_timelines
from corepair.control.state.records import GroupRecord, VMRecord, replace
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.timeline import load_tier_histories
from corepair.placement.model import Group

OVERLAP_MS = 30_000
"""Changes are read from this long before the cursor, to allow for slow commits and clock skew."""
SERVERS_PER_TRANSACTION = 1_000
"""Scheduling blocks during a transaction, so a large sync is split into several."""
FIRST_SYNC_HISTORY_COUNT = 500
"""A first sync reads the actions of this many servers, and of all updated since a price was set."""
MAX_GROUP_DELETIONS_PER_SYNC = 50
MAX_NOTES = 100


@dataclass(slots=True)
class SyncReport:
    full: bool
    complete: bool = True
    """Whether every cell responded."""
    hosts: int = 0
    servers_read: int = 0
    vms_changed: int = 0
    vms_released: int = 0
    notes: list[str] = field(default_factory=list)
    compute_hosts: list[str] = field(default_factory=list)
    """The compute hosts of the last full sync. Any difference triggers another full sync."""
    bare_metal: list[str] = field(default_factory=list)

    def to_document(self) -> dict[str, object]:
        document: dict[str, object] = msgspec.to_builtins(self)
        return {k: v for k, v in document.items() if k not in ("compute_hosts", "bare_metal")}


@dataclass(frozen=True, slots=True)
class SyncState:
    cursor_ms: int
    synced_at: datetime
    full_sync_at: datetime
    report: SyncReport
    """The report of the last full sync."""
    filter_seen_at: datetime | None


def read_sync_state(service: Service) -> SyncState | None:
    """None until this cloud has had a full sync."""
    name = service.get_settings(OpenStackSettings).openstack_cloud
    with service.database.read() as connection:
        row = connection.execute(select(sync_state).filter_by(cloud=name)).one_or_none()
    if row is None:
        return None
    report = msgspec.json.decode(row.report, type=SyncReport)
    return SyncState(row.cursor_ms, row.synced_at, row.full_sync_at, report, row.filter_seen_at)


def sync_cloud(
    service: Service, full: bool = False, cloud: CloudClient | None = None
) -> SyncReport:
    """Incremental, unless `full` is set or it is the first sync. Safe to run concurrently."""
    cloud, state, seen_at = (
        cloud or get_cloud_client(service),
        read_sync_state(service),
        service.store.clock(),
    )
    restored = full and _is_paused_after_restore(service)
    cursor_ms, services = cloud.read_clock_lower_bound_ms(), queries.read_services(cloud)
    report = SyncReport(full or state is None)
    report.bare_metal = state.report.bare_metal if state else []
    if unreachable_hosts := [
        host for host, compute_service in services.items() if compute_service.status == "UNKNOWN"
    ]:
        report.complete = False
        report.notes.append(
            f"the cell of {len(unreachable_hosts)} hosts, such as {unreachable_hosts[0]}, "
            "did not respond"
        )
    pinned_server_ids = _sync_hosts(service, cloud, services, report)
    _sync_servers(
        service,
        cloud,
        state,
        services.keys() - unreachable_hosts,
        pinned_server_ids,
        report,
        seen_at,
    )
    if report.vms_changed or report.vms_released:
        with service.store.open_transaction(ACTOR) as transaction:
            host_sync.resize_dedicated_pools(transaction)
    if len(report.notes) > MAX_NOTES:
        report.notes[MAX_NOTES:] = [f"and {len(report.notes) - MAX_NOTES} more"]
    report.compute_hosts = sorted(services)
    _save_sync_state(service, report, cursor_ms, seen_at)
    if restored and report.complete:
        _resume_scheduling(service)
    return report


def is_full_sync_due(service: Service) -> bool:
    """True initially, after a restore, after the period, and if the compute hosts changed."""
    state = read_sync_state(service)
    period = timedelta(seconds=service.get_settings(OpenStackSettings).openstack_full_sync_seconds)
    return (
        state is None
        or _is_paused_after_restore(service)
        or service.store.clock() >= state.full_sync_at + period
        or queries.read_services(get_cloud_client(service)).keys() != {*state.report.compute_hosts}
    )


def _is_paused_after_restore(service: Service) -> bool:
    """False for an operator's pause, which only the operator may end."""
    with service.store.open_view() as cache:
        return cache.paused == RESTORE_PAUSE_REASON


def _resume_scheduling(service: Service) -> None:
    with service.store.open_transaction(ACTOR) as transaction:
        if transaction.paused == RESTORE_PAUSE_REASON:
            transaction.add_audit_entry("placements.resume", "fleet", after="a full sync with Nova")
            transaction.paused = None


@contextmanager
def _tolerate_down_cell(report: SyncReport) -> Iterator[None]:
    """With a cell down, Nova cannot list hypervisors or groups. The other cells still sync."""
    try:
        yield
    except CloudError as error:
        if report.complete:
            raise
        report.notes.append(str(error))


def _sync_hosts(
    service: Service, cloud: CloudClient, services: dict[str, ComputeService], report: SyncReport
) -> set[str]:
    """Returns the servers that were found to have dedicated CPUs."""
    nodes = None
    if report.full:
        with _tolerate_down_cell(report):
            nodes = queries.read_compute_nodes(cloud)
        # Reading the nodes is slow, so refresh the services.
        services = queries.read_services(cloud)
    with service.store.open_view() as cache:
        if nodes is None and not host_sync.find_changed_hosts(cache, services):
            return set()
    with service.store.open_transaction(ACTOR) as transaction:
        host_sync.sync_host_states(transaction, services)
        if nodes is None:
            return set()
        report.notes += nodes.notes + host_sync.sync_compute_nodes(
            transaction, nodes.by_host, services
        )
    report.bare_metal = sorted(nodes.bare_metal_hosts)
    return {server for node in nodes.by_host.values() for server in node.pinned_server_ids}


def _sync_servers(
    service: Service,
    cloud: CloudClient,
    state: SyncState | None,
    reachable_nova_hosts: set[str],
    pinned_server_ids: set[str],
    report: SyncReport,
    seen_at: datetime,
) -> None:
    servers = {server.id: server for server in queries.read_servers(cloud)} if report.full else {}
    if state is not None:
        changes = queries.read_servers(cloud, state.cursor_ms - OVERLAP_MS)
        servers.update((server.id, server) for server in changes)
    with service.store.open_view() as cache:
        recorded = dict(cache.vms)
        group_ids = [name for name, group in cache.groups.items() if group.origin == "nova"]
        hosts = {
            nova_name: host.declared
            for host in cache.hosts.values()
            if (nova_name := get_host_detail(host, "service"))
        }
    reachable = {hosts[name].name for name in reachable_nova_hosts if name in hosts}
    for record in recorded.values():
        if record.id not in servers and _needs_lookup(record, report.full, reachable):
            servers[record.id] = _look_up_server(cloud, record.id)
    bare_metal = set(report.bare_metal)
    readable = [s for s in servers.values() if s.is_known or s.is_deleted]
    if len(readable) < len(servers):
        report.complete = False
        report.notes.append(f"Nova could not show {len(servers) - len(readable)} servers")
    readable = [server for server in readable if server.host not in bare_metal]
    report.hosts, report.servers_read = len(hosts), len(readable)

    groups: dict[str, Group] = {}
    membership = None
    if report.full or any(
        s.id not in recorded and translation.consumes_capacity(s) for s in readable
    ):
        with _tolerate_down_cell(report):
            groups, membership = translation.translate_groups(queries.read_groups(cloud, group_ids))
    planned_vm_ids = {
        m.vm_id for m in list_running_moves(service) + list_running_moves(service, "manual")
    }

    def read_timeline(vm_id: str) -> list[LedgerEntry]:
        with service.database.read() as connection:
            return read_timelines(connection, [vm_id])[vm_id]

    flavors = FlavorResolver(cloud, lambda: _get_sizes(recorded, readable))
    last_sync_at = from_ms(state.cursor_ms) if state else None
    reconciler = ServerReconciler(
        cloud,
        hosts,
        membership,
        pinned_server_ids,
        planned_vm_ids,
        flavors,
        read_timeline,
        last_sync_at,
        seen_at,
    )
    since = _get_history_start(service, state, readable)
    for start in range(0, len(readable), SERVERS_PER_TRANSACTION):
        updates = {
            server.id: reconciler.reconcile_server(
                server,
                recorded.get(server.id),
                _may_have_unrecorded_actions(server, since, state is None),
            )
            for server in readable[start : start + SERVERS_PER_TRANSACTION]
        }
        with service.store.open_transaction(ACTOR) as transaction:
            _apply_updates(transaction, updates, groups, report, seen_at)
    if report.full and report.complete:
        _delete_unused_groups(service, groups)


def _needs_lookup(record: VMRecord, full: bool, reachable: set[str]) -> bool:
    """For a VM that no list contained. Only the cloud that has its host may report it deleted."""
    if record.origin != "nova" or (record.host is not None and record.host not in reachable):
        return False
    return full or record.state == "held" or record.move is not None


def _look_up_server(cloud: CloudClient, name: str) -> Server:
    try:
        return queries.read_server(cloud, name)
    except CloudError as error:
        if error.status != 500:
            raise
        return Server(name, "UNKNOWN")  # One failing server must not block the sync.


def _get_history_start(
    service: Service, state: SyncState | None, servers: list[Server]
) -> datetime:
    """Servers that were updated from this time on have their actions read."""
    if state is not None:
        return from_ms(state.cursor_ms - OVERLAP_MS)
    times = sorted(
        (time for s in servers if _has_history(s) and (time := assume_utc(s.updated))), reverse=True
    )
    start = times[FIRST_SYNC_HISTORY_COUNT] if len(times) > FIRST_SYNC_HISTORY_COUNT else from_ms(0)
    with service.database.read() as connection:
        tiers = load_tier_histories(connection).values()
    priced_ms = [since_ms for history in tiers for since_ms, tier in history if tier.price]
    return min([start, *map(from_ms, priced_ms)])


def _has_history(server: Server) -> bool:
    """False for a server that has not been updated since it was created."""
    created, updated = assume_utc(server.created), assume_utc(server.updated)
    return created is None or updated is None or updated > created + TIMESTAMP_TOLERANCE


def _may_have_unrecorded_actions(server: Server, since: datetime, is_first_sync: bool) -> bool:
    updated = assume_utc(server.updated)
    return updated is not None and updated >= since and (not is_first_sync or _has_history(server))


def _get_sizes(recorded: dict[str, VMRecord], servers: list[Server]) -> dict[str, FlavorSize]:
    sizes = {vm_id: get_size(record.spec) for vm_id, record in recorded.items()}
    for server in servers:
        if flavor := server.flavor:
            sizes[server.id] = flavor.vcpus, flavor.ram, flavor.original_name
    return sizes


def _apply_updates(
    transaction: FleetTransaction,
    updates: dict[str, ServerUpdate],
    groups: dict[str, Group],
    report: SyncReport,
    seen_at: datetime,
) -> None:
    cache = transaction.cache
    # A server that was created and deleted between two syncs is billed exactly once.
    unrecorded_ids = [
        name for name, update in updates.items() if update.deleted and name not in cache.vms
    ]
    billed_ids = {
        name
        for name, row in read_last_entries(transaction.connection, unrecorded_ids).items()
        if row.event != "expire"
    }
    observations = [
        entry.observation
        for name, entry in updates.items()
        if entry.observation and name not in billed_ids
    ]
    histories = {name: update.history for name, update in updates.items() if update.history}
    for index, observation in enumerate(observations):
        imported_vm = cache.find_vm_by_name(observation.spec.tenant, observation.spec.name)
        if imported_vm is not None and imported_vm.id != observation.id:
            # Imported from an export of this cloud, and billed under the imported id until now.
            observations[index] = dataclasses.replace(observation, effective_at=transaction.now)
            histories.pop(observation.id, None)
        for name in observation.spec.groups:
            if name in groups and name not in cache.groups:
                transaction.put_group(GroupRecord(groups[name], observation.spec.tenant, "nova"))
    report.vms_changed += len(
        set(record_observations(transaction, observations, seen_at, "nova").changed)
    )
    for observation in observations:
        record = cache.vms.get(observation.id)
        if (
            observation.state == "held"
            and record
            and record.expires_at
            and record.decided_at <= seen_at
        ):
            # A build can outlast the hold.
            transaction.put_vm(replace(record, expires_at=None), "hold")
    histories = {
        name: history
        for name, history in histories.items()
        if (record := cache.vms.get(name)) and record.decided_at <= seen_at
    }
    # Replaying an older history would cancel the events that a concurrent sync has recorded.
    for name, timeline in read_timelines(transaction.connection, list(histories)).items():
        if any(
            entry["event"] == "observe" and entry["effective_ms"] > to_ms(seen_at)
            for entry in timeline
        ):
            del histories[name]
    deletions = [(name, update.deleted_at) for name, update in updates.items() if update.deleted]
    report.vms_released += len(record_deletions(transaction, deletions, seen_at))
    backdate_usage(transaction, histories)
    report.notes += [update.note for update in updates.values() if update.note]


def _delete_unused_groups(service: Service, nova_groups: dict[str, Group]) -> None:
    with service.store.open_view() as cache:
        unused_groups = {
            n for n, g in cache.groups.items() if g.origin == "nova"
        } - nova_groups.keys()
    if unused_groups:
        with service.store.open_transaction(ACTOR) as transaction:
            for record in transaction.cache.vms.values():
                unused_groups.difference_update(record.vm.groups, record.spec.groups)
            for name in sorted(unused_groups & transaction.cache.groups.keys())[
                :MAX_GROUP_DELETIONS_PER_SYNC
            ]:
                transaction.remove_group(name)


def _save_sync_state(
    service: Service, report: SyncReport, cursor_ms: int, seen_at: datetime
) -> None:
    row: dict[str, object] = {"cloud": get_cloud_name(service), "synced_at": seen_at}
    # A down cell's changes are not listed, so the cursor advances only after a complete sync.
    row |= {"cursor_ms": cursor_ms} if report.complete else {}
    if not report.full:
        with service.database.write() as connection:
            connection.execute(sync_state.update().values(row))
        return
    row |= {"full_sync_at": seen_at, "report": msgspec.json.encode(report).decode()}
    with service.store.open_transaction(
        ACTOR
    ) as transaction:  # The lock serializes concurrent first syncs.
        if not transaction.connection.execute(sync_state.update().values(row)).rowcount:
            transaction.connection.execute(
                sync_state.insert(), {"id": 1, "cursor_ms": cursor_ms} | row
            )
