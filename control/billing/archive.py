"""Reads the stored samples that overlap a period."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from sqlalchemy import ColumnElement, Connection, Table, select

from corepair.control.billing.ingest import decode_recent_records
from corepair.control.billing.queries import build_in_condition, build_key_condition, fetch_raw_rows
from corepair.control.billing.records import FIELD_COUNT, unpack_records
from corepair.control.billing.sample_matching import HostVMKey, RollupKey, SampleRecords
from corepair.control.billing.times import Period, get_enclosing_month
from corepair.control.db.tables.billing import recent_samples, sample_days, sample_months


@dataclass(frozen=True, slots=True)
class DatabaseSampleArchive:
    """The connection must read one snapshot, or a roll-up could duplicate a sample."""

    connection: Connection
    read_all_host_vms: bool
    """Whether callers request every VM of each host, in which case filtering by host is faster."""

    def read_recent(self, keys: Sequence[HostVMKey], period: Period) -> SampleRecords:
        row, key_set = recent_samples.c, set(keys)
        query = select(row.host, row.records).where(
            row.oldest < period.end, self._build_host_filter(recent_samples, keys)
        )
        records_by_key = {
            (host, vm): records
            for host, stored in self.connection.execute(query)
            for vm, records in decode_recent_records(stored).items()
            if (host, vm) in key_set
        }
        values = chain.from_iterable(chain.from_iterable(records_by_key.values()))
        key_index = np.repeat(
            np.arange(len(records_by_key)), np.fromiter(map(len, records_by_key.values()), np.int64)
        )
        return SampleRecords(
            list(records_by_key), np.fromiter(values, np.int64).reshape(-1, FIELD_COUNT), key_index
        )

    def read_daily(self, keys: Sequence[HostVMKey], period: Period) -> SampleRecords:
        months = [get_enclosing_month(period.start)]
        while months[-1].end < period.end:
            months.append(get_enclosing_month(months[-1].end))
        table, starts = sample_months, [month.start for month in months]
        if self.read_all_host_vms:
            return self._read_records(
                table, table.c.start.in_(starts) & self._build_host_filter(table, keys)
            )
        rollup_keys = [(start, *key) for start in starts for key in keys]
        return self._read_records(table, build_key_condition(self.connection, table, rollup_keys))

    def read_hourly(self, days: Sequence[RollupKey]) -> SampleRecords:
        return self._read_records(
            sample_days, build_key_condition(self.connection, sample_days, days)
        )

    def _build_host_filter(self, table: Table, keys: Sequence[HostVMKey]) -> ColumnElement[bool]:
        return build_in_condition(self.connection, table.c.host, {host for host, _ in keys})

    def _read_records(self, table: Table, condition: ColumnElement[bool]) -> SampleRecords:
        rows = fetch_raw_rows(self.connection, select(table).where(condition))
        records = unpack_records([row[0] for row in rows], [row[3] for row in rows])
        return SampleRecords([row[1:3] for row in rows], *records)
