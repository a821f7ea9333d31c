"""Parses dates and times, and rejects any text that has more than one interpretation."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone, tzinfo

from corepair.control.db.tables import to_ms
from corepair.placement.errors import InputError

_MAX_DATETIME = datetime.fromisoformat("9999-01-01T00:00Z")
"""Later times, such as 9999-12-31 for an open end, are clamped to this."""

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    month_text: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for month_text in (name, name[:3], name[:4], str(number), f"{number:02}")
}
_COMPACT_DATE = re.compile(r"^(\d{4})(\d\d)(\d\d)(?!\d)")
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(\d{1,4}|[a-z]+)(?:st|nd|rd|th)?[-/., ]+(\d{1,4}|[a-z]+)(?:st|nd|rd|th)?(?![\d:])"
    r"(?:[-/., ]+(\d{1,4})(?![\d:]))?(.*)",
    re.ASCII,
)
# A space for a sign is a + that was not escaped in a URL.
_TIME_OF_DAY = re.compile(
    r"(?:[t, ]+(?P<hour>\d\d|\d(?=:| ?[ap]m))"
    r"(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)? ?(?P<half>[ap]m)?)?"
    r" ?(?P<utc>z|utc|gmt)?(?:(?P<sign>[-+ ])(?P<hours>\d\d)(?::?(?P<minutes>[0-5]\d))?)?",
    re.ASCII,
)


def parse_time(text: str, key: str, zone: tzinfo) -> int:
    """Return Unix milliseconds. `zone` applies if `text` has no offset; `key` labels errors."""
    subject = f"{key} {text.strip()[:60]!r}"
    try:
        *parts, time_text = _split_date(text)
        days = _find_candidate_dates(list(filter(None, parts)))
        if len(days) > 1 or not any(len(part) == 4 and part.isdigit() for part in parts):
            raise InputError(
                f"{subject} is ambiguous, since day, month and year are written in several orders; "
                "write it as 2026-03-04 or 4 Mar 2026"
            )
        (day,) = days
        timestamp = datetime.combine(day, _parse_time_of_day(time_text))
    except InputError:
        raise
    except ValueError:
        raise InputError(
            f"{subject} is not a date; write it as 2026-03-04 or 2026-03-04T12:30:00Z"
        ) from None
    if timestamp.year < 1970:
        raise InputError(f"{subject} is before 1970")
    if timestamp.year >= _MAX_DATETIME.year:
        return to_ms(_MAX_DATETIME)
    if timestamp.tzinfo is not None:
        return to_ms(timestamp)
    fold_0, fold_1 = (to_ms(timestamp.replace(tzinfo=zone, fold=fold)) for fold in (0, 1))
    # A day whose midnight is skipped or repeated still has a unique start.
    if fold_0 != fold_1 and timestamp.time() != time():
        raise InputError(
            f"{subject} {'comes twice' if fold_0 < fold_1 else 'does not exist'} in {zone}, "
            "where the clocks change then; add its offset, as in 2026-10-25T02:30+02:00"
        )
    return fold_0


def is_month(text: str) -> bool:
    """Whether `text`, which `parse_time` must accept, has no day, as in 2026-03 or Mar 2026."""
    return not any(_split_date(text)[2:])


def _split_date(text: str) -> tuple[str, ...]:
    """Return the three date components, of which the last may be empty, and the remaining text."""
    match = _DATE.fullmatch(_COMPACT_DATE.sub(r"\1-\2-\3", " ".join(text.lower().split())))
    if match is None or not any(part.isdigit() for part in match.groups("")):
        raise ValueError(text)
    return match.groups("")


def _find_candidate_dates(parts: list[str]) -> set[date]:
    days = set()
    for order in ("ymd", "dmy", "mdy") if len(parts) == 3 else ("ym", "my"):
        part = dict(zip(order, parts, strict=True))
        if len(part["y"]) == 4:
            with suppress(KeyError, ValueError):
                days.add(date(int(part["y"]), _MONTHS[part["m"]], int(part.get("d", 1))))
    return days


def _parse_time_of_day(text: str) -> time:
    match = _TIME_OF_DAY.fullmatch(text)
    if match is None:
        raise ValueError(text)
    hour, minute, second, hours, minutes = (
        int(match[key] or 0) for key in ("hour", "minute", "second", "hours", "minutes")
    )
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(text)
        hour = hour % 12 + 12 * (match["half"] == "pm")
    offset = timedelta(hours=hours, minutes=minutes) * (-1 if match["sign"] == "-" else 1)
    zone = timezone(offset) if match["utc"] or match["sign"] else None
    return time(hour, minute, second, int((match["fraction"] or "").ljust(6, "0")[:6]), zone)
