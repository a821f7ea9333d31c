"""`corepair rebalance`."""

from typing import Any

import click

from corepair.cli.client import connect_to_service
from corepair.cli.fleet_source import FleetSource, add_fleet_source_options
from corepair.cli.interrupts import defer_first_interrupt
from corepair.cli.options import json_option
from corepair.cli.output import (
    EXIT_INCOMPLETE,
    EXIT_SUCCESS,
    get_console,
    print_json,
    show_progress,
)
from corepair.cli.output_paths import validate_output_path
from corepair.cli.parsing import Command
from corepair.cli.plan_output import print_plan
from corepair.cli.stored_plans import print_stored_plan, propose_plan
from corepair.formats.fleet_file import write_fleet
from corepair.placement.formatting import format_count
from corepair.placement.plan import GOALS, WaveLimits, deserialize_plan, serialize_plan
from corepair.solver.planners.request import DEFAULT_TIME_LIMIT, RebalanceRequest

_DEFAULT_LIMITS = WaveLimits()


@click.command("rebalance", cls=Command)
@add_fleet_source_options
@click.option(
    "--goal", required=True, type=click.Choice(GOALS), help="every goal first repairs violations"
)
@click.option("--host", "hosts", multiple=True, help="empty this host; may be repeated")
@click.option("--max-moves", type=int, metavar="N", help="the maximum of migrations in the plan")
@click.option(
    "--time-limit",
    type=float,
    metavar="S",
    help=f"stop searching after this many seconds (default: {DEFAULT_TIME_LIMIT:.0f})",
)
@click.option(
    "--parallel",
    default=_DEFAULT_LIMITS.total,
    metavar="N",
    help=f"concurrent moves in total (default: {_DEFAULT_LIMITS.total})",
)
@click.option(
    "--parallel-per-host",
    default=_DEFAULT_LIMITS.per_host,
    metavar="N",
    help=f"concurrent moves to or from one host (default: {_DEFAULT_LIMITS.per_host})",
)
@click.option(
    "--headroom",
    default=0.0,
    metavar="SHARE",
    help="leave this share of each host's cores and memory free, such as 0.1",
)
@click.option(
    "--n-plus-one/--no-n-plus-one",
    default=None,
    help="keep capacity to restart any one host's VMs (default: only with --server)",
)
@click.option("--spare-hosts", default=0, metavar="N", help="keep this many empty hosts on")
@click.option(
    "--evacuate/--no-evacuate",
    default=True,
    help="plan restarts for the VMs of hosts that are down (default: yes)",
)
@click.option("--output", metavar="FLEET", help="write the fleet with the plan applied")
@json_option
def command(
    source: FleetSource,
    hosts: tuple[str, ...],
    parallel: int,
    parallel_per_host: int,
    n_plus_one: bool | None,
    output: str | None,
    json_output: bool,
    **request_fields: Any,
) -> int:
    request = RebalanceRequest(
        hosts=tuple(dict.fromkeys(hosts)),
        limits=WaveLimits(parallel_per_host, parallel),
        n_plus_one=source.is_live if n_plus_one is None else n_plus_one,
        **request_fields,
    )
    validate_output_path("--output", output)
    if source.is_live:
        document = propose_plan(connect_to_service(source.server_url), request)
        plan = deserialize_plan(document)
        fleet = source.load_fleet() if output else None
    else:
        from corepair.solver.planners.rebalance import plan_rebalance

        fleet = source.load_fleet()
        with defer_first_interrupt() as should_stop, show_progress("Planning") as update_progress:
            plan = plan_rebalance(
                fleet, request, lambda stage: update_progress(stage, None), should_stop
            )
        document = serialize_plan(plan)
    if fleet is not None and output:
        write_fleet(plan.apply_to_fleet(fleet), output)
    if json_output:
        print_json(document)
    else:
        if source.is_live:
            print_stored_plan(document)
        else:
            print_plan(plan)
        if fleet is not None and (count := sum(vm.host is None for vm in fleet.vms.values())):
            unplaced = format_count(count, "VM")
            get_console().print(f"Left out: {unplaced} with no host; see corepair place.")
        if output:
            get_console().print(f"Wrote {output}", soft_wrap=True)
    return EXIT_SUCCESS if plan.complete else EXIT_INCOMPLETE
