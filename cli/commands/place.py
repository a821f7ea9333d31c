"""`corepair place`."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from corepair.cli.client import connect_to_service
from corepair.cli.fleet_source import FleetSource, add_fleet_source_options
from corepair.cli.interrupts import defer_first_interrupt
from corepair.cli.options import json_option
from corepair.cli.output import (
    EXIT_INCOMPLETE,
    EXIT_SUCCESS,
    build_table,
    get_console,
    print_json,
    print_omitted_count,
    show_progress,
)
from corepair.cli.output_paths import validate_output_path
from corepair.cli.parsing import Command
from corepair.formats.fleet_file import write_fleet
from corepair.placement.errors import InputError
from corepair.placement.formatting import format_truncated_list
from corepair.placement.model import Fleet
from corepair.placement.occupancy import Occupancy
from corepair.solver.strategy import STRATEGIES, Strategy

_MAX_LISTED_PLACEMENTS = 30
_MAX_LISTED_REASONS = 15
_MAX_NAMES_PER_REASON = 3
_STATUS_MESSAGES = {
    "optimal": "optimal",
    "feasible": "not proved optimal",
    "time_limit": "the best before the time limit",
    "stopped": "the best before the interrupt",
}


@click.command("place", cls=Command)
@add_fleet_source_options
@click.option(
    "--strategy",
    type=click.Choice(STRATEGIES),
    help="pack: the fewest hosts. spread: the most even load. balanced (the default): pack up to"
    " the physical cores, and spread overcommit",
)
@click.option("--time-limit", type=float, metavar="S", help="search for at most this many seconds")
@click.option("--output", type=Path, metavar="FLEET", help="write the fleet with its VMs placed")
@click.option("--apply", is_flag=True, help="with --server, commit the placements there")
@json_option
def command(
    source: FleetSource,
    strategy: Strategy | None,
    time_limit: float | None,
    output: Path | None,
    apply: bool,
    json_output: bool,
) -> int:
    if apply and not source.is_live:
        raise InputError("--apply needs --server. To save the placements in a file, use --output")
    validate_output_path("--output", output)
    needs_placed_fleet = output is not None or not json_output
    if source.is_live:
        client = connect_to_service(source.server_url)
        body = {"strategy": strategy, "time_limit": time_limit, "apply": apply}
        result = client.wait_for_job(client.post("/v1/packings", body))
        fleet = source.load_fleet() if needs_placed_fleet else Fleet()
    else:
        fleet = source.load_fleet()
        result = _pack_locally(fleet, strategy or "balanced", time_limit)
    if needs_placed_fleet:
        # A live fleet may have changed since the job read it.
        placements = {
            name: host
            for name, host in result["placements"].items()
            if name in fleet.vms and fleet.vms[name].host is None and host in fleet.hosts
        }
        fleet = fleet.with_placements(placements)
    if output:
        write_fleet(fleet, output)
    if json_output:
        print_json(result)
    else:
        _print_packing(fleet, result)
        if output:
            get_console().print(f"Wrote {output}", soft_wrap=True)
        if source.is_live and result["placements"] and not apply:
            get_console().print("Nothing was changed. Add --apply to commit placements.")
    return EXIT_INCOMPLETE if result["unplaced"] else EXIT_SUCCESS


def _pack_locally(fleet: Fleet, strategy: Strategy, time_limit: float | None) -> dict[str, Any]:
    from corepair.solver.planners.pack.planner import pack_fleet, serialize_packing

    with defer_first_interrupt() as should_stop, show_progress("placing") as update_progress:
        packing = pack_fleet(
            fleet, strategy, time_limit, lambda stage: update_progress(stage, None), should_stop
        )
    return serialize_packing(packing)


def _print_packing(fleet: Fleet, result: Mapping[str, Any]) -> None:
    from corepair.reports.core_map_terminal import render_core_maps

    console, placements, unplaced = get_console(), result["placements"], result["unplaced"]
    console.print(render_core_maps(Occupancy(fleet), console.width), end="\n\n")
    if 0 < len(placements) <= _MAX_LISTED_PLACEMENTS:
        vms = (fleet.vms[name] for name in placements if name in fleet.vms)
        rows = ((vm.name, vm.tenant, vm.vcpus, vm.boundary, vm.host) for vm in vms)
        console.print(build_table(("VM", "Tenant", "vCPUs", "Boundary", "Host"), rows))
        console.print()
    total = len(placements) + len(unplaced)
    lines = [
        f"Placed: {len(placements):,} of {total:,} VMs" if total else "Every VM has a host already",
        f"Hosts in use: {result['hosts_used']:,} of {len(fleet.hosts):,}"
        f" (no packing needs fewer than {result['hosts_bound']:,})",
        f"Stranded threads: {result['stranded_threads']:,}",
    ]
    if result["soft_group_misses"]:
        lines.append(f"VMs against a soft group: {result['soft_group_misses']:,}")
    lines.append(f"Result: {_format_status(result)}")
    console.print("\n".join(lines), soft_wrap=True)
    if unplaced:
        _print_rejections(unplaced)
    if len(placements) > _MAX_LISTED_PLACEMENTS:
        console.print("--json lists every placement, and --output saves them.", style="dim")


def _format_status(result: Mapping[str, Any]) -> str:
    status = _STATUS_MESSAGES[result["status"]]
    summary = f"{status} for {result['strategy']}, in {result['seconds']:.2f} s"
    if result["status"] == "optimal":
        return summary
    value, bound = result["value"], result["bound"]
    objective = {
        "vcpus_placed": f"{value:,} vCPUs placed, of at most {bound:,}",
        "soft_group_misses": f"{value:,} VMs against a soft group, of at least {bound:,}",
        "hosts_used": f"{value:,} hosts, of at least {bound:,}",
        "peak_load": f"the busiest host is at {value:.1%}, of at least {bound:.1%}",
    }[result["objective"]]
    return f"{summary}; {objective} (gap {result['gap']:.2%})"


def _print_rejections(reason_by_vm: Mapping[str, str]) -> None:
    console = get_console()
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in reason_by_vm.items():
        names_by_reason[reason].append(name)
    console.print(f"Not placed: {len(reason_by_vm):,}", style="red")
    by_frequency = sorted(names_by_reason.items(), key=lambda item: -len(item[1]))
    for reason, names in by_frequency[:_MAX_LISTED_REASONS]:
        console.print(
            f"  {format_truncated_list(names, _MAX_NAMES_PER_REASON)}: {reason}", soft_wrap=True
        )
    print_omitted_count(sum(len(names) for _, names in by_frequency[_MAX_LISTED_REASONS:]))
