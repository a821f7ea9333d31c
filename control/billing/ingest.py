"""Stores the agents' samples, each exactly once."""

from collections.abc import Mapping, Sequence

import msgspec
from sqlalchemy import Connection, bindparam, select

from corepair.agents.protocol import Sample, SampleDelivery
from corepair.control.billing.queries import build_upsert
from corepair.control.billing.records import (
    START,
    SampleRecord,
    merge_adjacent_records,
    split_sample_by_hour,
)
from corepair.control.billing.streams import SKEW_TOLERANCE_MS, Stream
from corepair.control.billing.times import DAY_MS, HOUR_MS
from corepair.control.db.tables.billing import OPEN_END_MS, recent_samples
from corepair.placement.errors import InputError
from corepair.placement.validation import MAX_VCPUS, validate_name

MAX_AGE_MS = 90 * DAY_MS
"""Older samples are dropped, because their stream's deduplication state may have expired."""
MAX_STREAMS = 1_000
MAX_SAMPLE_SECONDS = 86_400
_MAX_TIME_SECONDS = 10**11

_STREAMS_DECODER = msgspec.msgpack.Decoder(dict[str, Stream])
decode_recent_records = msgspec.msgpack.Decoder(dict[str, list[SampleRecord]]).decode

_columns = recent_samples.c
_SELECT_FOR_UPDATE = (
    select(_columns.streams, _columns.records)
    .where(_columns.host == bindparam("name"))
    .with_for_update()
)
UPDATE_RECENT_SAMPLES = recent_samples.update().where(_columns.host == bindparam("name"))


def ingest_samples(connection: Connection, host: str, delivery: SampleDelivery, now_ms: int) -> int:
    """Store the batches that are new, in a write transaction, and return their samples' count."""
    _validate_delivery(delivery)
    if not delivery.batches:
        return 0
    stored_streams, stored_records = _lock_host_row(connection, host)
    streams = _STREAMS_DECODER.decode(stored_streams)
    stream = streams.setdefault(delivery.batches[0].stream, Stream())
    new_batches = [batch for batch in delivery.batches if stream.accept_sequence(batch.sequence)]
    if not new_batches:
        return 0
    stream.update_clock_offset(round(delivery.sent_at * 1000), now_ms)

    records, updated_vms, count = decode_recent_records(stored_records), set(), 0
    max_end = now_ms + SKEW_TOLERANCE_MS
    for batch in new_batches:
        for sample in batch.samples:
            start = round(sample.start * 1000) + stream.offset_ms
            end = min(round(sample.end * 1000) + stream.offset_ms, max_end)
            if now_ms - MAX_AGE_MS <= start < end:
                records.setdefault(sample.vm, []).extend(split_sample_by_hour(sample, start, end))
                updated_vms.add(sample.vm)
                count += 1
    for vm in updated_vms:
        records[vm] = merge_adjacent_records(records[vm], HOUR_MS)
    newest_streams = sorted(streams.items(), key=lambda item: item[1].heard_at)[-MAX_STREAMS:]
    streams = {
        name: entry for name, entry in newest_streams if entry.heard_at >= now_ms - MAX_AGE_MS
    }
    row = {
        "name": host,
        "streams": msgspec.msgpack.encode(streams),
        **encode_recent_columns(records),
    }
    connection.execute(UPDATE_RECENT_SAMPLES, row)
    return count


def encode_recent_columns(records: Mapping[str, Sequence[SampleRecord]]) -> dict[str, object]:
    oldest = min((vm_records[0][START] for vm_records in records.values()), default=OPEN_END_MS)
    return {"records": msgspec.msgpack.encode(records), "oldest": oldest}


def _lock_host_row(connection: Connection, host: str) -> tuple[bytes, bytes]:
    row = connection.execute(_SELECT_FOR_UPDATE, {"name": host}).first()
    if row is None:
        empty = {"host": host, "streams": msgspec.msgpack.encode({}), **encode_recent_columns({})}
        connection.execute(build_upsert(connection, recent_samples).on_conflict_do_nothing(), empty)
        row = connection.execute(_SELECT_FOR_UPDATE, {"name": host}).one()
    return row.streams, row.records


def _validate_delivery(delivery: SampleDelivery) -> None:
    if not 0 <= delivery.sent_at <= _MAX_TIME_SECONDS:
        raise InputError(f"sent_at must be seconds since 1970, not {delivery.sent_at}")
    for batch in delivery.batches:
        validate_name("stream", batch.stream)
        if batch.stream != delivery.batches[0].stream:
            raise InputError("a delivery holds batches of two streams; send each stream separately")
        if not 0 <= batch.sequence < 2**62:
            raise InputError(f"sequence must be a count, not {batch.sequence}")
        for sample in batch.samples:
            validate_name("vm", sample.vm)
            if reason := _get_sample_error(sample):
                raise InputError(f"batch {batch.sequence}: the sample of {sample.vm} {reason}")


def _get_sample_error(sample: Sample) -> str | None:
    if not 0 <= sample.start <= sample.end <= _MAX_TIME_SECONDS:
        return f"cannot run from {sample.start} to {sample.end}"
    if sample.end - sample.start > MAX_SAMPLE_SECONDS:
        return f"is longer than {MAX_SAMPLE_SECONDS} s"
    max_ns = (sample.end - sample.start + 1) * MAX_VCPUS * 1e9
    for count in (sample.cpu_ns, sample.wait_ns, sample.forced_idle_ns):
        if count is not None and not 0 <= count <= max_ns:
            return f"counts {count} ns, which no VM can add in that time"
    return None
