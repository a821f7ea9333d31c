"""Converts the values of a parsed document to the model's types.

A converter raises `InputError` with a message that the caller prefixes with the key.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from decimal import Decimal
from typing import Any

from corepair.placement.errors import InputError, format_unknown_name
from corepair.placement.validation import EntryField, EntrySchema

Converter = Callable[[Any], Any]

_BOOLEAN_BY_WORD = {
    "true": True,
    "yes": True,
    "on": True,
    "false": False,
    "no": False,
    "off": False,
}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")
_DECIMAL = re.compile(r"[-+]?([0-9]++\.?[0-9]*+|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


def format_value(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if value is None or isinstance(value, bool):
        return {None: "empty", True: "true", False: "false"}[value]
    return repr(value[:60]) if isinstance(value, str) else str(value)[:60]


def parse_string(value: Any) -> str:
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    if isinstance(value, Decimal) and value.is_finite() and -30 <= value.adjusted() <= 30:
        return format(value, "f")
    raise InputError(f"must be a name, not {format_value(value)}; put a name in quotes")


def parse_optional_string(value: Any) -> str | None:
    return None if value is None else parse_string(value)


def parse_string_list(value: Any) -> tuple[str, ...]:
    """`value` is a string, a list of strings or None."""
    if value is None:
        return ()
    return tuple(map(parse_string, value)) if isinstance(value, list) else (parse_string(value),)


def parse_string_set(value: Any) -> frozenset[str]:
    return frozenset(parse_string_list(value))


def parse_integer(value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, str) and _INTEGER.fullmatch(value):
        return int(value)
    if isinstance(value, Decimal | float):
        number = parse_decimal(value)
        if number.adjusted() < 30 and number == number.to_integral_value():
            return int(number)
    raise InputError(f"must be a whole number, not {format_value(value)}")


def parse_decimal(value: Any) -> Decimal:
    is_number = type(value) in (int, float, Decimal)
    if is_number or (isinstance(value, str) and _DECIMAL.fullmatch(value)):
        number = Decimal(str(value))
        if number.is_finite():
            return number
    raise InputError(f"must be a number such as 1.5, not {format_value(value)}")


def parse_optional_decimal(value: Any) -> Decimal | None:
    return None if value is None else parse_decimal(value)


def parse_optional_float(value: Any) -> float | None:
    return None if value is None else float(parse_decimal(value))


def parse_boolean(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.lower() in _BOOLEAN_BY_WORD:
        return _BOOLEAN_BY_WORD[value.lower()]
    raise InputError(f"must be true or false, not {format_value(value)}")


def make_choice_parser(choices: tuple[str, ...]) -> Converter:
    canonical = {choice: choice for choice in choices}

    def parse_choice(value: Any) -> str:
        if type(value) is str and (choice := canonical.get(value.lower())):
            return choice
        raise InputError(
            f"must be {', '.join(choices[:-1])} or {choices[-1]}, not {format_value(value)}"
        )

    return parse_choice


def build_converters(schema: EntrySchema) -> dict[str, Converter]:
    """Return a converter for each key of `schema`. A key whose default is None accepts null."""
    return {
        key: _select_converter(field, schema.defaults.get(key, MISSING) is None)
        for key, field in schema.fields.items()
    }


def _select_converter(field: EntryField, is_nullable: bool) -> Converter:
    match field.type:
        case "name":
            return parse_optional_string if is_nullable else parse_string
        case "name_set":
            return parse_string_set
        case "name_list":
            return parse_string_list
        case "integer":
            return parse_integer
        case "float":
            return parse_optional_float
        case "decimal":
            return parse_optional_decimal if is_nullable else parse_decimal
        case "boolean":
            return parse_boolean
        case "choice":
            return make_choice_parser(field.choices)


def convert_keys(
    entry: Any, converters: Mapping[str, Converter], required: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Convert a mapping's values by key, in any letter case. An unknown key is an error."""
    if not isinstance(entry, dict):
        raise InputError(f"must be a mapping of keys to values, not {format_value(entry)}")
    converted: dict[str, Any] = {}
    for key, value in entry.items():
        if key not in converters:
            if key.lower() not in converters:
                raise InputError(format_unknown_name("key", key, converters))
            key = key.lower()
            if key in entry or key in converted:
                raise InputError(f'the key "{key}" is given twice')
        try:
            converted[key] = converters[key](value)
        except InputError as error:
            raise InputError(f"{key} {error}") from None
    for key in required:
        if key not in converted:
            raise InputError(f'the key "{key}" is missing')
    return converted
