"""Derives a server's observation and missing ledger history from Nova's record and the VM's."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime

from corepair.control.inventory.backdating import UsageChange
from corepair.control.inventory.observations import VMObservation
from corepair.control.openstack import translation
from corepair.control.openstack.nova import queries
from corepair.control.openstack.nova.client import CloudClient
from corepair.control.openstack.nova.records import Server, assume_utc
from corepair.control.openstack.sync.flavor_keys import FlavorResolver
from corepair.control.openstack.sync.server_history import ServerHistory, get_size
from corepair.control.state.ledger import LedgerEntry
from corepair.control.state.records import VMRecord, VMSpec, replace
from corepair.placement.model import Host, get_strongest_boundary


@dataclass(slots=True)
class ServerUpdate:
    """The changes to record for one server."""

    observation: VMObservation | None = None
    """For a deleted server, the last state that it had."""
    history: list[UsageChange] = field(default_factory=list)
    """The usage changes missing from the ledger, oldest first."""
    deleted: bool = False
    deleted_at: datetime | None = None
    note: str | None = None


@dataclass(frozen=True, slots=True)
class ServerReconciler:
    cloud: CloudClient
    hosts: Mapping[str, Host]
    """Keyed by Nova's host name."""
    membership: Mapping[str, str] | None
    """Each server's group, if groups were read."""
    pinned_server_ids: Set[str]
    planned_vm_ids: Set[str]
    """The VMs for which a plan holds a target, possibly before the migration is requested."""
    flavors: FlavorResolver
    read_timeline: Callable[[str], Sequence[LedgerEntry]]
    last_sync_at: datetime | None
    now: datetime

    def reconcile_server(
        self, server: Server, record: VMRecord | None, force_history: bool
    ) -> ServerUpdate:
        """With `force_history`, the server's actions are read even if its state is unchanged."""
        host = self._translate_host(server.host)
        if server.is_deleted or (server.vm_state == "error" and server.host is None):
            return self._reconcile_deletion(server, record, force_history)
        if not translation.consumes_capacity(server):
            if server.vm_state != "shelved_offloaded" or server.task_state is not None:
                return ServerUpdate()  # The server is being scheduled, so any hold is kept.
            host = None
        elif host is None:
            return ServerUpdate(
                note=f"server {server.id} is on {server.host}, which matches no host"
            )

        listed_spec, note = self._build_spec(server, record)
        state, effective_at = (
            translation.translate_vm_state(server),
            assume_utc(server.updated) or self.now,
        )
        host, spec, target, target_spec, settled = self._resolve_move(
            server, record, host, listed_spec
        )
        usage = (state, host, get_size(spec))
        changed = record is not None and (record.state, record.host, get_size(record.spec)) != usage
        history = []
        if record is None or changed or force_history:
            current = UsageChange(effective_at, state, host, spec)
            found_late = record is None and self.last_sync_at is not None
            read_actions = changed or force_history or found_late
            history = self._read_history(server, record, current, read_actions)
        if history and target is None:
            effective_at = history[-1].effective_at
        observation = VMObservation(
            server.id, spec, state, host, effective_at, target, target_spec, settled
        )
        return ServerUpdate(observation, history, note=note)

    def _reconcile_deletion(
        self, server: Server, record: VMRecord | None, read_actions: bool
    ) -> ServerUpdate:
        deleted_at = assume_utc(server.terminated_at or server.updated)
        update = ServerUpdate(deleted=True, deleted_at=deleted_at)
        spec = (
            self._build_spec(server, record)[0]
            if server.flavor
            else record.spec
            if record
            else None
        )
        if spec is None or (
            record is None and server.host and not self._translate_host(server.host)
        ):
            return update
        current = UsageChange(deleted_at or self.now, "deleted", None, spec)
        update.history = self._read_history(
            server, record, current, read_actions or record is not None
        )
        if record is None and len(update.history) > 1:
            last = update.history[-2]
            assert last.state != "deleted"
            update.observation = VMObservation(
                server.id, spec, last.state, last.host, last.effective_at
            )
        return update

    def _read_history(
        self, server: Server, record: VMRecord | None, current: UsageChange, read_actions: bool
    ) -> list[UsageChange]:
        if record is not None and record.spec.boundary and server.flavor:
            # The ledger dates a boundary that an admin set; only Nova's own applies from a resize.
            boundary = self._build_spec(server, None)[0].boundary
            spec = replace(current.spec, boundary=boundary)
            current = UsageChange(current.effective_at, current.state, current.host, spec)
        any_host = next(iter(self.hosts.values()), None)
        return ServerHistory(
            self.cloud,
            self.flavors,
            server,
            current,
            self._translate_host(server.host),
            self.read_timeline(server.id) if record else (),
            self.last_sync_at,
            self._translate_host,
            lambda flavor: self._build_spec(replace(server, flavor=flavor), None)[0],
            (record and record.host) or (any_host.name if any_host else None),
        ).reconstruct_changes(read_actions)

    def _translate_host(self, nova_name: str | None) -> str | None:
        host = self.hosts.get(nova_name or "")
        return host.name if host else None

    def _build_spec(self, server: Server, record: VMRecord | None) -> tuple[VMSpec, str | None]:
        """Fields that the listing omits are copied from `record`, so no constraint is weakened."""
        groups = record.spec.groups if record else ()
        if self.membership is not None and server.id in self.membership:
            groups = (self.membership[server.id],)
        elif self.membership is not None and (record is None or record.state != "held"):
            groups = ()
        assert server.flavor is not None
        previous_specs = (
            [record.spec, *([record.move.spec] if record.move else [])] if record else []
        )
        flavor = server.flavor.original_name
        pinned = server.id in self.pinned_server_ids or any(
            s.dedicated for s in previous_specs if s.flavor == flavor
        )
        spec, note = translation.translate_server(
            server, self.hosts.get(server.host or ""), groups, pinned
        )
        if record is None:
            return spec, note
        # Only the filter receives the image properties.
        if not getattr(server.image, "properties", None):
            known_specs = [
                spec,
                *(candidate for candidate in previous_specs if candidate.flavor == flavor),
            ]
            spec = replace(
                spec,
                live_migratable=all(candidate.live_migratable for candidate in known_specs),
                evacuable=all(candidate.evacuable for candidate in known_specs),
            )
        boundary = spec.boundary
        if record.spec.boundary:  # Set by an admin, or by a hint that Nova does not list.
            boundary = get_strongest_boundary(boundary or "host", record.spec.boundary)
        return replace(spec, boundary=boundary, utilization=record.spec.utilization), note

    def _resolve_move(
        self, server: Server, record: VMRecord | None, host: str | None, spec: VMSpec
    ) -> tuple[str | None, VMSpec, str | None, VMSpec | None, bool]:
        """Returns the host and spec, the move's host and spec, and whether no move is possible."""
        hold = record.move if record else None
        settled = not server.may_be_moving and server.id not in self.planned_vm_ids
        if host is None or not (server.may_be_moving or hold):
            return host, spec, None, None, settled
        migration = next(iter(queries.read_migrations(self.cloud, server.id)), None)
        source = self._translate_host(migration.source_compute if migration else None)
        target = self._translate_host(migration.dest_compute if migration else None)
        is_held = hold is not None and hold.host == target
        if migration is None or source is None or target is None:
            return host, spec, None, None, settled
        if migration.is_terminal:
            # The migration may have finished since the server was read.
            reached_target = migration.succeeded and is_held and host != target
            return host, spec, None, None, settled and not reached_target
        if server.vm_state == "resized":
            # The previous allocation is kept until the resize is confirmed, to allow a revert.
            sizes = [record.spec, *([hold.spec] if hold else [])] if record else []
            previous_spec = next((size for size in sizes if get_size(size) != get_size(spec)), spec)
            return host, spec, source if host == target else target, previous_spec, False
        if not (server.may_be_moving or is_held):
            return host, spec, None, None, settled  # The migration record is stale.
        if migration.migration_type == "resize" and record is not None and record.host == source:
            # Nova changes the host before the flavor.
            return source, record.spec, target, None, False
        return host, spec, None if host == target else target, None, False
