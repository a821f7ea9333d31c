"""Formats counts and lists of names for messages."""

from collections.abc import Collection
from itertools import islice


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_truncated_list(names: Collection[str], max_count: int = 5) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(islice(names, max_count)) + suffix
