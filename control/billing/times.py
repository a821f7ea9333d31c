"""Periods. Times are milliseconds since 1970."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from corepair.control.billing.dates import is_month, parse_time
from corepair.control.db.tables import from_ms, to_ms
from corepair.placement.errors import InputError

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS


@dataclass(frozen=True, slots=True, order=True)
class Period:
    """From `start` up to, but not including, `end`."""

    start: int
    end: int

    def __str__(self) -> str:
        return f"{format_time(self.start)} to {format_time(self.end)}"

    def overlaps(self, other: "Period") -> bool:
        return self.start < other.end and other.start < self.end

    def contains(self, other: "Period") -> bool:
        return self.start <= other.start and other.end <= self.end


def format_time(time: int) -> str:
    precision = "milliseconds" if time % 1000 else "seconds"
    return from_ms(time).isoformat(timespec=precision).replace("+00:00", "Z")


def parse_zone(name: str) -> tzinfo:
    if name.upper() == "UTC":
        return UTC
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(
            f"unknown time zone {name[:100]!r}; give a name such as UTC or Europe/Paris"
        ) from None


def get_enclosing_month(time: int, zone: tzinfo = UTC) -> Period:
    local = from_ms(time).astimezone(zone)
    first = datetime(local.year, local.month, 1, tzinfo=zone)
    following = (first + timedelta(days=31)).replace(day=1)
    return Period(to_ms(first), to_ms(following))


def parse_period(start: str | None, end: str | None, zone: tzinfo, now: int | None) -> Period:
    """`start` defaults to the start of the month in which the period ends.

    `end` defaults to the end of the month if `start` is a month such as 2026-03, else to `now`.
    """
    last = parse_time(end, "end", zone) if end else None
    if not start:
        month = get_enclosing_month(_require_now(now) if last is None else last - 1, zone)
        return Period(month.start, month.end if last is None else last)
    first = parse_time(start, "start", zone)
    if last is None:
        last = get_enclosing_month(first, zone).end if is_month(start) else _require_now(now)
    if last <= first:
        raise InputError(
            f"the period must end after it starts, not run from {Period(first, last)}; "
            "the end is not included"
        )
    return Period(first, last)


def _require_now(now: int | None) -> int:
    if now is None:
        raise InputError("the period needs an end, unless its start is a month such as 2026-03")
    return now
