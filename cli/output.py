"""Terminal output. Results go to standard output, and progress to standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

EXIT_SUCCESS = 0
EXIT_INCOMPLETE = 1
"""The input was valid, but part of the request could not be satisfied."""

ProgressCallback = Callable[[str, float | None], None]
"""Takes the current stage and, if known, the completed fraction of the work."""


def print_json(result: object) -> None:
    """Print `result` on one line. Decimals, dates and other non-JSON values become strings."""
    print(json.dumps(result, default=str, allow_nan=False))


def print_result(json_output: bool, result: object, *lines: str) -> None:
    """Print `result` if `json_output` is set, and otherwise `lines`."""
    if json_output:
        print_json(result)
    else:
        print(*lines, sep="\n")


@cache
def get_console() -> "Console":
    """Markup is off, so that users' text stays text. Style with `rich.text.Text`."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else 160
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_omitted_count(count: int) -> None:
    """End a truncated list. Prints nothing unless `count` is positive."""
    if count > 0:
        get_console().print(f"  and {count:,} more; --json lists them all")


def build_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """A table for `get_console().print`. Columns that hold a number are aligned right."""
    from rich import box
    from rich.table import Table

    row_list = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column_index, header in enumerate(headers):
        is_numeric = any(type(row[column_index]) in (int, float, Decimal) for row in row_list)
        table.add_column(header, justify="right" if is_numeric else "left", overflow="fold")
    for row in row_list:
        table.add_row(*map(_format_cell, row))
    return table


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.2f}"
    return "" if value is None else str(value)


@contextmanager
def show_progress(description: str) -> Iterator[ProgressCallback]:
    """Show a transient progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _stage, _fraction: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TimeElapsedColumn(),
    )
    display = bars.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    )
    with display:
        task = display.add_task(description, total=None)

        def update_progress(stage: str, fraction: float | None) -> None:
            display.update(
                task, description=stage, completed=fraction, total=None if fraction is None else 1
            )

        yield update_progress
