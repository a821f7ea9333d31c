"""Parses JSON and YAML into lists, dicts and scalars, without lossy type coercion.

Fractions become `Decimal`. A YAML scalar becomes a number only if it round-trips exactly,
so names such as `no`, `0123` and `1e3` remain strings. A duplicate key is an error.
"""

import json
import os
import re
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING, Any

from corepair.placement.errors import InputError

if TYPE_CHECKING:
    import yaml

MAX_FILE_BYTES = 512 * 2**20
MAX_DEPTH = 32
MAX_ALIASED_VALUES = 5_000_000

_KEYWORD_SCALARS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,30})(\.[0-9]{1,30})?")


def read_file(path: str | Path) -> bytes:
    """Read at most `MAX_FILE_BYTES` from `path`, which may be a pipe."""
    with Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path}: is larger than the limit of {MAX_FILE_BYTES >> 20} MB")
    return data


def replace_file(path: Path, data: bytes) -> None:
    """Replace `path` atomically, because it may also be the command's input."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # A pipe or a terminal.
        return
    target = path.resolve()
    temporary_path = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        temporary_path.touch(target.stat().st_mode if target.exists() else 0o666)
        temporary_path.write_bytes(data)
        temporary_path.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def load_document(data: bytes, source: str) -> Any:
    """Parse JSON or, unless `source` ends in .json, YAML. Errors start with `source`."""
    try:
        return json.loads(
            data,
            object_pairs_hook=_build_unique_mapping,
            parse_float=Decimal,
            parse_constant=Decimal,
        )
    except json.JSONDecodeError as error:
        if source.lower().endswith(".json"):
            location = f"line {error.lineno}, column {error.colno}"
            raise InputError(f"{source}: {location}: not valid JSON: {error.msg}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}: line {line} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{source}: is nested more than {MAX_DEPTH} levels deep") from None
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except (ValueError, InvalidOperation):
        raise InputError(f"{source}: contains a number with too many digits") from None
    return _load_yaml(data, source)


def _build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen_keys: set[str] = set()
        for key, _ in pairs:
            if key in seen_keys:
                owner = f' in "{mapping["name"]}"' if "name" in mapping else ""
                raise InputError(f'the key "{key}" is given twice{owner}')
            seen_keys.add(key)
    return mapping


def _load_yaml(data: bytes, source: str) -> Any:
    import yaml

    builder = _YamlBuilder(yaml.parse(data, Loader=yaml.CBaseLoader))
    try:
        return builder.read_single_document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        location = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise InputError(f"{source}: {location}not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None
    except InputError as error:
        raise InputError(f"{source}: line {builder.line}: {error}") from None


class _YamlBuilder:
    """Builds values from parser events, and limits the expanded size of aliases."""

    def __init__(self, events: Iterator["yaml.Event"]) -> None:
        self._events = events
        self._event: Any = None
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._value_count = 0
        self._aliased_value_count = 0

    @property
    def line(self) -> int:
        return int(self._event.start_mark.line) + 1

    def _read_event(self) -> str:
        self._event = next(self._events)
        return type(self._event).__name__

    def read_single_document(self) -> Any:
        document = None
        while (event_type := self._read_event()) != "StreamEndEvent":
            if (
                event_type == "DocumentStartEvent"
                and (value := self._read_value(self._read_event(), 0)) is not None
            ):
                if document is not None:
                    raise InputError("a second YAML document ends here; join them into one")
                document = value
        return document

    def _read_value(self, event_type: str, depth: int) -> Any:
        event, initial_count = self._event, self._value_count
        if event_type == "AliasEvent":
            return self._resolve_alias(event.anchor)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise InputError(f"the YAML tag {event.tag} is not supported")
        self._value_count += 1
        value: Any
        if event_type == "ScalarEvent":
            value = _parse_plain_scalar(event.value) if event.implicit[0] else event.value
        elif depth >= MAX_DEPTH:
            raise InputError(f"is nested more than {MAX_DEPTH} levels deep")
        elif event_type == "MappingStartEvent":
            value = self._read_mapping(depth + 1)
        else:
            value = []
            while (event_type := self._read_event()) != "SequenceEndEvent":
                value.append(self._read_value(event_type, depth + 1))
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._value_count - initial_count
        return value

    def _resolve_alias(self, anchor: str) -> Any:
        if anchor not in self._anchors:
            raise InputError(f"the alias *{anchor} refers to an undefined or recursive anchor")
        value, value_count = self._anchors[anchor]
        self._value_count += value_count
        self._aliased_value_count += value_count
        if self._aliased_value_count > MAX_ALIASED_VALUES:
            raise InputError(f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        return value

    def _read_mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while (event_type := self._read_event()) != "MappingEndEvent":
            if event_type != "ScalarEvent":
                raise InputError("a key must be plain text")
            key = self._event.value
            if key in mapping:
                raise InputError(f'the key "{key}" is given twice')
            mapping[key] = self._read_value(self._read_event(), depth)
        if "<<" in mapping:
            bases = mapping.pop("<<")
            for base in bases if isinstance(bases, list) else [bases]:
                if not isinstance(base, dict):
                    raise InputError("<< takes a mapping, or a list of them")
                mapping = base | mapping
        return mapping


def _parse_plain_scalar(text: str) -> Any:
    if match := _NUMBER.fullmatch(text):
        return Decimal(text) if match[2] else int(text)
    return _KEYWORD_SCALARS.get(text.lower(), text) if len(text) < 6 else text
