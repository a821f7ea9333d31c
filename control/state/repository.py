"""Reads and writes records as rows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, Table, bindparam, select

from corepair.control.db.database import insert_rows, split_into_chunks
from corepair.control.db.tables import core
from corepair.control.state.cache import RecordKind
from corepair.control.state.records import (
    GroupRecord,
    HostRecord,
    TenantRecord,
    TierRecord,
    VMRecord,
)

_encode = msgspec.json.Encoder().encode


class RecordRepository:
    """Reads and writes the table of one record kind."""

    def __init__(self, table: Table, record_type: type[Any]) -> None:
        self.table = table
        self.decode = msgspec.json.Decoder(record_type).decode
        (key,) = table.primary_key
        self._select_all = select(key, table.c.document)
        self._select_by_keys = self._select_all.where(key.in_(bindparam("keys", expanding=True)))
        self._delete_by_keys = table.delete().where(key.in_(bindparam("keys", expanding=True)))

    def read_records(
        self, connection: Connection, keys: Sequence[str] | None
    ) -> Iterator[tuple[str, Any]]:
        """The records with `keys`, or all if `keys` is None. A key without a row is skipped."""
        if keys is None:
            results = [connection.execute(self._select_all, execution_options={"yield_per": 5000})]
        else:
            results = [
                connection.execute(self._select_by_keys, {"keys": chunk})
                for chunk in split_into_chunks(keys)
            ]
        for result in results:
            for key, document in result:
                yield key, self.decode(document)

    def write_records(
        self, connection: Connection, old_keys: Sequence[str], records: Sequence[Any]
    ) -> None:
        """Deletes `old_keys` first, so that a unique name can pass from one VM to another."""
        for keys in split_into_chunks(old_keys):
            connection.execute(self._delete_by_keys, {"keys": keys})
        insert_rows(connection, self.table, [_build_row(record) for record in records])


def _build_row(record: Any) -> dict[str, Any]:
    row = {"name": record.name, "document": _encode(record).decode()}
    if isinstance(record, VMRecord):
        row.update(
            id=record.id,
            key=record.key,
            tenant=record.tenant,
            state=record.state,
            host=record.host,
            tier=record.policy.tier,
            boundary=record.policy.boundary,
            isolation=record.isolation,
        )
    return row


REPOSITORIES: Mapping[RecordKind, RecordRepository] = {
    "tiers": RecordRepository(core.tiers, TierRecord),
    "tenants": RecordRepository(core.tenants, TenantRecord),
    "groups": RecordRepository(core.groups, GroupRecord),
    "hosts": RecordRepository(core.hosts, HostRecord),
    "vms": RecordRepository(core.vms, VMRecord),
}
"""In dependency order: each kind refers only to earlier ones."""
