"""Serializes a report as JSON, so that one process can compute it and another can render it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from corepair.placement.errors import InputError
from corepair.reports.report import (
    BarChart,
    Column,
    Figures,
    LineChart,
    Note,
    Part,
    RangeChart,
    Report,
    Series,
    Table,
)

FORMAT_VERSION = 1

_PART_TYPES: Mapping[str, type[Part]] = {
    "Note": Note,
    "Figures": Figures,
    "Table": Table,
    "BarChart": BarChart,
    "LineChart": LineChart,
    "RangeChart": RangeChart,
}
"""The keys, like the field names of these classes, are stored in job results."""
_PART_KINDS = {part_type: kind for kind, part_type in _PART_TYPES.items()}


def to_json_types(value: object) -> Any:
    """Convert `value` to built-in JSON types. A `Decimal` becomes a number."""
    return msgspec.json.decode(msgspec.json.Encoder(decimal_format="number").encode(value))


def serialize_report(report: Report) -> dict[str, Any]:
    kinds = [_PART_KINDS[type(part)] for part in report.parts]
    return {"version": FORMAT_VERSION, **to_json_types(report), "kinds": kinds}


def deserialize_report(document: Mapping[str, Any]) -> Report:
    if document["version"] != FORMAT_VERSION:
        raise InputError(f"the report has version {document['version']}; this corepair reads 1")
    parts = list(map(_deserialize_part, document["kinds"], document["parts"]))
    return Report(
        document["title"], parts, document["data"], document["subtitle"], document["complete"]
    )


def _deserialize_part(kind: str, stored: Mapping[str, Any]) -> Part:
    fields = dict(stored)
    if "columns" in fields:
        fields["columns"] = [Column(**entry) for entry in fields["columns"]]
    if "axis" in fields:
        fields["axis"] = Column(**fields["axis"])
    if "series" in fields:
        fields["series"] = [Series(**entry) for entry in fields["series"]]
    if "items" in fields:
        fields["items"] = [(Column(**column), cell) for column, cell in fields["items"]]
    return _PART_TYPES[kind](**fields)
