"""Reads the operator's issued bill from a CSV file or a workbook."""

from dataclasses import dataclass
from datetime import date, tzinfo
from decimal import Decimal

from corepair.control.billing.dates import parse_time
from corepair.control.billing.times import HOUR_MS, Period
from corepair.formats.tables import Row, TableFile, TableSchema
from corepair.placement.errors import InputError

MAX_QUANTITY = 10**15
TOTAL_ROW_NAME = "total"
"""A row with this name is a total and is ignored, unless a VM has the name."""

_ID_HEADINGS = ("server", "instance", "vm id", "server id", "instance id", "resource id", "uuid")
_COLUMNS = {
    "tenant": ("project", "tenant id", "project id", "customer"),
    "hours": ("billed hours",),
    "vcpu_hours": (),
    "start": ("from", "begin", "started at"),
    "end": ("to", "until", "ended at"),
    "vcpus": ("vcpu", "cpus"),
    "memory_mb": ("ram mb", "memory mib"),
    "flavor": ("flavour",),
    "tier": (),
    "amount": ("charged", "charge"),
}
# An id column takes precedence over a name column, which is then only a display name.
_SCHEMAS = [
    TableSchema({"vm": names, **_COLUMNS}, required=("vm", quantity))
    for names in (_ID_HEADINGS, ("name", "vm name"))
    for quantity in ("hours", "vcpu_hours", "start")
]


@dataclass(frozen=True, slots=True)
class BilledItem:
    """One line of a bill. It has `hours`, `vcpu_hours` or both. None is not compared."""

    vm: str
    hours: float | None
    tenant: str | None = None
    vcpu_hours: float | None = None
    vcpus: int | None = None
    memory_mb: int | None = None
    flavor: str | None = None
    tier: str | None = None
    amount: Decimal | None = None


def read_bill(data: bytes, source: str, period: Period, zone: tzinfo) -> list[BilledItem]:
    """Rows whose dates lie outside `period` are skipped."""
    file = TableFile(data, source)
    table = next(
        (candidate for schema in _SCHEMAS if (candidate := file.find_table(schema)) is not None),
        None,
    )
    if table is None:
        raise InputError(f"{source}: has no header row with vm, and hours, vcpu_hours or start")
    return [item for row in table if (item := _parse_item(row, period, zone))]


def _parse_item(row: Row, period: Period, zone: tzinfo) -> BilledItem | None:
    vm = row.require_value(row.get_string, "vm")
    start, end = _read_time(row, "start", zone), _read_time(row, "end", zone)
    if start is not None and end is not None and end < start:
        raise row.make_error("end is before start")
    if (start is not None and start >= period.end) or (end is not None and end <= period.start):
        return None
    hours, vcpu_hours = _read_quantity(row, "hours"), _read_quantity(row, "vcpu_hours")
    vcpus = row.get_integer("vcpus")
    if hours is None and vcpu_hours is None:
        if start is None and vm.casefold() == TOTAL_ROW_NAME:
            return None
        if start is None:
            raise row.make_error("gives no hours, vcpu_hours or start")
        clipped_end = period.end if end is None else min(end, period.end)
        hours = Decimal(clipped_end - max(start, period.start)) / HOUR_MS
    elif hours is None and vcpu_hours is not None and vcpus:
        hours = vcpu_hours / vcpus
    return BilledItem(
        vm=vm,
        hours=None if hours is None else float(hours),
        tenant=row.get_string("tenant"),
        vcpu_hours=None if vcpu_hours is None else float(vcpu_hours),
        vcpus=vcpus,
        memory_mb=row.get_integer("memory_mb"),
        flavor=row.get_string("flavor"),
        tier=row.get_string("tier"),
        amount=_read_quantity(row, "amount"),
    )


def _read_quantity(row: Row, column: str) -> Decimal | None:
    value = row.get_decimal(column)
    if value is not None and value.copy_abs() > MAX_QUANTITY:
        raise row.make_error(f"{column} is above the limit of {MAX_QUANTITY:,}")
    return value


def _read_time(row: Row, column: str, zone: tzinfo) -> int | None:
    value = row.get_raw_value(column)
    if value is None:
        return None
    try:
        return parse_time(
            value.isoformat() if isinstance(value, date) else str(value), column, zone
        )
    except InputError as error:
        raise row.make_error(str(error)) from None
