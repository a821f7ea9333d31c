"""Three-way merge of one fleet file entry with its live record, field by field. No I/O."""

from dataclasses import MISSING, dataclass, field, fields
from decimal import Decimal
from functools import cache
from typing import Any, get_args, get_origin

import msgspec

Values = dict[str, Any]
"""By field name, in JSON's types."""
ValueHistory = dict[str, list[Any]]
"""Several values for each field name."""

_PLACEMENT_FIELDS = frozenset({"host", "migrating_to"})
"""Writing either one replaces the other."""


class Baseline(msgspec.Struct, omit_defaults=True, gc=False):
    values: Values
    """What a file last set or confirmed, without the fields that have their default."""
    replaced_by_service: ValueHistory = {}
    """Earlier `values` that the service replaced. A file that has one is out of date."""
    replaced_by_file: ValueHistory = {}
    """Earlier `values` that a file replaced. A file may return to one."""


@dataclass(frozen=True, slots=True)
class LiveValues:
    stored: Values
    exported: Values
    """`stored` with what the tier, the agent's measurements and maintenance add to it."""
    is_unmodified: bool = False
    """No operator changed it through the service. Only used if it has no baseline."""
    history: ValueHistory = field(default_factory=dict)
    """Every value that it ever had, for the fields whose history is recorded."""

    def has_value(self, name: str, value: Any) -> bool:
        return value in (self.stored[name], self.exported[name])


@cache
def get_defaults(entry_type: type) -> Values:
    """A required field has the default None. Fields that the service derives are omitted."""
    return {
        entry_field.name: normalize_value(entry_field.default)
        if entry_field.default is not MISSING
        else None
        for entry_field in fields(entry_type)
        if entry_field.name != "name" and entry_field.compare
    }


def normalize_value(value: Any) -> Any:
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, tuple):
        return list(value)
    return format(value.normalize(), "f") if isinstance(value, Decimal) else value


@cache
def _get_non_json_fields(entry_type: type) -> list[str]:
    return [
        entry_field.name
        for entry_field in fields(entry_type)
        if entry_field.compare
        and (
            Decimal in (entry_field.type, *get_args(entry_field.type))
            or get_origin(entry_field.type) in (frozenset, tuple)
        )
    ]


def get_values(entry: Any) -> Values:
    values = {name: getattr(entry, name) for name in get_defaults(entry.__class__)}
    for name in _get_non_json_fields(entry.__class__):
        values[name] = normalize_value(values[name])
    return values


def omit_defaults(values: Values, defaults: Values) -> Values:
    return {name: value for name, value in values.items() if value != defaults[name]}


def find_differences(file_values: Values, live: LiveValues) -> list[str]:
    return [name for name, value in file_values.items() if not live.has_value(name, value)]


def find_conflicts(
    file_values: Values, live: LiveValues, baseline: Baseline | None, defaults: Values
) -> list[str]:
    """The fields in which applying `file_values` could undo a change made through the service."""
    known = baseline or Baseline({})

    def is_modified(name: str) -> bool:
        if baseline is None:
            # Without a history, None may be a value that the service cleared.
            is_unset = live.stored[name] is None and name in live.history
            return not (live.is_unmodified or is_unset)
        return not live.has_value(name, baseline.values.get(name, defaults[name]))

    def is_conflict(name: str) -> bool:
        value = file_values[name]
        if value in known.replaced_by_service.get(name, ()):
            return True
        is_revertible = value in known.replaced_by_file.get(name, ())
        if value in live.history.get(name, ()) and not is_revertible:
            return True
        if name in _PLACEMENT_FIELDS:
            return live.stored["state"] == "shelved" or any(map(is_modified, _PLACEMENT_FIELDS))
        return is_modified(name)

    return [name for name in find_differences(file_values, live) if is_conflict(name)]


def advance_baseline(
    baseline: Baseline | None,
    file_values: Values,
    live: LiveValues,
    skipped: list[str],
    defaults: Values,
) -> Baseline:
    """The baseline after all of `file_values` but the `skipped` fields were applied to `live`."""
    old = baseline or Baseline(omit_defaults(file_values, defaults))
    values = defaults | old.values
    by_service, by_file = dict(old.replaced_by_service), dict(old.replaced_by_file)
    for name, value in file_values.items():
        if name in skipped:
            continue
        previous, values[name] = values[name], value
        is_applied = not live.has_value(name, value)
        if previous != value and not (is_applied and live.has_value(name, previous)):
            _move_value(name, previous, by_file, by_service)
        elif is_applied and (previous != value or baseline is None):
            _move_value(name, live.stored[name], by_service, by_file)
    return Baseline(omit_defaults(values, defaults), by_service, by_file)


def _move_value(name: str, value: Any, source: ValueHistory, target: ValueHistory) -> None:
    if value in source.get(name, ()):
        source[name] = [other for other in source[name] if other != value]
    if value not in target.get(name, ()):
        target[name] = [*target.get(name, ()), value]
