"""Renders a report as HTML: a fragment for the dashboard, or a self-contained page."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from markupsafe import Markup, escape

from corepair.reports.charts import render_chart
from corepair.reports.markup import build_element
from corepair.reports.report import Cell, Chart, Figures, Note, Part, Report, Table, format_cell

STYLESHEET_PATH = Path(__file__).with_name("report.css")
"""Styles only what is inside a fragment, so that another page can link it."""

_MAX_ROWS_WITHOUT_SCROLLING = 40


def build_content_security_policy() -> str:
    """Allows the stylesheet that `render_page` inlines, and nothing else."""
    digest = base64.b64encode(hashlib.sha256(_read_stylesheet().encode()).digest()).decode()
    return f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"


def _read_stylesheet() -> Markup:
    return Markup(STYLESHEET_PATH.read_text(encoding="utf-8"))


def render_page(report: Report) -> str:
    head = Markup(
        '<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
    ).format(build_content_security_policy())
    page = build_element(
        "html",
        build_element(
            "head",
            head,
            build_element("title", report.title),
            build_element("style", _read_stylesheet()),
        ),
        build_element("body", build_element("main", render_fragment(report)), class_="report-page"),
        lang="en",
    )
    return f"<!doctype html>\n{page}\n"


def render_fragment(report: Report, level: int = 1) -> Markup:
    """Return an `article` element whose title is a heading of `level`."""
    header = [build_element(f"h{level}", report.title, class_="title")]
    if report.subtitle:
        header.append(build_element("p", report.subtitle, class_="subtitle"))
    parts = _render_parts(report.parts)
    return build_element("article", build_element("header", *header), *parts, class_="report")


def _render_parts(parts: Sequence[Part]) -> Iterator[Markup]:
    for are_charts, consecutive_parts in groupby(parts, lambda part: isinstance(part, Chart)):
        rendered_parts = map(render_part, consecutive_parts)
        yield from (
            [build_element("div", *rendered_parts, class_="charts")]
            if are_charts
            else rendered_parts
        )


def render_part(part: Part) -> Markup:
    """The stylesheet applies to the result only inside an element of class `report`."""
    if isinstance(part, Note):
        prefix = build_element("strong", "Warning: ") if part.kind == "warning" else ""
        return build_element("p", prefix, part.text, class_=f"note {part.kind}")
    if isinstance(part, Figures):
        tiles = (
            build_element(
                "div",
                build_element("dt", column.title),
                build_element("dd", format_cell(cell, column)),
            )
            for column, cell in part.items
        )
        return build_element("dl", *tiles, class_="figures")
    if isinstance(part, Table):
        return _render_table(part) if part.rows else Markup()
    return render_chart(part) if part.labels else Markup()


def _render_table(table: Table) -> Markup:
    css_classes = [
        "number" if table.is_numeric(index) else "text" for index in range(len(table.columns))
    ]

    def render_row(cells: Sequence[Cell]) -> Markup:
        # Avoids `build_element`, which is several times slower over a long table.
        cell_markup = "".join(
            f'<td class="{css_class}">{escape(format_cell(cell, column))}</td>'
            for cell, column, css_class in zip(cells, table.columns, css_classes, strict=True)
        )
        return Markup(f"<tr>{cell_markup}</tr>")

    headings = (
        build_element("th", column.title, scope="col", class_=css_class)
        for column, css_class in zip(table.columns, css_classes, strict=True)
    )
    scrolls = len(table.rows) > _MAX_ROWS_WITHOUT_SCROLLING
    row_count_text = f" ({len(table.rows):,} rows)" * scrolls
    table_markup = build_element(
        "table",
        build_element("caption", table.title, row_count_text) if table.title else "",
        build_element("thead", build_element("tr", *headings)),
        build_element("tbody", *map(render_row, table.rows)),
        build_element("tfoot", render_row(table.total)) if table.total else "",
    )
    name, css_class = table.title or table.name, "scroll" + " long" * scrolls
    return build_element(
        "div", table_markup, class_=css_class, role="region", aria_label=name, tabindex=0
    )
