"""Renders a report in the requested output format."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from corepair.reports.report import Report
from corepair.reports.spreadsheet import render_csv

OutputFormat = Literal["json", "csv", "html"]

MEDIA_TYPES: Mapping[OutputFormat, str] = {
    "json": "application/json",
    "csv": "text/csv; charset=utf-8",
    "html": "text/html; charset=utf-8",
}


def render_report(report: Report, output_format: OutputFormat, table: str | None = None) -> bytes:
    """`table` selects the table for CSV. JSON encodes a `Decimal` as an exact number."""
    if output_format == "json":
        return msgspec.json.Encoder(decimal_format="number").encode(report.data)
    if output_format == "csv":
        return render_csv(report.get_table(table)).encode()
    from corepair.reports.html_page import render_page  # Lazy, to keep startup fast.

    return render_page(report).encode()
