"""Formats the service's JSON records as plain text.

`keys` is a space-separated list of record keys, in which a dot selects a nested key.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

MAX_LISTED_NAMES = 20
"""The maximum number of names in one message."""

Record = Mapping[str, Any]


def print_records(records: Iterable[Record], keys: str) -> None:
    """Print a column for each key that has a value in any record.

    A rich table would take seconds for a fleet's rows, and would wrap them.
    """
    rows, columns = list(records), []
    for key in keys.split():
        values = [_get_nested_value(record, key) for record in rows]
        cells = [_format_heading(key), *(_format_value(key, value) for value in values)]
        if any(cells[1:]):
            is_numeric = any(type(value) in (int, float) for value in values)
            pad, width = str.rjust if is_numeric else str.ljust, max(map(len, cells))
            columns.append([pad(cell, width) for cell in cells])
    print("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)) or "None.")


def format_record(record: Record, keys: str | None) -> list[str]:
    """Return one line for each key that has a value. `keys` defaults to all keys."""
    text_by_heading = {
        _format_heading(key): text
        for key in (keys.split() if keys else record)
        if (text := _format_value(key, _get_nested_value(record, key)))
    }
    width = max(map(len, text_by_heading))
    return [f"{heading:{width}}  {text}" for heading, text in text_by_heading.items()]


def _get_nested_value(record: Record, key: str) -> Any:
    value: Any = record
    for segment in key.split("."):
        value = value.get(segment)
    return value


def _format_value(key: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, dict):
        return ", ".join(f"{name} {item}" for name, item in value.items() if item)
    if key.endswith(("_at", "_since")):
        return f"{datetime.fromisoformat(value).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    return str(value)


def _format_heading(key: str) -> str:
    return key.rpartition(".")[2].replace("_", " ")
