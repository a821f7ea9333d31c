"""Parses numbers and booleans from spreadsheet cells in many locales.

`separator` is the CSV delimiter. A comma delimiter implies a decimal point; any other leaves the
decimal mark undetermined. The caller prefixes error messages with the column name.
"""

import re
from decimal import Decimal
from typing import Any

from corepair.formats import values
from corepair.placement.errors import InputError

_BOOLEAN_WORD_PAIRS = (
    "true/false yes/no y/n on/off 1/0 wahr/falsch ja/nein vrai/faux oui/non verdadero/falso "
    "vero/falso verdadeiro/falso waar/onwaar sant/falskt sand/falsk sann/usann tosi/epätosi "
    "prawda/fałsz pravda/nepravda igaz/hamis истина/ложь"
)
_BOOLEAN_BY_WORD = {
    word: boolean
    for pair in _BOOLEAN_WORD_PAIRS.split()
    for word, boolean in zip(pair.split("/"), (True, False), strict=True)
}

_SPACED_THOUSANDS = re.compile(r"(?<=[0-9])[ '\u2019\u00a0\u202f\u2009](?=[0-9]{3}(?![0-9]))")
_AMBIGUOUS_SEPARATOR = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_COMMA_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{2,3})*,[0-9]{3}(\.[0-9]*)?")
_POINT_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]*)?")


def parse_string(value: Any) -> str:
    """A workbook stores the name 101 as the float 101.0."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def parse_decimal(value: Any, separator: str | None = None) -> Decimal:
    if not isinstance(value, str):
        return values.parse_decimal(value)
    normalized = _SPACED_THOUSANDS.sub("", value).replace("\u2212", "-")
    if normalized.endswith("%"):
        return parse_decimal(normalized[:-1].strip(), separator) / 100
    if _AMBIGUOUS_SEPARATOR.fullmatch(normalized):
        if separator != ",":
            raise InputError(
                f"{value} could have a thousands separator or a decimal mark; "
                "write it without the separator, or with another number of decimals"
            )
        normalized = normalized.replace(",", "")
    elif _COMMA_THOUSANDS.fullmatch(normalized):
        normalized = normalized.replace(",", "")
    elif _POINT_THOUSANDS.fullmatch(normalized):
        normalized = normalized.replace(".", "")
    try:
        return values.parse_decimal(normalized.replace(",", "."))
    except InputError:
        raise InputError(f"must be a number, not {values.format_value(value)}") from None


def parse_integer(value: Any, separator: str | None = None) -> int:
    if not isinstance(value, str):
        return values.parse_integer(value)
    if value.isascii() and value.isdigit() and len(value) < 30:
        return int(value)
    # Read as a decimal, 16.384 is no integer. 8.000 is, but semicolons imply a decimal comma.
    if _AMBIGUOUS_SEPARATOR.fullmatch(value) and (
        value[-3:] != "000" or (separator, value[-4]) == (";", ".")
    ):
        return int(value[:-4] + value[-3:])
    return values.parse_integer(parse_decimal(value, separator))


def parse_boolean(value: Any) -> bool:
    boolean = _BOOLEAN_BY_WORD.get(parse_string(value).lower())
    if boolean is None:
        raise InputError(f"must be true or false, not {values.format_value(value)}")
    return boolean
