"""Renders a table as CSV, escaping text that a spreadsheet would evaluate as a formula."""

import csv
import io
import re
from decimal import Decimal

from corepair.reports.report import Cell, Table

# In locales that split lines at semicolons or tabs, a cell can also start after one of those.
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])")


def render_csv(table: Table) -> str:
    """Text that would start a formula is prefixed with an apostrophe. Numbers are not rounded."""
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(_format_field(column.title) for column in table.columns)
    writer.writerows(map(_format_field, row) for row in table.rows)
    return output.getvalue()


def _format_field(cell: Cell) -> Cell:
    if isinstance(cell, str):
        return _FORMULA_START.sub(r"\1'", cell)
    if isinstance(cell, bool):
        return "true" if cell else "false"
    return f"{cell:f}" if isinstance(cell, Decimal) else cell
