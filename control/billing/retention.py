"""Deletes old hourly records. The daily records keep their counters and state changes."""

from collections.abc import Iterator
from datetime import tzinfo

from sqlalchemy import Connection, func, select

from corepair.control.billing.ingest import MAX_AGE_MS
from corepair.control.billing.metering import iter_usage_batches
from corepair.control.billing.queries import build_key_condition, fetch_raw_rows
from corepair.control.billing.sample_matching import RollupKey, SampleMatcher
from corepair.control.billing.spans import lock_billing, update_spans
from corepair.control.billing.times import DAY_MS, Period, get_enclosing_month
from corepair.control.db.database import KEYS_PER_QUERY, Database
from corepair.control.db.tables.billing import billing_state, sample_days

HOURLY_RETENTION_MS = MAX_AGE_MS + 10 * DAY_MS
"""Exceeds `MAX_AGE_MS`, so no sample can arrive for an expired day."""


def expire_oldest_day(database: Database, now_ms: int, zone: tzinfo) -> bool:
    """Return whether a day was due. Safe to run concurrently and to interrupt."""
    start = sample_days.c.start
    with database.read() as connection:
        expired_until = connection.scalar(select(billing_state.c.expired_until)) or 0
        day_start = connection.scalar(select(func.min(start)).where(start >= expired_until))
    if day_start is None or day_start + DAY_MS > now_ms - HOURLY_RETENTION_MS:
        return False
    day = Period(day_start, day_start + DAY_MS)
    update_spans(database)
    with database.read() as connection:
        expirable_keys = list(_find_expirable_rows(connection, day, zone))
    for offset in range(0, len(expirable_keys), KEYS_PER_QUERY):
        with database.write() as connection:
            condition = build_key_condition(
                connection, sample_days, expirable_keys[offset : offset + KEYS_PER_QUERY]
            )
            connection.execute(sample_days.delete().where(condition))
    with database.write() as connection:
        lock_billing(connection)
        connection.execute(billing_state.update().values(expired_until=day.end))
    return True


def _find_expirable_rows(connection: Connection, day: Period, zone: tzinfo) -> Iterator[RollupKey]:
    """Exclude the days that a month boundary or a VM change splits, as totals need their hours."""
    if get_enclosing_month(day.start, zone).contains(day):
        batches = iter_usage_batches(connection, day)
        required_keys = {
            key for batch in batches for key in SampleMatcher(*batch).list_split_days()
        }
        stored = select(*sample_days.primary_key).where(sample_days.c.start == day.start)
        yield from (key for key in fetch_raw_rows(connection, stored) if key not in required_keys)
