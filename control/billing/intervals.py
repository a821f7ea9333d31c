"""Exact, vectorized arithmetic on time intervals. Each interval belongs to an integer key."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
AmountArray = NDArray[Any]
"""int64, or Python integers (dtype object) where int64 could overflow."""

T = TypeVar("T", bound=Hashable)


def factorize_values(values: Sequence[T]) -> tuple[IntArray, list[T]]:
    """Return an integer code for each of `values`, and the distinct values indexed by code."""
    distinct = list(dict.fromkeys(values))
    code_by_value = dict(zip(distinct, range(len(distinct)), strict=True))
    return np.fromiter(map(code_by_value.__getitem__, values), np.int64, len(values)), distinct


def sum_by_key(keys: IntArray, amounts: AmountArray, count: int) -> AmountArray:
    """The sum for each key from 0 to `count`. Never overflows."""
    if amounts.dtype != object and np.abs(amounts).sum(dtype=float) > 2.0**62:
        amounts = amounts.astype(object)
    totals = np.zeros(count, amounts.dtype)
    np.add.at(totals, keys, amounts)
    return totals


class Intervals(NamedTuple):
    key: IntArray
    start: IntArray
    end: IntArray

    def select_rows(self, rows: IntArray | BoolArray) -> "Intervals":
        return Intervals(self.key[rows], self.start[rows], self.end[rows])

    @property
    def length(self) -> IntArray:
        return self.end - self.start


class _KeyedTimeAxis:
    """Maps each key's time range to a disjoint range, so one sort or search covers all keys."""

    def __init__(self, intervals: Intervals) -> None:
        self.low = int(intervals.start.min()) if len(intervals.key) else 0
        self.high = int(intervals.end.max(initial=self.low))
        self.stride = self.high - self.low + 1

    def project_intervals(self, intervals: Intervals) -> tuple[IntArray, IntArray]:
        base = intervals.key * self.stride - self.low
        start, end = (np.clip(times, self.low, self.high) for times in intervals[1:])
        return base + start, base + end


def find_overlaps(
    intervals: Intervals, disjoint: Intervals
) -> tuple[IntArray, IntArray, IntArray, IntArray]:
    """Return each same-key overlap's indexes in `intervals` and `disjoint`, its start and its end.

    No two intervals of `disjoint` may overlap within a key.
    """
    axis = _KeyedTimeAxis(intervals)
    starts, ends = axis.project_intervals(disjoint)
    order = np.flatnonzero(starts < ends)
    order = order[np.argsort(starts[order], kind="stable")]
    lows, highs = axis.project_intervals(intervals)
    first = np.searchsorted(ends[order], lows, "right")
    counts = np.searchsorted(starts[order], highs, "left") - first
    counts = np.where(lows < highs, counts, 0)
    left = np.repeat(np.arange(len(counts)), counts)
    right = order[np.arange(len(left)) + np.repeat(first - (np.cumsum(counts) - counts), counts)]
    start = np.maximum(intervals.start[left], disjoint.start[right])
    return left, right, start, np.minimum(intervals.end[left], disjoint.end[right])


def trim_overlaps(intervals: Intervals, order: IntArray | None = None) -> Intervals:
    """Trim from each interval the part that preceding intervals of its key cover, possibly all.

    `order` must sort by key, and the covered part of each interval must be a prefix of it.
    It defaults to the order of start times.
    """
    starts, ends = _KeyedTimeAxis(intervals).project_intervals(intervals)
    if order is None:
        order = np.argsort(starts, kind="stable")
    covered_until = np.zeros_like(starts)
    covered_until[order[1:]] = np.maximum.accumulate(ends[order])[:-1]
    covered = np.clip(covered_until, starts, ends) - starts
    return Intervals(intervals.key, intervals.start + covered, intervals.end)


class Timeline:
    """Splits each key's time into steps, wherever one of its intervals starts or ends."""

    def __init__(self, intervals: Intervals) -> None:
        self._axis = axis = _KeyedTimeAxis(intervals)
        self._points, point_indexes = np.unique(
            np.concatenate(axis.project_intervals(intervals)), return_inverse=True
        )
        self._first, self._last = np.split(point_indexes, 2)
        key, start = np.divmod(self._points, axis.stride)
        length = np.diff(self._points, append=self._points[-1:])
        length[:-1][key[1:] != key[:-1]] = 0
        self.steps = Intervals(key, start + axis.low, start + axis.low + length)

    def sum_per_step(self, values: IntArray) -> IntArray:
        """For each step, the sum of the values of the intervals that cover it."""
        changes = np.zeros(len(self._points), np.int64)
        np.add.at(changes, self._first, values)
        np.subtract.at(changes, self._last, values)
        return np.cumsum(changes)

    def integrate_rates(self, rates: IntArray, intervals: Intervals) -> IntArray:
        """The steps' rates times their lengths, over intervals made of whole steps."""
        amounts = rates * self.steps.length
        # The prefix sums may overflow int64; their differences remain correct.
        prefix_sums = np.cumsum(amounts) - amounts
        first, last = (
            np.searchsorted(self._points, positions)
            for positions in self._axis.project_intervals(intervals)
        )
        return np.asarray(prefix_sums[last] - prefix_sums[first], np.int64)
