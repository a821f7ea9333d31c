"""One transaction's edits of the fleet, with the ledger and history rows that they require."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Table, select

from corepair.control.db.database import insert_rows
from corepair.control.db.tables import core, from_ms, to_ms
from corepair.control.errors import Problem
from corepair.control.settings import Settings
from corepair.control.state.audit import build_audit_row
from corepair.control.state.cache import FleetCache, RecordKind
from corepair.control.state.isolation_status import compute_isolation_status
from corepair.control.state.ledger import (
    LedgerEntry,
    build_history_row,
    get_deletion_columns,
    get_usage_columns,
)
from corepair.control.state.records import (
    HOSTLESS_STATES,
    GroupRecord,
    HostRecord,
    Isolation,
    TenantRecord,
    TierRecord,
    VMRecord,
    propagate_boundary_to_move,
    replace,
)
from corepair.control.state.repository import REPOSITORIES

KEEPALIVE_INTERVAL_EDITS = 50_000
"""A long transaction sends a statement this often, to avoid PostgreSQL's idle timeout."""


class FleetTransaction:
    """Created by `FleetStore.open_transaction`. Its callers enforce the placement rules.

    Edits are visible in `cache` at once, and are written to the database at the commit. Putting a
    record that equals the current one does nothing. `at` is the time at which an event took effect,
    if that was before `now`.
    """

    def __init__(
        self,
        cache: FleetCache,
        connection: Connection,
        settings: Settings,
        actor: str,
        now: datetime,
    ) -> None:
        self.cache = cache
        self.connection = connection
        """For writes to other tables that must commit together with the fleet."""
        self.settings = settings
        self.actor = actor
        self.now = now
        self.revision = cache.revision + 1
        self.paused = cache.paused
        """Set it to refuse placements with this reason, or to None to allow them."""
        self._undo_log: list[tuple[RecordKind, str, Any]] = []
        self._pending_rows: list[tuple[Table, dict[str, Any]]] = []

    def add_audit_entry(self, action: str, subject: str, /, **details: Any) -> None:
        self._pending_rows.append(
            (core.audit_log, build_audit_row(self.actor, action, subject, details))
        )

    def put_tier(
        self, record: TierRecord, at: datetime | None = None, *, lower_vms: bool = False
    ) -> TierRecord:
        """Updates no VM; `tiers.updates.save_tier` does."""
        old = self.cache.tiers.get(record.name)
        if old is None or old.tier != record.tier or lower_vms:
            row = build_history_row(record.name, record.tier, at or self.now, self.now)
            self._pending_rows.append((core.tier_history, row | {"lower_vms": lower_vms}))
        self._put_record("tiers", record.name, record)
        return self.cache.tiers[record.name]

    def put_tenant(self, record: TenantRecord, *, lower_vms: bool = False) -> TenantRecord:
        """Updates no VM; `tiers.updates.save_tenant` does."""
        old = self.cache.tenants.get(record.name)
        if record.tier != (old and old.tier) or lower_vms:
            self.record_tier_assignment(record.name, record.tier, lower_vms)
        self._put_record("tenants", record.name, record)
        return self.cache.tenants[record.name]

    def record_tier_assignment(self, tenant: str | None, tier: str | None, lower_vms: bool) -> None:
        """With `tenant` None, `tier` is the new default tier."""
        row = {"tenant": tenant, "tier": tier, "lower_vms": lower_vms}
        self._pending_rows.append((core.tier_assignments, row | {"effective_ms": to_ms(self.now)}))

    def put_group(self, record: GroupRecord) -> GroupRecord:
        self._put_record("groups", record.name, record)
        return self.cache.groups[record.name]

    def remove_group(self, name: str) -> None:
        if any(name in record.groups for record in self.cache.vms.values()):
            raise Problem("in_use", f'group "{name}" still has VMs')
        self._put_record("groups", name, None)

    def put_host(self, record: HostRecord, at: datetime | None = None) -> HostRecord:
        """Also updates the isolation status of the host's VMs."""
        cache, name = self.cache, record.name
        old = cache.hosts.get(name)
        if self._put_record("hosts", name, record):
            if old is None or _get_history_key(old) != _get_history_key(record):
                row = build_history_row(name, cache.get_host(name), at or self.now, self.now)
                self._pending_rows.append((core.host_history, row | {"adopted": record.adopted}))
            # A heartbeat timeout or a change of `adopted` invalidates the agent's verdicts.
            invalidates_verdicts = old is not None and (
                old.adopted != record.adopted or record.agent != "live"
            )
            for vm in [vm for vm in cache.vms_by_host[name].values() if vm.host == name]:
                self.put_vm(replace(vm, verdict=None) if invalidates_verdicts else vm, "host", at)
        return cache.hosts[name]

    def remove_host(self, name: str, at: datetime | None = None) -> None:
        if count := len(self.cache.vms_by_host[name]):
            raise Problem("in_use", f'host "{name}" still has {count} VMs; drain it first')
        row = build_history_row(name, None, at or self.now, self.now)
        self._pending_rows.append((core.host_history, row | {"adopted": False}))
        self._put_record("hosts", name, None)

    def put_vm(self, record: VMRecord, event: str, at: datetime | None = None) -> VMRecord:
        """`event` labels the ledger entry, which is written only if the VM's usage changed."""
        self._check_references(record)
        old, record = self.cache.vms.get(record.id), propagate_boundary_to_move(record)
        if (
            old is not None
            and record.verdict is not None
            and _get_verdict_key(old) != _get_verdict_key(record)
        ):
            record = replace(record, verdict=None)
        isolation: Isolation | None = None
        if record.host is not None:
            host = record.host
            isolation = compute_isolation_status(
                record, self.cache.hosts[host], self.cache.get_host(host)
            )
        since = old.isolation_since if old else None
        if isolation != (old.isolation if old else None):
            since = self._append_isolation_entry(record, isolation, since, at)
        effective_at = old.effective_at if old else None
        usage = get_usage_columns(record)
        if old is None or usage != get_usage_columns(old):
            effective_at = self._append_ledger_entry(usage, event, effective_at, at)
        record = replace(
            record, isolation=isolation, isolation_since=since, effective_at=effective_at
        )
        self._put_record("vms", record.id, record)
        return self.cache.vms[record.id]

    def remove_vm(self, vm_id: str, event: str = "delete", at: datetime | None = None) -> None:
        """Frees the VM's capacity on each of its hosts."""
        old = self.cache.vms[vm_id]
        self._append_ledger_entry(get_deletion_columns(old), event, old.effective_at, at)
        if old.isolation is not None:
            self._append_isolation_entry(old, None, old.isolation_since, at)
        self._put_record("vms", vm_id, None)

    def replace_pending_entries(self, entries_by_vm: Mapping[str, Sequence[LedgerEntry]]) -> None:
        """Replace the pending ledger entries of the VMs in `entries_by_vm`.

        Each VM's last entry must equal its usage. Must not be called inside `open_savepoint`.
        """
        self._pending_rows = [
            (table, row)
            for table, row in self._pending_rows
            if table is not core.ledger or row["vm_id"] not in entries_by_vm
        ]
        recorded = {"recorded_ms": to_ms(self.now)}
        for vm_id, entries in entries_by_vm.items():
            self._pending_rows += [(core.ledger, entry | recorded) for entry in entries]
            if entries and (record := self.cache.vms.get(vm_id)):
                effective_at = from_ms(entries[-1]["effective_ms"])
                self._put_record("vms", vm_id, replace(record, effective_at=effective_at))

    def get_last_pending_entries(self) -> dict[str, LedgerEntry]:
        """The last pending ledger entry of each VM, by VM id."""
        return {row["vm_id"]: row for table, row in self._pending_rows if table is core.ledger}

    def _check_references(self, record: VMRecord) -> None:
        cache = self.cache
        if (record.host is None) != (record.state in HOSTLESS_STATES) or (
            record.move and not record.host
        ):
            raise ValueError(f"a {record.state} VM cannot have host {record.host}")
        for host in record.hosts:
            if host not in cache.hosts:
                raise Problem("unknown_reference", f'there is no host "{host}"')
        for group in record.groups:
            if group not in cache.groups:
                raise Problem("unknown_reference", f'there is no group "{group}"')
        for other in (
            cache.find_vm_by_name(record.tenant, record.name),
            cache.vms_by_key.get(record.key),
        ):
            if other is not None and other.id != record.id:
                raise Problem("name_taken", f'there is already a VM "{record.name}"')

    def _clamp_effective_time(self, previous: datetime | None, at: datetime | None) -> datetime:
        """Clamp `at` between `previous`, the time of the VM's previous entry, and `now`."""
        timestamp = self.now if at is None else min(at, self.now)
        return timestamp if previous is None else max(timestamp, previous)

    def _append_ledger_entry(
        self, usage: dict[str, Any], event: str, previous: datetime | None, at: datetime | None
    ) -> datetime:
        timestamp = self._clamp_effective_time(previous, at)
        usage.update(event=event, effective_ms=to_ms(timestamp), recorded_ms=to_ms(self.now))
        usage.update(estimated=False, correction=False)
        self._pending_rows.append((core.ledger, usage))
        return timestamp

    def _append_isolation_entry(
        self, vm: VMRecord, status: Isolation | None, previous: datetime | None, at: datetime | None
    ) -> datetime:
        timestamp = self._clamp_effective_time(previous, at)
        row = {"vm_id": vm.id, "tenant": vm.tenant, "isolation": status}
        self._pending_rows.append(
            (core.isolation_history, row | {"effective_ms": to_ms(timestamp)})
        )
        return timestamp

    def _put_record(self, kind: RecordKind, key: str, record: Any) -> bool:
        old = self.cache.get_record(kind, key)
        if record is not None:
            if old is not None and replace(record, version=old.version) == old:
                return False
            # Random: a counter would repeat after a restore, and reveal write rates to tenants.
            record = replace(record, version=random.getrandbits(53))
        self._undo_log.append((kind, key, old))
        if len(self._undo_log) % KEEPALIVE_INTERVAL_EDITS == 0:
            self.connection.execute(select(1))
        self.cache.put_record(kind, key, record, self.revision)
        return True

    @contextmanager
    def open_savepoint(self, keep: bool = True) -> Iterator[None]:
        """Roll back the enclosed edits on an exception, or always if `keep` is false.

        Statements executed on `connection` are not rolled back.
        """
        edit_count, rows, paused = len(self._undo_log), len(self._pending_rows), self.paused
        is_kept = False
        try:
            yield
            is_kept = keep
        finally:
            if not is_kept:
                del self._pending_rows[rows:]
                self.paused = paused
                while len(self._undo_log) > edit_count:
                    self.cache.put_record(*self._undo_log.pop(), self.revision)

    @property
    def max_row_count(self) -> int:
        """An upper bound on the rows that `flush_edits` writes to any one table."""
        return max(len(self._undo_log), len(self._pending_rows))

    def flush_edits(self) -> dict[RecordKind, list[str]]:
        """Write the edits, and return the changed keys. Only `FleetStore` calls it."""
        originals: dict[RecordKind, dict[str, Any]] = {}
        for kind, key, old in self._undo_log:
            originals.setdefault(kind, {}).setdefault(key, old)
        for kind, old_records in originals.items():
            old_keys = [key for key, old in old_records.items() if old is not None]
            records = [
                new for key in old_records if (new := self.cache.get_record(kind, key)) is not None
            ]
            REPOSITORIES[kind].write_records(self.connection, old_keys, records)
        by_table: dict[Table, list[dict[str, Any]]] = {}
        for table, row in self._pending_rows:
            by_table.setdefault(table, []).append(row)
        for table, rows in by_table.items():
            insert_rows(self.connection, table, rows)
        if self.paused != self.cache.paused:
            self.connection.execute(core.fleet_state.update().values(paused=self.paused))
        return {kind: list(old_records) for kind, old_records in originals.items()}


def _get_history_key(record: HostRecord) -> tuple[object, ...]:
    """The host's fields that billing reads. `Host` equality ignores `best_effort_boundaries`."""
    host = record.host
    return host, host.best_effort_boundaries, record.adopted


def _get_verdict_key(record: VMRecord) -> tuple[object, ...]:
    """The fields whose change invalidates an agent's verdict."""
    return record.host, record.tenant, record.policy.boundary, record.policy.paired, record.state
