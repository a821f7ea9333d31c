"""Renders charts as inline SVG. Series differ in hatching or dashes as well as in color."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from markupsafe import Markup

from corepair.reports.markup import build_element
from corepair.reports.report import (
    BarChart,
    Chart,
    Column,
    LineChart,
    Number,
    RangeChart,
    format_cell,
)

_WIDTH = 640
_CHARACTER_WIDTH = 8
"""An upper estimate in pixels, since no font metrics are available."""
_MAX_LABEL_LENGTH = 28
_BAR_HEIGHT = 20
_HATCHES = (
    "",
    "M-2 2l4-4M0 8l8-8M6 10l4-4",
    "M4 4h.1",
    "M-2 6l4 4M0 0l8 8M6-2l4 4",
    "M4 0v8",
    "M0 4h8",
)
_DASHES = ("", "8 4", "2 4", "12 4 2 4", "4 4", "16 4")


@dataclass(frozen=True, slots=True)
class _Scale:
    """Maps values from 0 to the last tick onto the coordinates from `start` to `stop`."""

    ticks: list[float]
    start: float
    stop: float

    def __call__(self, value: Number) -> float:
        return self.start + (self.stop - self.start) * max(float(value), 0) / self.ticks[-1]

    def format_ticks(self, axis: Column) -> Iterator[tuple[float, str]]:
        step = self.ticks[1] * (100 if axis.percent else 1)
        axis = replace(axis, places=max(-math.floor(math.log10(step) + 1e-9), 0))
        return ((self(tick), format_cell(tick, axis)) for tick in self.ticks)


def _compute_ticks(values: Sequence[Number]) -> list[float]:
    maximum = float(max(values, default=0)) or 1.0
    power = 10.0 ** math.floor(math.log10(maximum / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= maximum)
    if all(isinstance(value, int) for value in values):
        step = max(step, 1)
    return [step * tick_index for tick_index in range(math.ceil(maximum / step - 1e-9) + 1)]


def render_chart(chart: Chart) -> Markup:
    """Return a `figure` element. It needs the report stylesheet, and no script or inline style."""
    # Pattern ids are global to a page, which may hold charts of several reports.
    prefix = f"c{zlib.crc32(ascii(chart).encode()):x}-"
    if isinstance(chart, LineChart):
        shapes, height = _render_lines(chart)
    elif isinstance(chart, RangeChart):
        shapes, height = _render_ranges(chart)
    else:
        shapes, height = _render_bars(chart, prefix)
    svg = build_element(
        "svg", *shapes, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=chart.title
    )
    caption = build_element("figcaption", chart.title)
    return build_element("figure", caption, _render_legend(chart, prefix), svg, class_="chart")


def _render_legend(chart: Chart, prefix: str) -> Markup:
    if isinstance(chart, RangeChart) or len(chart.series) < 2:
        return Markup()
    entries = []
    for series_index, series in enumerate(chart.series):
        if isinstance(chart, LineChart):
            sample = _render_polyline(series_index, "0,7 32,7")
        else:
            sample = build_element(
                "rect", width=32, height=14, rx=2, fill=_format_fill(prefix, series_index)
            )
        swatch = build_element("svg", sample, viewBox="0 0 32 14", aria_hidden="true")
        entries.append(build_element("li", swatch, series.name))
    return build_element("ul", *entries, class_="legend")


def _format_fill(prefix: str, series_index: int) -> str:
    return f"url(#{prefix}{series_index % len(_HATCHES)})"


def _render_pattern(prefix: str, series_index: int) -> Markup:
    background = build_element("rect", width=8, height=8, class_=f"area series-{series_index}")
    hatch = build_element("path", d=_HATCHES[series_index], class_=f"hatch hatch-{series_index}")
    size = {"width": 8, "height": 8}
    return build_element(
        "pattern",
        background,
        hatch,
        id=f"{prefix}{series_index}",
        patternUnits="userSpaceOnUse",
        **size,
    )


def _render_polyline(series_index: int, points: str) -> Markup:
    series_index %= len(_DASHES)
    return build_element(
        "polyline",
        points=points,
        stroke_dasharray=_DASHES[series_index],
        class_=f"line series-{series_index}",
    )


def _render_text(
    text: str, x: float, y: float, anchor: str = "start", css_class: str = ""
) -> Markup:
    return build_element("text", text, x=x, y=y, text_anchor=anchor, class_=css_class)


def _render_row_axes(
    chart: BarChart | RangeChart, values: Sequence[Number], row_height: int, captions: Sequence[str]
) -> tuple[list[Markup], _Scale, int]:
    """Render the labels, grid and axis of a horizontal chart. Returns shapes, scale and height."""
    left = min(max(map(len, chart.labels), default=0), _MAX_LABEL_LENGTH) * _CHARACTER_WIDTH + 14
    right = max([4, *map(len, captions)]) * _CHARACTER_WIDTH + 12
    scale = _Scale(_compute_ticks(values), left, _WIDTH - right)
    bottom = row_height * len(chart.labels)
    shapes = []
    for x, tick in scale.format_ticks(chart.axis):
        shapes.append(build_element("line", x1=x, x2=x, y1=0, y2=bottom, class_="grid"))
        shapes.append(_render_text(tick, x, bottom + 16, "middle", "muted"))
    shapes.append(
        _render_text(chart.axis.title, (left + scale.stop) / 2, bottom + 35, "middle", "muted")
    )
    for label_index, label in enumerate(chart.labels):
        short_label = (
            label if len(label) <= _MAX_LABEL_LENGTH else label[: _MAX_LABEL_LENGTH - 1] + "…"
        )
        text = _render_text(short_label, left - 8, row_height * (label_index + 0.5) + 4, "end")
        shapes.append(build_element("g", build_element("title", label), text))
    return shapes, scale, bottom + 42


def _render_bars(chart: BarChart, prefix: str) -> tuple[list[Markup], int]:
    by_label = zip(*(series.values for series in chart.series), strict=True)
    # Each bar is a list of (series index, value) segments.
    bars = [
        bar
        for values in by_label
        for bar in (
            [list(enumerate(values))]
            if chart.stacked
            else [[segment] for segment in enumerate(values)]
        )
    ]
    totals: list[Number] = [sum(value for _, value in bar) for bar in bars]
    captions = [format_cell(total, chart.axis) for total in totals]
    bars_per_label = 1 if chart.stacked else len(chart.series)
    row_height = bars_per_label * (_BAR_HEIGHT + 2) + 10
    shapes, scale, height = _render_row_axes(chart, totals, row_height, captions)
    patterns = (
        _render_pattern(prefix, series_index)
        for series_index in range(len(_HATCHES))[: len(chart.series)]
    )
    shapes.append(build_element("defs", *patterns))
    for position, (bar, caption) in enumerate(zip(bars, captions, strict=True)):
        label_index, bar_index = divmod(position, bars_per_label)
        x, y = float(scale.start), label_index * row_height + bar_index * (_BAR_HEIGHT + 2) + 6
        for series_index, value in bar:
            width = scale(value) - scale.start
            name = f"{chart.labels[label_index]}, {chart.series[series_index].name}"
            tooltip = f"{name}: {format_cell(value, chart.axis)}"
            box = {"x": x, "y": y, "width": width, "height": _BAR_HEIGHT}
            fill = _format_fill(prefix, series_index)
            shapes.append(
                build_element(
                    "rect", build_element("title", tooltip), fill=fill, class_="bar", **box
                )
            )
            x += width
        shapes.append(_render_text(caption, x + 6, y + _BAR_HEIGHT - 6, css_class="value"))
    return shapes, height


def _render_ranges(chart: RangeChart) -> tuple[list[Markup], int]:
    formatted_ranges = (
        [format_cell(value, chart.axis) for value in bounds] for bounds in chart.ranges
    )
    captions = [
        mid if low == high else f"{mid} ({low} to {high})" for low, mid, high in formatted_ranges
    ]
    row_height = _BAR_HEIGHT + 12
    shapes, scale, height = _render_row_axes(
        chart, [high for _, _, high in chart.ranges], row_height, captions
    )
    for row_index, (low, expected, high) in enumerate(chart.ranges):
        y, left, right = row_height * (row_index + 0.5), scale(low), scale(high)
        band = {"x": left, "y": y - 6, "width": right - left, "height": 12, "rx": 3}
        shapes.append(build_element("rect", class_="band series-0", **band))
        shapes.append(
            build_element("circle", cx=scale(expected), cy=y, r=5, class_="area series-0")
        )
        shapes.append(_render_text(captions[row_index], right + 10, y + 4, css_class="value"))
    return shapes, height


def _render_lines(chart: LineChart) -> tuple[list[Markup], int]:
    bottom = 230
    scale = _Scale(
        _compute_ticks([value for series in chart.series for value in series.values]), bottom, 28
    )
    ticks = list(scale.format_ticks(chart.axis))
    label_width = max([1, *map(len, chart.labels)]) * _CHARACTER_WIDTH + 14
    left = max(max(len(tick) for _, tick in ticks) * _CHARACTER_WIDTH + 14, label_width / 2)
    right = _WIDTH - label_width / 2
    step = (right - left) / max(len(chart.labels) - 1, 1)
    shapes = [_render_text(chart.axis.title, 0, 12, css_class="muted")]
    for y, tick in ticks:
        shapes.append(build_element("line", x1=left, x2=right, y1=y, y2=y, class_="grid"))
        shapes.append(_render_text(tick, left - 8, y + 4, "end", "muted"))
    for index in range(0, len(chart.labels), math.ceil(label_width / max(step, 0.001))):
        shapes.append(
            _render_text(chart.labels[index], left + step * index, bottom + 18, "middle", "muted")
        )
    shapes.append(
        _render_text(chart.labels_title, (left + right) / 2, bottom + 37, "middle", "muted")
    )
    for index, series in enumerate(chart.series):
        points = [
            (left + step * point_index, scale(value))
            for point_index, value in enumerate(series.values)
        ]
        shapes.append(_render_polyline(index, " ".join(f"{x:.1f},{y:.1f}" for x, y in points)))
        for x, y in points[-1:]:
            css_class = f"area series-{index % len(_DASHES)}"
            shapes.append(build_element("circle", cx=x, cy=y, r=3.5, class_=css_class))
    return shapes, bottom + (44 if chart.labels_title else 26)
