"""`corepair import`."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any, get_args

import click

from corepair.cli.options import json_option
from corepair.cli.output import build_table, get_console, print_json, show_progress
from corepair.cli.output_paths import validate_output_path
from corepair.cli.parsing import Command
from corepair.formats.documents import read_file
from corepair.formats.fleet_file import write_fleet
from corepair.formats.inventory.fleet_builder import ImportOptions
from corepair.formats.inventory.importer import ImportResult, import_files
from corepair.formats.values import parse_decimal
from corepair.placement.formatting import format_truncated_list
from corepair.placement.model import BOUNDARIES, HostBoundary, Scheduler


@click.command("import", cls=Command, epilog="A value in an export overrides its option.")
@click.argument(
    "paths", nargs=-1, required=True, metavar="FILE...", help="xlsx, CSV or JSON, in any order"
)
@click.option("--output", required=True, metavar="FLEET", help="the fleet file to write")
@json_option
@click.option(
    "--boundary",
    type=click.Choice(get_args(HostBoundary)),
    help="of hosts: host (no isolation), vm (core scheduling, SCAv2), process (SMT off, SCAv1)",
)
@click.option("--threads-per-core", type=int, metavar="N")
@click.option(
    "--scheduler", type=click.Choice(get_args(Scheduler)), help="esxi for RVTools, else linux"
)
@click.option("--cpu-ratio", type=parse_decimal, metavar="R", help="overcommit of cores (1)")
@click.option("--memory-ratio", type=parse_decimal, metavar="R", help="overcommit of memory (1)")
@click.option("--vm-boundary", type=click.Choice(BOUNDARIES), help="of VMs (vm)")
@click.option("--tenant-column", metavar="NAME", help="the column that holds VMs' tenants")
@click.option("--powered-off", is_flag=True, help="keep RVTools' powered-off VMs")
@click.option("--encoding", help="of CSV files that are not Unicode or Windows-1252")
def command(paths: tuple[str, ...], output: str, json_output: bool, **options: Any) -> None:
    validate_output_path("--output", output, paths)
    with show_progress("reading the exports"):
        result = import_files(((path, read_file(path)) for path in paths), ImportOptions(**options))
    write_fleet(result.fleet, output)
    if json_output:
        print_json(
            {
                "output": output,
                "hosts": len(result.fleet.hosts),
                "vms": len(result.fleet.vms),
                "tables": [{"source": source, "holds": kind} for source, kind in result.tables],
                "left_out": list(map(asdict, result.skipped_rows)),
                "notes": result.notes,
            }
        )
    else:
        _print_summary(result, output)


def _print_summary(result: ImportResult, output_path: str) -> None:
    console, fleet = get_console(), result.fleet
    for source, kind in result.tables:
        console.print(f"Read {kind} from {source}", soft_wrap=True)
    console.print(
        f"Wrote {output_path}. Hosts: {len(fleet.hosts):,}. VMs: {len(fleet.vms):,}.", style="bold"
    )
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for row in result.skipped_rows:
        names_by_reason[row.reason].append(row.name or row.place)
    if names_by_reason:
        rows = (
            (len(names), reason, format_truncated_list(names))
            for reason, names in names_by_reason.items()
        )
        console.print()
        console.print(build_table(("Rows", "Left out because", "Names (--json lists all)"), rows))
    for note in result.notes:
        console.print(f"\n{note}", style="yellow", soft_wrap=True)
