"""The storage format of samples: each record covers one VM for one interval in one state.

Adjacent records with the same state are merged within an hour or a day. The result is independent
of arrival order, and merging preserves time and counters.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from corepair.agents.protocol import Sample
from corepair.control.billing.intervals import IntArray
from corepair.control.billing.times import HOUR_MS
from corepair.placement.model import BOUNDARY_STRENGTH

SampleRecord = tuple[int, int, int, int, int, int]
START, END, STATE, CPU_US, WAIT_US, FORCED_IDLE_US = range(6)
FIELD_COUNT = 6

ENFORCED_STRENGTH_MASK = 0b11
"""The state bits that hold the strength of the enforced boundary."""
PAIRED, HAS_CPU, HAS_WAIT, HAS_FORCED_IDLE = 4, 8, 16, 32

# A start is stored as an offset from its row's start, and an end as a duration. Blobs are not
# compressed: counters compress poorly, and decompression would be the slowest step of a report.
_STORED_DTYPE = np.dtype("<u4, <u4, u1, <i8, <i8, <i8")


def split_sample_by_hour(sample: Sample, start: int, end: int) -> Iterator[SampleRecord]:
    """Prorate the counters of `sample` by hour. `start` and `end` are on the service's clock."""
    state = 0
    if sample.isolation == "enforced" and sample.boundary is not None:
        state = BOUNDARY_STRENGTH[sample.boundary] | PAIRED * sample.paired
    state |= HAS_CPU * (sample.cpu_ns is not None)
    state |= HAS_WAIT * (sample.cpu_ns is not None and sample.wait_ns is not None)
    state |= HAS_FORCED_IDLE * (sample.forced_idle_ns is not None)
    cpu = ((sample.cpu_ns or 0) + 500) // 1000
    wait = ((sample.wait_ns or 0) + 500) // 1000 if state & HAS_WAIT else 0
    idle = ((sample.forced_idle_ns or 0) + 500) // 1000
    while (hour_end := (start // HOUR_MS + 1) * HOUR_MS) < end:
        hour_cpu, hour_wait, hour_idle = (
            count * (hour_end - start) // (end - start) for count in (cpu, wait, idle)
        )
        yield start, hour_end, state, hour_cpu, hour_wait, hour_idle
        start, cpu, wait, idle = hour_end, cpu - hour_cpu, wait - hour_wait, idle - hour_idle
    yield start, end, state, cpu, wait, idle


def merge_adjacent_records(records: Iterable[SampleRecord], bucket_ms: int) -> list[SampleRecord]:
    result: list[SampleRecord] = []
    for record in sorted(records):
        start, end, state, cpu, wait, idle = record
        if result and start % bucket_ms and result[-1][END] == start and result[-1][STATE] == state:
            last = result[-1]
            result[-1] = (last[0], end, state, last[3] + cpu, last[4] + wait, last[5] + idle)
        else:
            result.append(record)
    return result


def pack_records(since: int | IntArray, records: Sequence[SampleRecord] | IntArray) -> bytes:
    """`since` is the start of the day or month that contains `records`."""
    start, end, *other_columns = np.asarray(records, np.int64).T
    return np.rec.fromarrays(
        [start - since, end - start, *other_columns], dtype=_STORED_DTYPE
    ).tobytes()


def unpack_records(since: Sequence[int], blobs: Sequence[bytes]) -> tuple[IntArray, IntArray]:
    """Return the records of all `blobs`, one per row, and the blob index of each."""
    counts = np.fromiter(map(len, blobs), np.int64, len(blobs)) // _STORED_DTYPE.itemsize
    rows = structured_to_unstructured(
        np.frombuffer(b"".join(blobs), _STORED_DTYPE), np.dtype(np.int64)
    )
    rows[:, START] += np.repeat(np.array(since, np.int64), counts)
    rows[:, END] += rows[:, START]
    return rows, np.repeat(np.arange(len(blobs)), counts)
