"""Reads closed periods: their frozen lines, and the adjustments that late data makes to them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from sqlalchemy import Connection, select

from corepair.control.billing.figures import ADJUSTED_FIELDS, build_adjustment
from corepair.control.billing.lines import LineTable, concatenate_lines, decode_lines
from corepair.control.billing.metering import compute_period_lines
from corepair.control.billing.money import BillingTerms
from corepair.control.billing.times import Period, format_time
from corepair.control.db.tables.billing import carried_lines, closed_lines, closed_periods
from corepair.reports.statement import Adjustment, ClosedPeriod

_ADJUSTMENT_LABELS = ("tenant", "vm")


@dataclass(frozen=True, slots=True)
class ClosedPeriodRecord:
    period: Period
    closed_at: int
    terms: BillingTerms

    @property
    def summary(self) -> ClosedPeriod:
        return ClosedPeriod(*map(format_time, (self.period.start, self.period.end, self.closed_at)))


def load_closed_periods(connection: Connection) -> list[ClosedPeriodRecord]:
    rows = connection.execute(select(closed_periods).order_by(closed_periods.c.start))
    return [
        ClosedPeriodRecord(
            Period(start, end), closed_at, msgspec.json.decode(terms, type=BillingTerms)
        )
        for start, end, closed_at, terms in rows
    ]


def load_closed_lines(
    connection: Connection, closed: ClosedPeriodRecord, tenant: str | None
) -> LineTable:
    query = select(closed_lines.c.lines).where(closed_lines.c.start == closed.period.start)
    if tenant is not None:
        query = query.where(closed_lines.c.tenant == tenant)
    return decode_lines(connection.scalars(query).all())


def _load_carried_lines(
    connection: Connection, starts: Sequence[int], tenant: str | None
) -> dict[tuple[int, int], LineTable]:
    """Return lines carried from or to the periods at `starts`, by source and target start."""
    row = carried_lines.c
    query = select(row.start, row.carried_to, row.lines).order_by(row.start, row.carried_to)
    query = query.where(row.start.in_(starts) | row.carried_to.in_(starts))
    if tenant is not None:
        query = query.where(row.tenant == tenant)
    blobs = defaultdict(list)
    for start, carried_to, blob in connection.execute(query):
        blobs[start, carried_to].append(blob)
    return {
        key: decode_lines(period_blobs, _ADJUSTMENT_LABELS, ADJUSTED_FIELDS)
        for key, period_blobs in blobs.items()
    }


def compute_outstanding_lines(
    connection: Connection, closed: ClosedPeriodRecord, frozen: LineTable, tenant: str | None
) -> LineTable:
    """Return the period's current lines minus its frozen lines and those already carried."""
    start = closed.period.start
    carried = [
        lines
        for key, lines in _load_carried_lines(connection, [start], tenant).items()
        if key[0] == start
    ]
    current = compute_period_lines(connection, closed.period, closed.terms, tenant)
    parts = [
        current.select_amounts(*ADJUSTED_FIELDS),
        *(lines.select_amounts(*ADJUSTED_FIELDS).negate_amounts() for lines in (frozen, *carried)),
    ]
    labelled_parts = [
        LineTable({key: part.labels[key] for key in _ADJUSTMENT_LABELS}, part.amounts)
        for part in parts
    ]
    change = concatenate_lines(labelled_parts).group_by(*_ADJUSTMENT_LABELS)
    return change.select_rows(np.any([amounts != 0 for amounts in change.amounts.values()], axis=0))


def iter_adjustments(
    connection: Connection,
    closed_records: Sequence[ClosedPeriodRecord],
    frozen: Sequence[LineTable],
    tenant: str | None,
) -> Iterator[Adjustment]:
    """Yield the adjustments to `closed_records`, and those carried into them."""
    if not closed_records:
        return
    periods = {record.period.start: record.period for record in load_closed_periods(connection)}
    carried = _load_carried_lines(
        connection, [record.period.start for record in closed_records], tenant
    )
    changes: list[tuple[Period, str | None, LineTable]] = [
        (periods[start], format_time(target_start), lines)
        for (start, target_start), lines in carried.items()
    ]
    for closed, lines in zip(closed_records, frozen, strict=True):
        changes.append(
            (closed.period, None, compute_outstanding_lines(connection, closed, lines, tenant))
        )
    for period, carried_to, lines in changes:
        for (tenant_name, vm), totals in lines.to_sorted_rows():
            yield build_adjustment(period, carried_to, tenant_name, vm, totals)
