"""Finds a table in a CSV file or a workbook, tolerating common formatting variations.

The header is the first row with every required column, so title rows above it are skipped.
Letter case, spaces and underscores in a heading are ignored.
"""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from difflib import get_close_matches
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from corepair.formats import cells
from corepair.formats.documents import MAX_FILE_BYTES
from corepair.placement.errors import InputError, format_unknown_name

MAX_ROWS_ABOVE_HEADER = 100
MAX_COLUMNS = 16_384
"""As in Excel. Later columns are not searched for a required heading."""
MAX_ROWS = 10_000_000
MAX_COMPRESSION_RATIO = 200
MIN_UNPACKED_LIMIT_BYTES = 8 * 2**20

_SEPARATORS = ",;\t|"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_IGNORED_HEADING_CHARACTERS = re.compile(r"[\s_\-()\[\]\ufeff]+")
_DEFAULT_ENCODINGS = ("utf-8", "windows-1252")
_GZIP_SIGNATURE = b"\x1f\x8b"

Value = TypeVar("Value")
NumberedRows = Iterator[tuple[int, Sequence[Any]]]


def _normalize_heading(name: object) -> str:
    return _IGNORED_HEADING_CHARACTERS.sub("", str(name)).casefold()


@dataclass(frozen=True, eq=False)
class TableSchema:
    """The columns of one kind of table."""

    columns: Mapping[str, tuple[str, ...]]
    """Each column's name, and its aliases."""
    required: tuple[str, ...]
    strict: bool = False
    """Reject a column that is not in `columns`, because it may be misspelled."""

    @cached_property
    def _column_by_normalized_heading(self) -> dict[str, str]:
        return {
            _normalize_heading(name): column
            for column, aliases in self.columns.items()
            for name in (column, *aliases)
        }

    def resolve_column(self, heading: object) -> str | None:
        return self._column_by_normalized_heading.get(_normalize_heading(heading))

    def has_required_columns(self, normalized_headings: set[str]) -> bool:
        """Whether every required column is in `normalized_headings`."""
        present = {
            column
            for name, column in self._column_by_normalized_heading.items()
            if name in normalized_headings
        }
        return present.issuperset(self.required)

    def find_missing_columns(self, header: Iterable[object]) -> list[str]:
        present = {self.resolve_column(heading) for heading in header}
        return [column for column in self.required if column not in present]


@dataclass
class Table:
    """A single-use iterable of rows. Empty rows and repeated headers are skipped."""

    source: str
    schema: TableSchema
    header: Sequence[Any]
    header_line: int
    _rows: NumberedRows
    separator: str | None = None
    row_label: str = "line"
    column_indexes: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self.column_indexes = {}
        for index, heading in enumerate(self.header):
            column = self.schema.resolve_column(heading)
            if column is None:
                if self.schema.strict and _normalize_heading(heading):
                    raise self.make_error(
                        format_unknown_name("column", str(heading), self.schema.columns)
                    )
            elif self.column_indexes.setdefault(column, index) != index:
                first = self.header[self.column_indexes[column]]
                raise self.make_error(
                    f'the columns "{first}" and "{heading}" are duplicates; keep one'
                )

    def __contains__(self, column: str) -> bool:
        return column in self.column_indexes

    def make_error(self, reason: str) -> InputError:
        return Row(self, self.header_line, self.header).make_error(reason)

    def register_extra_column(self, name: str | None, prefix: str = "") -> str | None:
        """Make the column with heading `name` readable, and return its key for `Row`'s getters."""
        if name is None:
            return None
        for index, heading in enumerate(self.header):
            if _normalize_heading(heading) in (
                _normalize_heading(name),
                _normalize_heading(prefix + name),
            ):
                self.column_indexes[f"the {name} column"] = index
                return f"the {name} column"
        raise self.make_error(format_unknown_name("column", name, map(str, self.header)))

    @property
    def unmapped_columns(self) -> list[str]:
        mapped_indexes = set(self.column_indexes.values())
        return [
            str(heading)
            for index, heading in enumerate(self.header)
            if index not in mapped_indexes and _normalize_heading(heading)
        ]

    def reject_misspelled_columns(self) -> None:
        """Reject an unmapped heading that resembles a missing column, and allow any other."""
        missing_columns = [column for column in self.schema.columns if column not in self]
        for heading in self.unmapped_columns:
            if get_close_matches(heading.lower(), missing_columns, cutoff=0.85):
                raise self.make_error(format_unknown_name("column", heading, missing_columns))

    def __iter__(self) -> Iterator["Row"]:
        width, header = len(self.header), list(self.header)
        for line, values in self._rows:
            if line > MAX_ROWS:
                raise InputError(f"{self.source}: has more than the limit of {MAX_ROWS:,} rows")
            if values == header or not any(str(value).strip() for value in values):
                continue
            row = Row(self, line, values)
            if len(values) < width:
                row.values = [*values, *[""] * (width - len(values))]
            elif any(str(value).strip() for value in values[width:]):
                raise row.make_error(f"has {len(values)} cells, and the header has {width}")
            yield row


