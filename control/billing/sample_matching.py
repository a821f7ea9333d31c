"""Matches samples to usage. They count only while the ledger has their VM running on their host."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from corepair.control.billing.intervals import IntArray, Intervals, find_overlaps, sum_by_key
from corepair.control.billing.lines import factorize_rows
from corepair.control.billing.records import END, START
from corepair.control.billing.times import DAY_MS, Period
from corepair.control.billing.usage import UsageSegments

HostVMKey = tuple[str, str]
"""A host, and the id of a VM on it."""
RollupKey = tuple[int, str, str]
"""The start of a day or month, a host and a VM id: the key of a row of rolled-up samples."""


class SampleRecords(NamedTuple):
    keys: Sequence[HostVMKey]
    records: IntArray
    key_index: IntArray
    """For each record, an index into `keys`."""


class SampleArchive(Protocol):
    """The stored samples. No method returns a record twice."""

    def read_recent(self, keys: Sequence[HostVMKey], period: Period) -> SampleRecords:
        """Return hourly records that are not rolled up yet. May return a superset."""

    def read_daily(self, keys: Sequence[HostVMKey], period: Period) -> SampleRecords:
        """Return rolled-up daily records. May return a superset."""

    def read_hourly(self, days: Sequence[RollupKey]) -> SampleRecords:
        """Return the rolled-up hourly records of `days` that have not expired."""


class MatchedSamples(NamedTuple):
    """One element for each overlap of a record with a running segment."""

    segment: IntArray
    records: IntArray
    start: IntArray
    end: IntArray


class _KeyedRecords(NamedTuple):
    spans: Intervals
    """Keyed by the index of the `HostVMKey`, or by -1 if it was not requested."""
    rows: IntArray
    day: IntArray
    """An id for each pair of day and `HostVMKey`, or -1."""


class SampleMatcher:
    """Uses daily records, and reads hourly ones only where a segment boundary splits one."""

    def __init__(self, usage: UsageSegments, archive: SampleArchive) -> None:
        self._archive = archive
        self._segments = segments = np.flatnonzero(usage.running)
        hosts, vms = (
            usage.labels["host"].select_rows(segments),
            usage.labels["vm_id"].select_rows(segments),
        )
        keys, representatives = factorize_rows(hosts.codes, vms.codes)
        names = (
            hosts.select_rows(representatives).to_list(),
            vms.select_rows(representatives).to_list(),
        )
        self._keys: list[HostVMKey] = list(zip(*names, strict=True))
        self._index_by_key = {key: index for index, key in enumerate(self._keys)}
        self._running = Intervals(keys, usage.start[segments], usage.end[segments])
        last = int(usage.end.max(initial=0))
        self._period = Period(int(usage.start.min(initial=last)), last)
        self._days = days = self._index_records(archive.read_daily(self._keys, self._period))
        self._overlaps = row, _, start, end = find_overlaps(days.spans, self._running)
        self._split_days = np.unique(days.day[row[end - start < days.spans.length[row]]])

    def list_split_days(self) -> list[RollupKey]:
        """Return the days whose hourly records are needed."""
        days = (divmod(day_id, len(self._keys)) for day_id in self._split_days.tolist())
        return [(day * DAY_MS, *self._keys[key_index]) for day, key_index in days]

    def match_samples(self) -> MatchedSamples:
        days, hours = (
            self._days,
            self._index_records(self._archive.read_hourly(self.list_split_days())),
        )
        by_hour = self._split_days[
            self._sum_split_day_coverage(hours) == self._sum_split_day_coverage(days)
        ]
        row, segment, start, end = self._overlaps
        use_daily = ~np.isin(days.day[row], by_hour)
        parts = [(segment[use_daily], days.rows[row[use_daily]], start[use_daily], end[use_daily])]
        recent = self._index_records(self._archive.read_recent(self._keys, self._period))
        for records, used in ((hours, np.isin(hours.day, by_hour)), (recent, recent.day >= 0)):
            row, segment, start, end = find_overlaps(records.spans.select_rows(used), self._running)
            parts.append((segment, records.rows[used][row], start, end))
        segment, rows, start, end = (np.concatenate(column) for column in zip(*parts, strict=True))
        return MatchedSamples(self._segments[segment], rows, start, end)

    def _index_records(self, samples: SampleRecords) -> _KeyedRecords:
        rows = samples.records
        key = np.array(
            [self._index_by_key.get(sample_key, -1) for sample_key in samples.keys], np.int64
        )[samples.key_index]
        day = np.where(key < 0, -1, rows[:, START] // DAY_MS * len(self._keys) + key)
        return _KeyedRecords(Intervals(key, rows[:, START], rows[:, END]), rows, day)

    def _sum_split_day_coverage(self, records: _KeyedRecords) -> IntArray:
        """Return the milliseconds of each split day that `records` cover."""
        is_split = np.isin(records.day, self._split_days)
        index = np.searchsorted(self._split_days, records.day[is_split])
        return sum_by_key(index, records.spans.length[is_split], len(self._split_days))
