"""The options that select a report's formats and destinations, and the writer for them."""

import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import click
import msgspec

from corepair.cli.options import json_option
from corepair.cli.output import EXIT_INCOMPLETE, EXIT_SUCCESS
from corepair.cli.output_paths import validate_output_path
from corepair.formats.documents import replace_file
from corepair.placement.errors import InputError
from corepair.reports.output import OutputFormat, render_report
from corepair.reports.report import Report

STDOUT = "-"

_OPTIONAL_FILE: dict[str, Any] = {"is_flag": False, "flag_value": STDOUT, "metavar": "[FILE]"}
csv_option = click.option("--csv", help="print or write one table as CSV", **_OPTIONAL_FILE)
html_option = click.option("--html", help="print or write a standalone report", **_OPTIONAL_FILE)


@dataclass(frozen=True, slots=True)
class ReportOutput:
    """`csv` and `html` are each a path, `STDOUT` or None."""

    json: bool = False
    csv: str | None = None
    html: str | None = None
    table: str | None = None

    def resolve_targets(self, input_paths: Sequence[str] = ()) -> dict[OutputFormat, str]:
        """Return each requested format's target. Call it before slow work, to fail early."""
        all_targets: dict[OutputFormat, str | None] = {
            "json": STDOUT if self.json else None,
            "csv": self.csv,
            "html": self.html,
        }
        targets = {format: target for format, target in all_targets.items() if target}
        if len({Path(target).resolve() for target in targets.values()}) < len(targets):
            raise InputError("two formats have the same destination; give --csv or --html a file")
        if self.table is not None and "csv" not in targets:
            raise InputError("--table chooses the table for --csv; add --csv")
        for format, target in targets.items():
            if target != STDOUT:
                validate_output_path(f"--{format}", target, input_paths)
        return targets

    def write_report(self, report: Report) -> int:
        """Write `report` in every requested format, and return the command's exit status."""
        body_by_target = {}
        for format, target in self.resolve_targets().items():
            body = render_report(report, format, self.table)
            body_by_target[target] = msgspec.json.format(body) + b"\n" if format == "json" else body
        stdout_body = body_by_target.pop(STDOUT, None)
        for target, body in body_by_target.items():
            replace_file(Path(target), body)
        if stdout_body is None:
            from corepair.reports.terminal import render_text

            width = min(shutil.get_terminal_size((100, 0)).columns, 120)
            sys.stdout.write(render_text(report, width))
        else:
            sys.stdout.flush()
            sys.stdout.buffer.write(stdout_body)
        return EXIT_SUCCESS if report.complete else EXIT_INCOMPLETE


def add_report_options(callback: Callable[..., int]) -> Callable[..., int]:
    """Add `--json`, `--csv`, `--html` and `--table`, and pass them to `callback` as `output`."""

    @json_option
    @csv_option
    @html_option
    @click.option("--table", metavar="NAME", help="the table for --csv (default: the first)")
    @wraps(callback)
    def invoke_callback(
        json_output: bool, csv: str | None, html: str | None, table: str | None, **options: Any
    ) -> int:
        return callback(output=ReportOutput(json_output, csv, html, table), **options)

    return invoke_callback
