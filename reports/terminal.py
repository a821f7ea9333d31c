"""Renders a report as plain text. Headings and notes wrap to the width; cells never do."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len

from corepair.reports.report import Figures, Note, Report, Table, format_cell

_COLUMN_SEPARATOR = "  "


def render_text(report: Report, width: int = 100) -> str:
    blocks = [
        [_escape_control_characters(line) for line in (report.title, report.subtitle) if line]
    ]
    for part in report.parts:
        if isinstance(part, Note):
            prefix = "Warning: " if part.kind == "warning" else ""
            blocks.append(
                textwrap.wrap(
                    _escape_control_characters(prefix + part.text), width, break_on_hyphens=False
                )
            )
        elif isinstance(part, Figures):
            blocks.append(
                [
                    _escape_control_characters(f"{column.title}: {format_cell(cell, column)}")
                    for column, cell in part.items
                ]
            )
        elif isinstance(part, Table) and part.rows:
            blocks.append(list(_render_table(part, width)))
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def _escape_control_characters(text: str) -> str:
    """Replace non-printable characters with backslash escapes, so no terminal interprets them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _render_table(table: Table, width: int) -> Iterator[str]:
    visible_rows = table.rows[: table.terminal_rows]
    rows = [
        [
            _escape_control_characters(format_cell(cell, column))
            for cell, column in zip(row, table.columns, strict=True)
        ]
        for row in [*visible_rows, *([table.total] if table.total else [])]
    ]
    titles = [_escape_control_characters(column.title) for column in table.columns]
    cell_widths = [max(map(cell_len, cells)) for cells in zip(*rows, strict=True)]
    widths = [max(cell_len(title), size) for title, size in zip(titles, cell_widths, strict=True)]
    if sum(widths) + len(_COLUMN_SEPARATOR) * (len(widths) - 1) > width:
        widths = [
            max([size, *map(cell_len, title.split())])
            for title, size in zip(titles, cell_widths, strict=True)
        ]
    numeric = [table.is_numeric(index) for index in range(len(widths))]

    def format_line(cells: Sequence[str]) -> str:
        padded = []
        for cell, size, align_right in zip(cells, widths, numeric, strict=True):
            padding = " " * (size - cell_len(cell))
            padded.append(padding + cell if align_right else cell + padding)
        return _COLUMN_SEPARATOR.join(padded).rstrip()

    if table.title:
        yield _escape_control_characters(table.title)
    headings = [
        textwrap.wrap(title, size or 1)[::-1] for title, size in zip(titles, widths, strict=True)
    ]
    yield from map(format_line, reversed(list(zip_longest(*headings, fillvalue=""))))
    separator = format_line(["-" * size for size in widths])
    yield separator
    yield from map(format_line, rows[: len(visible_rows)])
    if hidden_count := len(table.rows) - len(visible_rows):
        yield f"... and {hidden_count:,} more; --csv --table {table.name} lists them all"
    if table.total:
        yield separator
        yield format_line(rows[-1])
