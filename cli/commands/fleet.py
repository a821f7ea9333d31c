"""`corepair fleet`: operations on the service's whole fleet."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from corepair.cli.client import RequestError
from corepair.cli.options import drop_unset_options
from corepair.cli.output import EXIT_INCOMPLETE, EXIT_SUCCESS, print_json
from corepair.cli.records import MAX_LISTED_NAMES, Record, print_records
from corepair.cli.service_group import ServiceContext, ServiceGroup
from corepair.cli.tier_impact import format_repair_job
from corepair.placement.errors import InputError
from corepair.placement.formatting import format_count
from corepair.solver.strategy import STRATEGIES

_SECTIONS = ("tiers", "tenants", "groups", "hosts", "vms")
_CONFLICT_MESSAGES = {
    "changed": "{key} is {service_value} in the service, {file_value} in the file",
    "deleted": "deleted in the service",
    "missing_reference": "{key} {file_value} was deleted in the service",
}

command = ServiceGroup("fleet", default_action="status")


@command.command("status")
@click.pass_obj
def show_status(service: ServiceContext) -> None:
    """show a summary of the fleet"""
    service.print_record(service.client.get("/v1/fleet/summary"))


@command.command("load")
@click.argument("path", type=Path, metavar="FLEET")
@click.option("--dry-run", is_flag=True, help="show the result, change nothing")
@click.option(
    "--overwrite", is_flag=True, help="also apply values that undo changes made through the service"
)
@click.pass_obj
def load_fleet(service: ServiceContext, path: Path, dry_run: bool, overwrite: bool) -> int:
    """add or update a fleet file's entries; keeps changes made through the service"""
    from corepair.formats.documents import read_file

    client, headers = service.client, {"Content-Type": "application/yaml"}
    query = drop_unset_options(overwrite=overwrite or None, dry_run=dry_run or None)
    try:
        result = client.request_json(
            "POST", "/v1/fleet", data=read_file(path), headers=headers, params=query
        )
    except RequestError as error:
        if str(error).startswith("fleet:"):
            raise InputError(f"{path}{str(error).removeprefix('fleet')}") from None
        raise
    lines = [
        f"{section}: "
        + ", ".join(f"{count:,} {outcome}" for outcome, count in result[section].items() if count)
        for section in _SECTIONS
        if any(result[section].values())
    ]
    if kept_count := result["boundaries_kept"]:
        lines.append(f"{kept_count:,} VMs keep a stronger boundary than the file gives them.")
    lines = [*(lines or ["The file holds nothing."]), *_format_conflicts(result)]
    if dry_run:
        lines.append("Dry run: nothing was changed.")
    service.print_result(result, *lines, *format_repair_job(result))
    return EXIT_INCOMPLETE if result["conflict_count"] and not overwrite else EXIT_SUCCESS


def _format_conflicts(result: Record) -> Iterator[str]:
    if not (count := result["conflict_count"]):
        return
    outcome = "overwritten" if result["overwrite"] else "not applied without --overwrite"
    yield f"{format_count(count, 'conflict')} with changes made through the service, {outcome}:"
    for conflict in result["conflicts"][:MAX_LISTED_NAMES]:
        values = {
            key: json.dumps(conflict[key], ensure_ascii=False)
            for key in ("name", "file_value", "service_value")
        }
        template = "  {section} {name}: " + _CONFLICT_MESSAGES[conflict["reason"]]
        yield template.format_map(conflict | values)
    if count > MAX_LISTED_NAMES:
        yield f"  --json lists the first {len(result['conflicts']):,}."


@command.command("export")
@click.option(
    "--output", type=Path, metavar="FLEET", help="JSON or YAML, by its name; default: print JSON"
)
@click.pass_obj
def export_fleet(service: ServiceContext, output: Path | None) -> None:
    """write the live fleet as a fleet file"""
    data = service.client.download("/v1/fleet")
    if output is None:
        print(data.decode())
        return
    from corepair.formats.fleet_file import parse_fleet, write_fleet

    fleet = parse_fleet(data, "the live fleet")
    write_fleet(fleet, output, explicit_state=True)
    result = {"output": output, "hosts": len(fleet.hosts), "vms": len(fleet.vms)}
    message = "Wrote {hosts:,} hosts and {vms:,} VMs to {output}.".format(**result)
    service.print_result(result, message)


@command.command("place")
@click.option("--strategy", type=click.Choice(STRATEGIES))
@click.option("--time-limit", type=float, metavar="S")
@click.option("--apply", is_flag=True, help="commit the placements, not only show them")
@click.pass_obj
def place_vms(service: ServiceContext, /, **options: Any) -> int:
    """choose hosts for all unplaced VMs in one batch"""
    job = service.client.post("/v1/packings", drop_unset_options(**options))
    result = service.client.wait_for_job(job)
    placements, unplaced = result["placements"], result["unplaced"]
    if service.json_output:
        print_json(result)
    else:
        if unplaced:
            rejections = ({"vm": vm, "reason": reason} for vm, reason in unplaced.items())
            print_records(rejections, "vm reason")
        verb = "Placed" if result["applied"] else "With --apply this would place"
        print(f"{verb} {len(placements):,} of {len(placements) + len(unplaced):,} VMs.")
    return EXIT_INCOMPLETE if unplaced else EXIT_SUCCESS


@command.command("pause")
@click.argument("reason")
@click.pass_obj
def pause_placements(service: ServiceContext, reason: str) -> None:
    """refuse placements and migrations until `resume`, or a full sync with OpenStack"""
    service.client.put("/v1/fleet/pause", {"reason": reason})
    service.print_result({"paused": True}, "Placements are paused.")


@command.command("resume")
@click.pass_obj
def resume_placements(service: ServiceContext) -> None:
    """allow placements again; after a restore, only once the service knows every VM"""
    service.client.delete("/v1/fleet/pause")
    service.print_result({"paused": False}, "Placements are allowed.")
