"""A report as plain data. Its strings are text, which each renderer escapes for its medium."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from corepair.placement.errors import InputError, format_unknown_name

Number = int | float | Decimal
Cell = str | Number | bool | None
"""None means unknown or not applicable."""


@dataclass(frozen=True, slots=True)
class Column:
    title: str
    places: int | None = None
    """The decimal places displayed. CSV is not rounded."""
    percent: bool = False
    """Whether cells are fractions that are displayed as percentages."""


@dataclass(frozen=True, slots=True)
class Table:
    name: str
    """The identifier that selects the table for CSV output."""
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    total: Sequence[Cell] | None = None
    """A footer row. CSV omits it, so that the columns can be summed."""
    terminal_rows: int | None = None
    """The maximum number of rows in terminal output."""

    def is_numeric(self, column_index: int) -> bool:
        return self.columns[column_index].places is not None or any(
            isinstance(row[column_index], Number) and not isinstance(row[column_index], bool)
            for row in self.rows
        )


@dataclass(frozen=True, slots=True)
class Note:
    text: str
    kind: Literal["plain", "good", "warning"] = "plain"


@dataclass(frozen=True, slots=True)
class Figures:
    """Headline numbers, each under its column's title."""

    items: Sequence[tuple[Column, Cell]]


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    values: Sequence[Number]


@dataclass(frozen=True, slots=True)
class BarChart:
    """Each series has one value, at least 0, per label. Up to six series have distinct styles."""

    title: str
    axis: Column
    labels: Sequence[str]
    series: Sequence[Series]
    stacked: bool = False


@dataclass(frozen=True, slots=True)
class LineChart:
    """Each series has one value, at least 0, per label. Labels are evenly spaced."""

    title: str
    axis: Column
    labels: Sequence[str]
    series: Sequence[Series]
    labels_title: str = ""


@dataclass(frozen=True, slots=True)
class RangeChart:
    title: str
    axis: Column
    labels: Sequence[str]
    ranges: Sequence[tuple[Number, Number, Number]]
    """Low, expected and high, per label."""


Chart = BarChart | LineChart | RangeChart
Part = Note | Figures | Table | Chart


@dataclass(frozen=True, slots=True)
class Report:
    """Only HTML renders charts, so the data of each chart should also be in a table."""

    title: str
    parts: Sequence[Part]
    data: Mapping[str, Any] = field(default_factory=dict)
    """The JSON form."""
    subtitle: str = ""
    complete: bool = True
    """False for a partial or negative result, for which a command exits with status 1."""

    def get_table(self, name: str | None = None) -> Table:
        """Return the table called `name`, or the first table if `name` is None."""
        tables = {part.name: part for part in self.parts if isinstance(part, Table)}
        table_name = next(iter(tables), "") if name is None else name
        if table_name not in tables:
            message = format_unknown_name("table", table_name, tables)
            raise InputError(f"{message} (there are: {', '.join(tables)})")
        return tables[table_name]


def format_cell(cell: Cell, column: Column) -> str:
    """Format `cell` for display, with the precision of `column`."""
    if cell is None:
        return "-"
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, str):
        return cell
    if column.percent:
        return f"{cell * 100:z,.{column.places or 0}f}%"
    if column.places is not None:
        return f"{cell:z,.{column.places}f}"
    if isinstance(cell, float):
        return f"{cell:z,.2f}"
    return f"{cell:,f}" if isinstance(cell, Decimal) else f"{cell:,}"
