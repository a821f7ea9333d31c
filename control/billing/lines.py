"""The lines of a report: labelled rows of integers, which add up exactly in any grouping."""

import zlib
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
import numpy as np

from corepair.control.billing.intervals import (
    AmountArray,
    BoolArray,
    IntArray,
    factorize_values,
    sum_by_key,
)

LABELS = ("tenant", "vm", "host", "tier", "flavor", "size")
"""`size` is a pair of vCPUs and memory in MB."""

PARTS_PER_THREAD = 720_720
"""The fixed-point scale of a thread. Divisible by every VM count up to 16."""
PARTS_PER_CORE = PARTS_PER_THREAD * 840
"""The fixed-point scale of a core. Any thread count divides it into whole thread parts."""
OVERCOMMIT_SCALE = 1_080_000
"""The fixed-point scale of a physical core's share under overcommit."""


class Totals(NamedTuple):
    """Money is in millionths. Times are per VM, unless the field counts vCPUs.

    The field names are stored with closed periods.
    """

    billed_ms: int = 0
    unbilled_ms: int = 0
    """On a host, and started once, but in a state that is not billed."""
    vcpu_ms: int = 0
    unpriced_vcpu_ms: int = 0
    charged: int = 0
    core_parts_ms: int = 0
    physical_parts_ms: int = 0
    """In `PARTS_PER_CORE * OVERCOMMIT_SCALE` parts of a physical core."""
    stranded_parts_ms: int = 0
    running_ms: int = 0
    overcommitted_ms: int = 0
    """Running on cores that may be overcommitted."""
    shared_sibling_ms: int = 0
    """Running with no boundary, on cores that have siblings."""
    cpu_us: int = 0
    cpu_known_ms: int = 0
    wait_us: int = 0
    wanted_us: int = 0
    """CPU time and wait, where both are known."""
    wait_known_ms: int = 0
    forced_idle_us: int = 0
    forced_idle_known_ms: int = 0
    verified_ms: int = 0
    violated_ms: int = 0
    unprotected_ms: int = 0
    """Observed without isolation, when none was owed."""
    unobserved_ms: int = 0
    credit: int = 0
    estimated_ms: int = 0
    """On a host, in a state or at a size that Nova's records did not establish."""


@dataclass(frozen=True, slots=True)
class LabelColumn:
    """A dictionary-encoded column. Some of `values` may be unused."""

    codes: IntArray
    values: Sequence[Any]

    @classmethod
    def from_values(cls, values: Sequence[Hashable]) -> "LabelColumn":
        return cls(*factorize_values(values))

    def select_rows(self, rows: IntArray | BoolArray) -> "LabelColumn":
        return LabelColumn(self.codes[rows], self.values)

    def map_values(self, function: Callable[[Any], Hashable]) -> "LabelColumn":
        return LabelColumn.from_values([function(value) for value in self.values]).select_rows(
            self.codes
        )

    def is_in(self, values: Container[Any]) -> BoolArray:
        return np.array([value in values for value in self.values], bool)[self.codes]

    def compute_ranks(self) -> IntArray:
        """Return integers that sort in the same order as the rows' values."""
        used_codes, codes = np.unique(self.codes, return_inverse=True)
        values = LabelColumn(used_codes, self.values).to_list()
        return np.argsort(sorted(range(len(used_codes)), key=values.__getitem__))[codes]

    def to_list(self) -> list[Any]:
        return list(map(self.values.__getitem__, self.codes.tolist()))


def factorize_rows(*columns: IntArray) -> tuple[IntArray, IntArray]:
    """Return a code for each row of `columns`, and one representative row index per code."""
    keys = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        keys = keys * (column.max(initial=0) + 1) + column
        distinct, keys = np.unique(keys, return_inverse=True)
    representatives = np.empty(len(distinct), np.int64)
    representatives[keys] = np.arange(len(keys))
    return keys, representatives


