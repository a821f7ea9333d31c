"""`corepair billing`: reports, reconciliation and closed periods of a running service."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import msgspec

from corepair.cli.client import OperatorClient, connect_to_service
from corepair.cli.options import SERVER_HELP
from corepair.cli.parsing import Command
from corepair.cli.report_output import STDOUT, ReportOutput, add_report_options
from corepair.formats.documents import read_file, replace_file
from corepair.placement.errors import InputError
from corepair.reports.billing import (
    build_periods_report,
    build_reconciliation_report,
    build_statement_report,
)
from corepair.reports.report import Report
from corepair.reports.spreadsheet import render_csv
from corepair.reports.statement import ClosedPeriod, Reconciliation, Statement

_PERIOD_OPTIONS = ("start", "end", "zone")
_OPTIONS_BY_ACTION = {
    "report": (*_PERIOD_OPTIONS, "tenant", "vms", "core_hour_cost"),
    "reconcile": (*_PERIOD_OPTIONS, "bill", "nova", "tolerance_hours"),
    "close": _PERIOD_OPTIONS,
    "periods": (),
}


# Not a group, because every option may precede the action.
@click.command("billing", cls=Command)
@click.argument(
    "action",
    type=click.Choice(_OPTIONS_BY_ACTION),
    default="report",
    help="report (the default), reconcile with a bill, close a period, or list closed periods",
)
@click.argument("bill", required=False, help="reconcile: a CSV file or workbook")
@click.option("--start", metavar="TIME", help="2026-03 alone is all of March (default: this month)")
@click.option("--end", metavar="TIME", help="exclusive (default: now)")
@click.option("--zone", help="for times with no offset (default: the service's)")
@click.option("--tenant", help="report: only this tenant")
@click.option("--vms", is_flag=True, help="report: add a line for each VM")
@click.option("--core-hour-cost", metavar="AMOUNT", help="report: the cost of a physical core")
@click.option("--nova", is_flag=True, help="reconcile: with Nova's tenant usage")
@click.option("--tolerance-hours", metavar="H", help="reconcile: for each VM (default: 0.1)")
@add_report_options
@click.option("--server", metavar="URL", help=SERVER_HELP)
def command(action: str, server: str | None, output: ReportOutput, **options: Any) -> int:
    output.resolve_targets()
    query = _build_query(action, options)
    client = connect_to_service(server)
    if action == "report":
        return _write_statement(client, query, output)
    if action == "reconcile":
        report = _reconcile_bill(client, query)
    elif action == "close":
        period = client.post("/v1/billing/periods", query)
        report = replace(build_periods_report([msgspec.convert(period, ClosedPeriod)]), data=period)
    else:
        periods = list(client.iter_items("/v1/billing/periods"))
        report = build_periods_report(msgspec.convert(periods, list[ClosedPeriod]))
        report = replace(report, data={"periods": periods})
    return output.write_report(report)


def _build_query(action: str, options: dict[str, Any]) -> dict[str, Any]:
    """Reject options of other actions: `close --tenant` must not close for every tenant."""
    query = {key: value for key, value in options.items() if value not in (None, False)}
    for key in query:
        if key not in _OPTIONS_BY_ACTION[action]:
            label = "a file" if key == "bill" else "--" + key.replace("_", "-")
            raise InputError(f"`billing {action}` does not take {label}")
    if action == "close" and not options["start"]:
        raise InputError("name the period to close, as in --start 2026-03")
    if action == "reconcile" and bool(options["bill"]) == options["nova"]:
        raise InputError("reconcile needs either the file of what was billed, or --nova")
    return query


def _write_statement(client: OperatorClient, query: dict[str, Any], output: ReportOutput) -> int:
    query["vms"] = "vms" in query or output.table == "vms"
    statement = msgspec.json.decode(client.download("/v1/reports/billing", **query), type=Statement)
    if output.csv and output.csv != STDOUT:
        # The file gets every column; the terminal gets only those that fit.
        csv_table = build_statement_report(statement, all_columns=True).get_table(output.table)
        replace_file(Path(output.csv), render_csv(csv_table).encode())
        output = replace(output, csv=None, table=None)
    report = build_statement_report(statement, all_columns=bool(output.csv))
    data = msgspec.to_builtins(statement) if output.json else {}
    return output.write_report(replace(report, data=data))


def _reconcile_bill(client: OperatorClient, query: dict[str, Any]) -> Report:
    bill_path = query.pop("bill", None)
    path = "/v1/reports/billing/reconciliation"
    if query.pop("nova", False):
        document = client.get(path + "/nova", **query)
    else:
        query["source"] = Path(bill_path).name.strip()
        data, headers = read_file(bill_path), {"Content-Type": "text/csv"}
        document = client.request_json("POST", path, params=query, data=data, headers=headers)
    return replace(
        build_reconciliation_report(msgspec.convert(document, Reconciliation)), data=document
    )
