"""Rejects a large fleet file whose first entries are invalid, without parsing the rest."""

import re
from collections.abc import Callable
from typing import Any

from corepair.formats.documents import load_document
from corepair.formats.fleet_file import parse_fleet_document
from corepair.placement.errors import InputError
from corepair.placement.model import Fleet

PREFIX_BYTES = 32 * 2**10
MIN_FILE_BYTES = 2 * PREFIX_BYTES
"""A smaller file is cheap to parse whole."""

_UNKNOWN_REFERENCE = re.compile(r"\bunknown (host|group|tier)\b")


def check_first_entries(data: bytes, source: str, get_known: Callable[[], Fleet] = Fleet) -> None:
    """Raise an error in the first `PREFIX_BYTES` of `data` that no later byte can correct."""
    if len(data) < MIN_FILE_BYTES or (document := _parse_prefix(data[:PREFIX_BYTES])) is None:
        return
    try:
        parse_fleet_document(document, source, get_known())
    except InputError as error:
        if "paired contradicts" in str(error):  # A later section may change the tenant's tier.
            return
        if reference := _UNKNOWN_REFERENCE.search(str(error)):
            section = f"{reference[1]}s"
            is_complete = section in list(document)[:-1]
            if not is_complete and _may_have_key(data, section):
                return
        raise


def _parse_prefix(prefix: bytes) -> Any:
    """The document without its last entry, which may be truncated. None if it cannot be parsed."""
    first_byte = prefix.lstrip()[:1]
    if first_byte == b"[":
        return []
    if first_byte == b"{":
        name = "prefix.json"
        candidates = [prefix.rpartition(b"}")[0] + b"}]}", prefix.rpartition(b",")[0] + b"}"]
    elif re.search(rb"(?m)^ ?<<", prefix):  # A later key may override a merged section.
        return None
    else:
        name, candidates = "prefix.yaml", [prefix.rpartition(b"\n")[0]]
    for candidate in candidates:
        try:
            document = load_document(candidate, name)
        except InputError:
            continue
        if isinstance(document, dict) and document:
            key, value = document.popitem()
            if key.lower() != "version":
                document[key] = value[:-1] if isinstance(value, list) else None
            return document
    return None


def _may_have_key(data: bytes, key: str) -> bool:
    """Keys are case-insensitive, and may be written with escapes."""
    return b"\\" in data or re.search(key.encode(), data, re.IGNORECASE) is not None