@dataclass(slots=True)
class Row:
    """Getters return None for an empty cell or a missing column; `require_value` raises."""

    table: Table
    line: int
    values: Sequence[Any]

    @property
    def location(self) -> str:
        return f"{self.table.source}: {self.table.row_label} {self.line}"

    def make_error(self, reason: str) -> InputError:
        return InputError(f"{self.location}: {reason}")

    def get_raw_value(self, column: str) -> Any:
        """Return a string or, from a workbook, also a number, a boolean or a date."""
        index = self.table.column_indexes.get(column)
        if index is None:
            return None
        value = self.values[index]
        return (value.strip() or None) if type(value) is str else value

    def require_value(self, get_value: Callable[[str], Value | None], column: str) -> Value:
        """For example, `row.require_value(row.get_integer, "vcpus")`."""
        value = get_value(column)
        if value is None:
            raise self.make_error(f"{column} is empty")
        return value

    def get_string(self, column: str) -> str | None:
        value = self.get_raw_value(column)
        return value if value is None or type(value) is str else cells.parse_string(value)

    def get_integer(self, column: str) -> int | None:
        value = self.get_raw_value(column)
        try:
            return None if value is None else cells.parse_integer(value, self.table.separator)
        except InputError as error:
            raise self.make_error(f"{column} {error}") from None

    def get_decimal(self, column: str) -> Decimal | None:
        value = self.get_raw_value(column)
        try:
            return None if value is None else cells.parse_decimal(value, self.table.separator)
        except InputError as error:
            raise self.make_error(f"{column} {error}") from None

    def get_boolean(self, column: str) -> bool | None:
        value = self.get_raw_value(column)
        try:
            return None if value is None else cells.parse_boolean(value)
        except InputError as error:
            raise self.make_error(f"{column} {error}") from None


