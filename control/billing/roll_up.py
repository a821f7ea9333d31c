"""Moves completed hours from the per-host recent samples to per-VM day and month rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache

from sqlalchemy import Connection, Table, select

from corepair.control.billing.ingest import (
    UPDATE_RECENT_SAMPLES,
    decode_recent_records,
    encode_recent_columns,
)
from corepair.control.billing.queries import build_key_condition, build_upsert, fetch_raw_rows
from corepair.control.billing.records import (
    START,
    SampleRecord,
    merge_adjacent_records,
    pack_records,
    unpack_records,
)
from corepair.control.billing.sample_matching import RollupKey
from corepair.control.billing.times import DAY_MS, HOUR_MS, get_enclosing_month
from corepair.control.db.database import Database
from corepair.control.db.tables.billing import recent_samples, sample_days, sample_months

ROLLUP_DELAY_MS = 15 * 60_000
"""The delay between the end of an hour and its roll-up. Later samples are still accepted."""
HOSTS_PER_TRANSACTION = 10

RecordsByRollupKey = Mapping[RollupKey, list[SampleRecord]]


def roll_up_samples(database: Database, now_ms: int) -> int:
    """Return the number of moved records. Changes no report, and is safe to run concurrently."""
    until = (now_ms - ROLLUP_DELAY_MS) // HOUR_MS * HOUR_MS
    with database.read() as connection:
        due = select(recent_samples.c.host).where(recent_samples.c.oldest < until)
        hosts = connection.scalars(due).all()
    moved_count = 0
    for offset in range(0, len(hosts), HOSTS_PER_TRANSACTION):
        with database.write() as connection:
            moved_count += _roll_up_hosts(
                connection, list(hosts[offset : offset + HOSTS_PER_TRANSACTION]), until
            )
    return moved_count


@lru_cache(maxsize=1024)
def _get_month_start(day: int) -> int:
    return get_enclosing_month(day).start


def _roll_up_hosts(connection: Connection, hosts: list[str], until: int) -> int:
    row = recent_samples.c
    locked = select(row.host, row.records).where(row.host.in_(hosts)).order_by(row.host)
    days: RecordsByRollupKey = defaultdict(list)
    months: RecordsByRollupKey = defaultdict(list)
    for host, stored in connection.execute(locked.with_for_update()).all():
        remaining = defaultdict(list)
        for vm, records in decode_recent_records(stored).items():
            for record in records:
                if record[START] >= until:
                    remaining[vm].append(record)
                else:
                    day = record[START] // DAY_MS * DAY_MS
                    days[day, host, vm].append(record)
                    months[_get_month_start(day), host, vm].append(record)
        connection.execute(
            UPDATE_RECENT_SAMPLES, {"name": host, **encode_recent_columns(remaining)}
        )
    # Merging a late record into its hour would move counters across a split within that hour.
    _upsert_records(connection, sample_days, days, sorted)
    _upsert_records(
        connection, sample_months, months, lambda records: merge_adjacent_records(records, DAY_MS)
    )
    return sum(map(len, days.values()))


def _upsert_records(
    connection: Connection,
    table: Table,
    new_records: RecordsByRollupKey,
    normalize: Callable[[list[SampleRecord]], list[SampleRecord]],
) -> None:
    if not new_records:
        return
    query = select(table).where(build_key_condition(connection, table, list(new_records)))
    stored_blobs = {row[:3]: row[3] for row in fetch_raw_rows(connection, query)}
    rows = []
    for key, records in new_records.items():
        stored_records = (
            unpack_records(key[:1], [stored_blobs[key]])[0].tolist() if key in stored_blobs else []
        )
        rows.append(
            (*key, pack_records(key[0], normalize([*map(tuple, stored_records), *records])))
        )
    insert = build_upsert(connection, table)
    connection.execute(
        insert.on_conflict_do_update(
            index_elements=list(table.primary_key), set_={"records": insert.excluded.records}
        ),
        [dict(zip(table.c.keys(), values, strict=True)) for values in rows],
    )
