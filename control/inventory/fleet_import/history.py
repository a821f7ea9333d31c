"""Reads and writes baselines, and reads past field values from the ledger and histories."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Select, select

from corepair.control.db.database import insert_rows, split_into_chunks
from corepair.control.db.tables.core import audit_log, host_history, ledger, tier_history
from corepair.control.db.tables.imports import import_baselines
from corepair.control.inventory.fleet_import.merge import ValueHistory, Values, get_values
from corepair.control.state.cache import RecordKind
from corepair.placement.model import BUILT_IN_TIERS, Group, Host, Tier

FULL_SCAN_FROM_KEYS = 20_000
"""For this many keys, reading all baselines of a kind is faster than looking each one up."""

_LEDGER_FIELDS = ("host", "vcpus", "memory_mb", "state", "boundary", "paired", "dedicated")


def _select_by_keys(
    connection: Connection, query: Select[Any], column: ColumnElement[str], keys: Sequence[str]
) -> Iterator[Any]:
    for chunk in split_into_chunks(keys):
        yield from connection.execute(query.where(column.in_(chunk)))


def read_baselines(connection: Connection, kind: RecordKind, keys: Sequence[str]) -> dict[str, str]:
    """Encoded baselines by key. The result may hold more than `keys`."""
    columns = import_baselines.c
    query = select(columns.key, columns.document).where(columns.kind == kind)
    if len(keys) >= FULL_SCAN_FROM_KEYS:
        return dict(connection.execute(query).tuples().all())
    return dict(_select_by_keys(connection, query, columns.key, keys))


def write_baselines(
    connection: Connection, kind: RecordKind, documents: Mapping[str, str], old: Mapping[str, str]
) -> None:
    """`old` is what `read_baselines` returned in this transaction."""
    delete = import_baselines.delete().where(import_baselines.c.kind == kind)
    for chunk in split_into_chunks([key for key in documents if key in old]):
        connection.execute(delete.where(import_baselines.c.key.in_(chunk)))
    rows = [{"kind": kind, "key": key, "document": text} for key, text in documents.items()]
    insert_rows(connection, import_baselines, rows)


def read_audit_details(
    connection: Connection, subjects: Sequence[str], *actions: str
) -> Iterator[tuple[str, Any]]:
    query = select(audit_log.c.subject, audit_log.c.details).where(audit_log.c.action.in_(actions))
    for subject, details in _select_by_keys(connection, query, audit_log.c.subject, subjects):
        yield subject, msgspec.json.decode(details)


def read_deleted_vms(connection: Connection, tenants: Sequence[str]) -> set[tuple[str, str]]:
    """The tenant and name of each deleted VM, and also the suffixed name that an export gave it."""
    query = select(ledger.c.tenant, ledger.c.name, ledger.c.vm_id)
    query = query.where(ledger.c.state == "deleted")
    return {
        (tenant, key)
        for tenant, name, vm_id in _select_by_keys(connection, query, ledger.c.tenant, tenants)
        for key in (name, f"{name}~{vm_id[:8]}")
    }


def read_value_histories(
    connection: Connection, kind: RecordKind, keys: Sequence[str]
) -> dict[str, ValueHistory]:
    """`keys` are ids for VMs, and otherwise names. A key with no history is left out."""
    histories: dict[str, ValueHistory] = defaultdict(dict)
    for key, values in _read_versions(connection, kind, keys):
        for name, value in values.items():
            if value not in (seen_values := histories[key].setdefault(name, [])):
                seen_values.append(value)
    return dict(histories)


def _read_versions(
    connection: Connection, kind: RecordKind, keys: Sequence[str]
) -> Iterator[tuple[str, Values]]:
    if kind == "vms":
        columns = [ledger.c[name] for name in (*_LEDGER_FIELDS, "target_host")]
        query = select(ledger.c.vm_id, *columns)
        for vm_id, *values in _select_by_keys(connection, query, ledger.c.vm_id, keys):
            yield vm_id, dict(zip((*_LEDGER_FIELDS, "migrating_to"), values, strict=True))
        for vm_id, details in read_audit_details(connection, keys, "vm.update"):
            yield vm_id, details["old"]
    elif kind == "tenants":
        for name, details in read_audit_details(connection, keys, "tenant.save"):
            yield name, {"tier": details["tier"]}
    elif kind == "groups":
        for name, details in read_audit_details(connection, keys, "group.save"):
            yield name, get_values(msgspec.convert(details["group"], Group))
    else:
        table = host_history if kind == "hosts" else tier_history
        decoder = msgspec.json.Decoder(Host if kind == "hosts" else Tier)
        query = select(table.c.name, table.c.document).where(table.c.document.is_not(None))
        for name, document in _select_by_keys(connection, query, table.c.name, keys):
            yield name, get_values(decoder.decode(document))
        if kind == "tiers":
            yield from ((name, get_values(tier)) for name, tier in BUILT_IN_TIERS.items())