class TableFile:
    """A CSV file, plain or gzipped, or a workbook.

    Text is UTF-8, UTF-16 or Windows-1252, unless `encoding` names another.
    """

    def __init__(self, data: bytes, source: str, encoding: str | None = None) -> None:
        self.source = source
        self._sheets: dict[str, Any] = {}
        self._workbook: Any = None
        self._text = ""
        self._searched_headings: dict[tuple[str, str | None], set[str]] = {}
        if data.startswith(_GZIP_SIGNATURE):
            data = _decompress_gzip(data, source)
        if data.startswith(_WORKBOOK_SIGNATURES):
            self._workbook = _open_workbook(data, source)
        elif data:
            self._text = _decode_text(data, source, encoding)

    @property
    def sheet_names(self) -> list[str]:
        return [] if self._workbook is None else list(self._workbook.sheet_names)

    def find_table(self, *schemas: TableSchema, sheet: str | None = None) -> Table | None:
        """Return the first table that matches any of `schemas`. `sheet` defaults to all."""
        for source, separator, rows in self._iter_row_sources(sheet):
            searched = self._searched_headings.get((source, separator))
            if searched is not None and not any(
                candidate.has_required_columns(searched) for candidate in schemas
            ):
                continue
            searched = set()
            for line, values in islice(rows, MAX_ROWS_ABOVE_HEADER):
                headings = set(map(_normalize_heading, values[:MAX_COLUMNS]))
                for schema in schemas:
                    if schema.has_required_columns(headings):
                        return Table(source, schema, values, line, rows, separator)
                searched |= headings
            self._searched_headings[source, separator] = searched
        return None

    def require_table(self, schema: TableSchema, sheet: str | None = None) -> Table:
        """Like `find_table`, but raises an error that names the missing columns."""
        if (table := self.find_table(schema, sheet=sheet)) is not None:
            return table
        default_reason = f"has no header row with the columns {', '.join(schema.required)}"
        raise InputError(
            f"{self.source}: {self.describe_missing_columns([schema], sheet) or default_reason}"
        )

    def describe_missing_columns(
        self, schemas: Sequence[TableSchema], sheet: str | None = None
    ) -> str | None:
        """Name the columns missing from the row that best matches any of `schemas`."""
        candidates = (
            (len({*map(schema.resolve_column, values)} - {None}), -len(missing), -line, missing)
            for _, _, rows in self._iter_row_sources(sheet)
            for line, values in islice(rows, MAX_ROWS_ABOVE_HEADER)
            for schema in schemas
            for missing in [schema.find_missing_columns(values)]
        )
        match_count, _, line, missing = max(candidates, default=(0, 0, 0, []))
        if match_count < 2:
            return None
        return f"line {-line}: the header has no column named {' or '.join(missing)}"

    def _iter_row_sources(
        self, sheet: str | None
    ) -> Iterator[tuple[str, str | None, NumberedRows]]:
        if self._workbook is None:
            for separator in _SEPARATORS:
                yield self.source, separator, self._iter_csv_rows(separator)
        for name in self.sheet_names:
            if sheet is None or _normalize_heading(name) == _normalize_heading(sheet):
                yield f"{self.source}, sheet {name}", None, self._iter_sheet_rows(name)

    def _iter_csv_rows(self, separator: str) -> NumberedRows:
        lines = io.StringIO(self._text, newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        line = 1
        try:
            for values in reader:
                yield line, values
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.source}: line {line}: is not CSV: {error}") from None

    def _iter_sheet_rows(self, name: str) -> NumberedRows:
        from python_calamine import CalamineError

        try:
            if name not in self._sheets:
                self._sheets[name] = self._workbook.get_sheet_by_name(name, load_merged_cells=False)
            if self._sheets[name].height:
                yield from enumerate(self._sheets[name].iter_rows(), 1)
        except CalamineError as error:
            raise InputError(f"{self.source}: sheet {name} cannot be read: {error}") from None


def read_table(data: bytes, source: str, schema: TableSchema, encoding: str | None = None) -> Table:
    return TableFile(data, source, encoding).require_table(schema)


def _get_max_unpacked_bytes(compressed: bytes) -> int:
    return min(
        MAX_FILE_BYTES, max(MIN_UNPACKED_LIMIT_BYTES, MAX_COMPRESSION_RATIO * len(compressed))
    )


def _make_size_error(source: str, max_bytes: int) -> InputError:
    return InputError(
        f"{source}: unpacks to more than the limit of {max_bytes >> 20} MB for a file of its size"
    )


def _decompress_gzip(data: bytes, source: str) -> bytes:
    max_bytes = _get_max_unpacked_bytes(data)
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{source}: is a damaged gzip file: {error}") from None
    if len(data) > max_bytes:
        raise _make_size_error(source, max_bytes)
    return data


def _open_workbook(data: bytes, source: str) -> Any:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if data.startswith(b"PK"):
            parts = zipfile.ZipFile(io.BytesIO(data)).infolist()
            max_bytes = _get_max_unpacked_bytes(data)
            if max((part.file_size for part in parts), default=0) > max_bytes:
                raise _make_size_error(source, max_bytes)
        return CalamineWorkbook.from_filelike(io.BytesIO(data))
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{source}: is not a workbook that can be read: {error}") from None


def _decode_text(data: bytes, source: str, encoding: str | None) -> str:
    """Without `encoding`, use the byte order mark, or else the first valid default encoding."""
    invalid_text = InputError(f"{source}: is not {encoding or 'UTF-8'} text; save it as CSV UTF-8")
    if encoding:
        try:
            return data.decode(encoding).removeprefix("\ufeff")
        except UnicodeError:
            raise invalid_text from None
        except LookupError:
            raise InputError(
                f'unknown encoding "{encoding}"; name one such as cp1251 or gbk'
            ) from None
    from bs4 import UnicodeDammit

    result = UnicodeDammit(data, user_encodings=_DEFAULT_ENCODINGS)
    # Any other encoding is a statistical guess, which misreads short files.
    is_supported = result.original_encoding in (*_DEFAULT_ENCODINGS, "utf-16le", "utf-16be")
    if result.unicode_markup is None or result.contains_replacement_characters or not is_supported:
        raise invalid_text
    return result.unicode_markup
