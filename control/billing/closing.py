"""Closes a period: freezes its lines and terms, and carries earlier adjustments to it."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from sqlalchemy import Connection

from corepair.control.billing.lines import LABELS, LineTable, encode_lines
from corepair.control.billing.metering import compute_period_lines
from corepair.control.billing.periods import (
    ClosedPeriodRecord,
    compute_outstanding_lines,
    load_closed_lines,
    load_closed_periods,
)
from corepair.control.billing.settings import BillingSettings
from corepair.control.billing.spans import lock_billing, update_spans
from corepair.control.billing.times import DAY_MS, Period
from corepair.control.db.database import insert_rows
from corepair.control.db.tables import to_ms
from corepair.control.db.tables.billing import carried_lines, closed_lines, closed_periods
from corepair.control.errors import Problem
from corepair.control.service import Service
from corepair.control.state.audit import write_audit_entry

MAX_CARRY_AGE_MS = 90 * DAY_MS
"""Adjustments are carried from the periods that ended at most this long before one starts."""


def close_period(service: Service, period: Period, actor: str) -> tuple[ClosedPeriodRecord, bool]:
    """Return the record, and whether this call created it. Idempotent for the same `period`."""
    terms = service.get_settings(BillingSettings).terms
    closed = ClosedPeriodRecord(period, to_ms(service.store.clock()), terms)
    if period.end > closed.closed_at:
        raise Problem("period_not_over", f"{period} has not ended, so it cannot be closed yet")
    update_spans(service.database)
    # Metering holds no lock, and is retried if another period was closed concurrently.
    while True:
        with service.database.read() as connection:
            closed_records = load_closed_periods(connection)
            for other in closed_records:
                if other.period == period:
                    return other, False
                if other.period.overlaps(period):
                    raise Problem("period_overlaps", f"{period} overlaps the closed {other.period}")
            lines = compute_period_lines(connection, period, terms, None).group_by(*LABELS)
            rows = list(_iter_tenant_rows(lines, start=period.start))
            carried = [
                row
                for other in closed_records
                for row in _iter_carried_rows(connection, other, closed)
            ]
        with service.database.write() as connection:
            lock_billing(connection)
            if load_closed_periods(connection) != closed_records:
                continue
            row = {"start": period.start, "end": period.end, "closed_at": closed.closed_at}
            stored_terms = msgspec.json.encode(terms).decode()
            connection.execute(closed_periods.insert(), row | {"terms": stored_terms})
            insert_rows(connection, closed_lines, rows)
            insert_rows(connection, carried_lines, carried)
            write_audit_entry(connection, actor, "period.close", str(period))
        return closed, True


def _iter_carried_rows(
    connection: Connection, earlier: ClosedPeriodRecord, target: ClosedPeriodRecord
) -> Iterator[dict[str, Any]]:
    is_recent = 0 <= target.period.start - earlier.period.end <= MAX_CARRY_AGE_MS
    if is_recent and earlier.terms.currency == target.terms.currency:
        lines = compute_outstanding_lines(
            connection, earlier, load_closed_lines(connection, earlier, None), None
        )
        yield from _iter_tenant_rows(
            lines, start=earlier.period.start, carried_to=target.period.start
        )


def _iter_tenant_rows(lines: LineTable, **key: int) -> Iterator[dict[str, Any]]:
    """`lines` must be grouped by tenant first, so that each tenant's rows are contiguous."""
    tenants = lines.labels["tenant"]
    codes, first_rows = np.unique(tenants.codes, return_index=True)
    for code, rows in zip(codes, np.split(np.arange(len(lines)), first_rows)[1:], strict=True):
        yield key | {
            "tenant": tenants.values[code],
            "lines": encode_lines(lines.select_rows(rows)),
        }