@dataclass(frozen=True, slots=True)
class LineTable:
    labels: Mapping[str, LabelColumn]
    amounts: Mapping[str, AmountArray]
    """Keyed by the fields of `Totals`."""

    def __len__(self) -> int:
        return len(next(iter(self.amounts.values())))

    def select_rows(self, rows: IntArray | BoolArray) -> "LineTable":
        return LineTable(
            {key: label.select_rows(rows) for key, label in self.labels.items()},
            {key: amounts[rows] for key, amounts in self.amounts.items()},
        )

    def select_amounts(self, *fields: str) -> "LineTable":
        return LineTable(self.labels, {key: self.amounts[key] for key in fields})

    def negate_amounts(self) -> "LineTable":
        return LineTable(self.labels, {key: -amounts for key, amounts in self.amounts.items()})

    def group_by(self, *by: str) -> "LineTable":
        keys, representatives = factorize_rows(*(self.labels[key].codes for key in by))
        return LineTable(
            {key: self.labels[key].select_rows(representatives) for key in by},
            {
                key: sum_by_key(keys, amounts, len(representatives))
                for key, amounts in self.amounts.items()
            },
        )

    def to_sorted_rows(self) -> list[tuple[tuple[Any, ...], Totals]]:
        """Each line's labels and totals, sorted by the labels."""
        lines = self.select_rows(
            np.lexsort([label.compute_ranks() for label in self.labels.values()][::-1])
        )
        names = zip(*(label.to_list() for label in lines.labels.values()), strict=True)
        zeros, amounts = [0] * len(self), lines.amounts
        columns = (amounts[key].tolist() if key in amounts else zeros for key in Totals._fields)
        return list(zip(names, map(Totals._make, zip(*columns, strict=True)), strict=True))

    def compute_totals(self) -> Totals:
        keys = np.zeros(len(self), np.int64)
        return Totals(
            **{key: int(sum_by_key(keys, amounts, 1)[0]) for key, amounts in self.amounts.items()}
        )


def concatenate_lines(parts: Sequence[LineTable]) -> LineTable:
    if len(parts) == 1:
        return parts[0]
    return LineTable(
        {key: _concatenate_labels([part.labels[key] for part in parts]) for key in parts[0].labels},
        {key: np.concatenate([part.amounts[key] for part in parts]) for key in parts[0].amounts},
    )


def _concatenate_labels(labels: Sequence[LabelColumn]) -> LabelColumn:
    values = LabelColumn.from_values([value for label in labels for value in label.values])
    offsets = accumulate((len(label.values) for label in labels), initial=0)
    return values.select_rows(np.concatenate([label.codes + next(offsets) for label in labels]))


class _StoredLines(msgspec.Struct):
    version: int
    labels: dict[str, list[str | tuple[int, int]]]
    amounts: dict[str, list[int]]


def encode_lines(lines: LineTable) -> bytes:
    labels = {key: label.to_list() for key, label in lines.labels.items()}
    amounts = {key: column.tolist() for key, column in lines.amounts.items()}
    return zlib.compress(msgspec.json.encode(_StoredLines(1, labels, amounts)), 1)


def decode_lines(
    blobs: Sequence[bytes], labels: Sequence[str] = LABELS, fields: Sequence[str] = Totals._fields
) -> LineTable:
    parts = [msgspec.json.decode(zlib.decompress(blob), type=_StoredLines) for blob in blobs]
    if any(part.version != 1 for part in parts):
        raise RuntimeError("a closed period is in the format of a newer corepair; upgrade it")
    for part in parts:
        # A period that was closed before this field existed has no estimated time.
        part.amounts.setdefault("estimated_ms", [0] * len(part.amounts["charged"]))
    return LineTable(
        {
            key: LabelColumn.from_values([value for part in parts for value in part.labels[key]])
            for key in labels
        },
        {key: _to_amount_array([n for part in parts for n in part.amounts[key]]) for key in fields},
    )


def _to_amount_array(numbers: list[int]) -> AmountArray:
    return np.array(numbers, np.int64 if max(map(abs, numbers), default=0) < 2**62 else object)
