"""Builds and reads the rows of the usage ledger and of the host and tier histories."""

from collections import defaultdict
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Connection, func, select

from corepair.control.db.database import split_into_chunks
from corepair.control.db.tables import to_ms
from corepair.control.db.tables.core import ledger
from corepair.control.state.records import VMRecord
from corepair.placement.model import Host, Tier

LedgerEntry = dict[str, Any]
"""A ledger row, by column name."""

NO_TARGET = dict.fromkeys(("target_host", "target_vcpus", "target_memory_mb"))


def get_usage_columns(record: VMRecord) -> dict[str, Any]:
    """The ledger columns that describe a VM. A change in any of them adds an entry."""
    spec, policy, move = record.spec, record.policy, record.move
    return {
        "vm_id": record.id,
        "name": spec.name,
        "tenant": spec.tenant,
        "state": record.state,
        "host": record.host,
        "vcpus": spec.vcpus,
        "memory_mb": spec.memory_mb,
        "flavor": spec.flavor,
        "tier": policy.tier,
        "boundary": policy.boundary,
        "billed_boundary": policy.billed_boundary,
        "asked_boundary": spec.boundary,
        "promised": policy.promised,
        "paired": policy.paired,
        "dedicated": spec.dedicated,
        "emulator_thread": spec.emulator_thread,
        "target_host": move and move.host,
        "target_vcpus": move and move.spec.vcpus,
        "target_memory_mb": move and move.spec.memory_mb,
    }


def get_deletion_columns(record: VMRecord) -> dict[str, Any]:
    return get_usage_columns(record) | NO_TARGET | {"host": None, "state": "deleted"}


def build_history_row(
    name: str, entity: Host | Tier | None, effective_at: datetime, recorded_at: datetime
) -> dict[str, Any]:
    return {
        "effective_ms": to_ms(effective_at),
        "recorded_ms": to_ms(recorded_at),
        "name": name,
        "document": entity and msgspec.json.encode(entity).decode(),
    }


def read_deletions_since(connection: Connection, since: datetime) -> dict[tuple[str, str], int]:
    """`recorded_ms` of the last deletion after `since`, by tenant and name. Expiries excluded."""
    earlier = select(ledger.c.id).where(ledger.c.recorded_ms <= to_ms(since))
    last_before = earlier.order_by(ledger.c.id.desc()).limit(1).scalar_subquery()
    query = select(ledger.c.tenant, ledger.c.name, func.max(ledger.c.recorded_ms)).where(
        ledger.c.id > func.coalesce(last_before, 0),
        ledger.c.state == "deleted",
        ledger.c.event != "expire",
    )
    rows = connection.execute(query.group_by(ledger.c.tenant, ledger.c.name))
    return {(tenant, name): recorded_ms for tenant, name, recorded_ms in rows}


def read_last_entries(connection: Connection, vm_ids: list[str]) -> dict[str, Any]:
    """The newest row of each VM in `vm_ids` that has one."""
    rows_by_vm = {}
    for chunk in split_into_chunks(vm_ids):
        newest = select(func.max(ledger.c.id)).where(ledger.c.vm_id.in_(chunk))
        query = select(ledger).where(ledger.c.id.in_(newest.group_by(ledger.c.vm_id)))
        rows_by_vm.update({row.vm_id: row for row in connection.execute(query)})
    return rows_by_vm


def read_timelines(connection: Connection, vm_ids: list[str]) -> dict[str, list[LedgerEntry]]:
    """Each VM's entries in time order, without those that a correction replaced."""
    timelines: dict[str, list[LedgerEntry]] = defaultdict(list)
    for chunk in split_into_chunks(vm_ids):
        query = select(ledger).where(ledger.c.vm_id.in_(chunk)).order_by(ledger.c.id)
        for row in connection.execute(query):
            timeline = timelines[row.vm_id]
            while row.correction and timeline and timeline[-1]["effective_ms"] >= row.effective_ms:
                timeline.pop()
            timeline.append(row._asdict())
    return timelines
