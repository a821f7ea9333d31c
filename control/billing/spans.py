"""Maintains `usage_spans`, a projection of the ledger in which each entry has an end time.

Without it, finding the VMs that ran at the start of a period would scan the whole ledger.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, bindparam, func, select

from corepair.control.billing.queries import build_in_condition, build_upsert, fetch_raw_rows
from corepair.control.billing.times import Period
from corepair.control.billing.usage import Span
from corepair.control.db.database import Database, insert_rows
from corepair.control.db.tables.billing import OPEN_END_MS, billing_state, usage_spans
from corepair.control.db.tables.core import ledger

ENTRIES_PER_TRANSACTION = 10_000

_span = usage_spans.c
_SELECT_APPLIED_ID = select(billing_state.c.ledger_id)
_END_OPEN_SPAN = (
    usage_spans.update()
    .where(_span.ended_at == OPEN_END_MS, _span.vm_id == bindparam("of"))
    .values(ended_at=bindparam("at"))
)
_REPLACED = (_span.vm_id == bindparam("of"), _span.ended_at > bindparam("at"))
_DELETE_REPLACED = usage_spans.delete().where(*_REPLACED, _span.started_at >= bindparam("at"))
_END_REPLACED = usage_spans.update().where(*_REPLACED).values(ended_at=bindparam("at"))
_COPIED_COLUMNS = (
    *("vm_id", "tenant", "host", "state", "tier", "flavor", "vcpus", "memory_mb"),
    *("boundary", "promised", "paired", "dedicated", "emulator_thread"),
    *("billed_boundary", "estimated"),
)


def lock_billing(connection: Connection) -> int:
    """Serialize span updates and period closing. Return the id of the last applied entry."""
    initial_row = build_upsert(connection, billing_state).values(id=1, ledger_id=0, expired_until=0)
    connection.execute(initial_row.on_conflict_do_nothing())
    return int(connection.execute(_SELECT_APPLIED_ID.with_for_update()).scalar_one())


def _read_ledger_positions(connection: Connection) -> tuple[int, int]:
    """Return the ids of the last applied entry and of the latest entry."""
    return connection.scalar(_SELECT_APPLIED_ID) or 0, connection.scalar(
        select(func.max(ledger.c.id))
    ) or 0


def update_spans(database: Database) -> None:
    """Apply every entry that was committed before the call. The ledger's ids commit in order."""
    with database.read() as connection:
        applied_id, latest_id = _read_ledger_positions(connection)
    while applied_id < latest_id:
        with database.write() as connection:
            applied_id = lock_billing(connection)
            query = select(ledger).where(ledger.c.id > applied_id).order_by(ledger.c.id)
            if entries := connection.execute(query.limit(ENTRIES_PER_TRANSACTION)).all():
                _apply_entries(connection, entries)
                applied_id = entries[-1].id
                connection.execute(billing_state.update().values(ledger_id=applied_id))


def _apply_entries(connection: Connection, entries: Sequence[Row[Any]]) -> None:
    first_change: dict[str, int] = {}
    spans_by_vm: dict[str, list[dict[str, Any]]] = {}
    corrected = set()
    for row in entries:
        entry = row._asdict()
        vm_id, effective_ms = entry["vm_id"], entry["effective_ms"]
        first_change[vm_id] = min(effective_ms, first_change.get(vm_id, effective_ms))
        vm_spans = spans_by_vm.setdefault(vm_id, [])
        if entry["correction"]:
            corrected.add(vm_id)
        # An entry has at most two spans, and only a correction reaches past the previous entry.
        for span in vm_spans if entry["correction"] else vm_spans[-2:]:
            span["ended_at"] = min(span["ended_at"], effective_ms)
        vm_spans += _build_spans(entry, effective_ms)
    if corrections := [{"of": vm_id, "at": first_change[vm_id]} for vm_id in corrected]:
        connection.execute(_DELETE_REPLACED, corrections)
        connection.execute(_END_REPLACED, corrections)
    spans = [span for vm_spans in spans_by_vm.values() for span in vm_spans]
    still_open = select(_span.vm_id).where(
        _span.ended_at == OPEN_END_MS, build_in_condition(connection, _span.vm_id, first_change)
    )
    if ending_vms := set(connection.scalars(still_open)):
        connection.execute(
            _END_OPEN_SPAN, [{"of": vm_id, "at": first_change[vm_id]} for vm_id in ending_vms]
        )
    insert_rows(
        connection, usage_spans, [span for span in spans if span["started_at"] < span["ended_at"]]
    )


def _build_spans(entry: dict[str, Any], effective_ms: int) -> Iterator[dict[str, Any]]:
    """A migration's target is only `held`, so the VM has two allocations and is billed once."""
    if entry["host"] is None:
        return
    in_place = entry["target_host"] == entry["host"]
    span = {key: entry[key] for key in _COPIED_COLUMNS} | {
        "id": 2 * entry["id"],
        "vm": entry["name"],
        "room_vcpus": max(entry["vcpus"], entry["target_vcpus"] if in_place else 0),
        "started_at": effective_ms,
        "ended_at": OPEN_END_MS,
    }
    yield span
    if entry["target_host"] is not None and not in_place:
        target = {"host": entry["target_host"], "room_vcpus": entry["target_vcpus"]}
        yield span | target | {"id": 2 * entry["id"] + 1, "state": "held"}


def _select_overlapping_spans(period: Period, *conditions: ColumnElement[bool]) -> Select[Any]:
    query = select(*(_span[name] for name in Span._fields))
    return query.where(_span.ended_at > period.start, _span.started_at < period.end, *conditions)


def _read_spans(
    connection: Connection, period: Period, *conditions: ColumnElement[bool]
) -> list[Any]:
    return fetch_raw_rows(connection, _select_overlapping_spans(period, *conditions))


def read_tenant_spans(connection: Connection, period: Period, tenant: str) -> list[Any]:
    return _read_spans(connection, period, _span.tenant == tenant)


def read_host_spans(connection: Connection, period: Period, hosts: Collection[str]) -> list[Any]:
    return _read_spans(connection, period, build_in_condition(connection, _span.host, hosts))


def exceeds_span_count(
    connection: Connection, max_count: int, period: Period, tenant: str | None
) -> bool:
    """Whether a report would read more than `max_count` spans or unapplied ledger entries."""
    applied_id, latest_id = _read_ledger_positions(connection)
    spans = _select_overlapping_spans(period, *([] if tenant is None else [_span.tenant == tenant]))
    first_excess = spans.with_only_columns(_span.ended_at).offset(max_count).limit(1)
    return latest_id - applied_id > max_count or connection.scalar(first_excess) is not None


def read_colocated_spans(
    connection: Connection,
    period: Period,
    tenant: str,
    all_vm_hosts: set[str],
    unbounded: Collection[str],
) -> list[Any]:
    """Read other tenants' spans: all on `all_vm_hosts`, and unisolated ones on `unbounded`."""
    other_tenants, spans = _span.tenant != tenant, []
    if all_vm_hosts:
        spans += _read_spans(
            connection,
            period,
            other_tenants,
            build_in_condition(connection, _span.host, all_vm_hosts),
        )
    if hosts := set(unbounded) - all_vm_hosts:
        on_hosts = build_in_condition(connection, _span.host, hosts)
        spans += _read_spans(connection, period, other_tenants, on_hosts, _span.boundary == "host")
    return spans
