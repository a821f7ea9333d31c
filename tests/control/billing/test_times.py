from datetime import UTC

import pytest

from corepair.control.billing.dates import parse_time
from corepair.control.billing.times import format_time, parse_period, parse_zone
from corepair.placement.errors import InputError

PARIS = parse_zone("Europe/Paris")
NOW = parse_time("2026-07-15T10:00Z", "now", UTC)


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("2026-03-04", "2026-03-03T23:00:00Z"),
        ("2026/3/4", "2026-03-03T23:00:00Z"),
        ("20260304", "2026-03-03T23:00:00Z"),
        ("2026-07", "2026-06-30T22:00:00Z"),
        (" 2026-07-04 12:30 ", "2026-07-04T10:30:00Z"),
        ("2026-07-04t12:30:00.25z", "2026-07-04T12:30:00.250Z"),
        ("2026-07-04 12:30:00 UTC", "2026-07-04T12:30:00Z"),
        ("2026-07-04T12:30:00-05:00", "2026-07-04T17:30:00Z"),
        ("2026-07-04T12:30:00 05:30", "2026-07-04T07:00:00Z"),
        ("2026-10-25T02:30+01:00", "2026-10-25T01:30:00Z"),
        ("2026-03-04-05:00", "2026-03-04T05:00:00Z"),
        ("20260304T123000.1234567Z", "2026-03-04T12:30:00.123Z"),
        ("4 Mar 2026", "2026-03-03T23:00:00Z"),
        ("04-MAR-2026 9:05", "2026-03-04T08:05:00Z"),
        ("March 4th, 2026 12:30 AM", "2026-03-03T23:30:00Z"),
        ("Tue, 4 August 2026 1:30:00 pm GMT", "2026-08-04T13:30:00Z"),
        ("25.12.2026", "2026-12-24T23:00:00Z"),
        ("12/25/2026", "2026-12-24T23:00:00Z"),
        ("03/03/2026", "2026-03-02T23:00:00Z"),
        ("9999-12-31T23:59:59-05:00", "9999-01-01T00:00:00Z"),
    ],
)
def test_time_without_offset_uses_given_zone(text, utc):
    assert format_time(parse_time(text, "start", PARIS)) == utc


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("03/04", "is ambiguous"),
        ("03/04/2026", "is ambiguous"),
        ("03.04.26 10:00", "is ambiguous"),
        ("4-Mar-26", "is ambiguous"),
        ("2026-13-04", "is not a date"),
        ("2026-03-04 13:00 pm", "is not a date"),
        ("2026-03-04 12:00 CST", "is not a date"),
        ("last month", "is not a date"),
        ("2026-02-30", "is not a date"),
        ("1772323200", "is not a date"),
        ("yesterday", "is not a date"),
        ("0001-01-01", "is before 1970"),
        ("2026-03-29 02:30", "does not exist in Europe/Paris"),
        ("2026-10-25 02:30", "comes twice in Europe/Paris"),
    ],
)
def test_ambiguous_time_is_rejected(text, cause):
    with pytest.raises(InputError, match=f"^start '{text}' {cause}"):
        parse_time(text, "start", PARIS)


def test_day_with_skipped_midnight_starts_at_dst_transition():
    assert format_time(parse_time("2026-09-06", "x", parse_zone("America/Santiago"))) == (
        "2026-09-06T04:00:00Z"
    )


@pytest.mark.parametrize(
    ("start", "end", "period"),
    [
        (None, None, "2026-06-30T22:00:00Z to 2026-07-31T22:00:00Z"),
        ("2026-03", None, "2026-02-28T23:00:00Z to 2026-03-31T22:00:00Z"),
        ("Feb 2026", None, "2026-01-31T23:00:00Z to 2026-02-28T23:00:00Z"),
        ("2026-07-02", None, "2026-07-01T22:00:00Z to 2026-07-15T10:00:00Z"),
        (None, "2026-02-01", "2025-12-31T23:00:00Z to 2026-01-31T23:00:00Z"),
    ],
)
def test_missing_period_bound_gets_default(start, end, period):
    assert str(parse_period(start, end, PARIS, NOW)) == period


def test_empty_period_and_unknown_zone_are_rejected():
    with pytest.raises(InputError, match="the end is not included"):
        parse_period("2026-03-04", "2026-03-04", PARIS, NOW)
    for name in ("Mars/Olympus", "Europe", "../x"):
        with pytest.raises(InputError, match="unknown time zone"):
            parse_zone(name)
