"""`corepair check`."""

from dataclasses import asdict

import click

from corepair.cli.fleet_source import FleetSource, add_fleet_source_options
from corepair.cli.options import json_option
from corepair.cli.output import (
    EXIT_INCOMPLETE,
    EXIT_SUCCESS,
    get_console,
    print_json,
    print_omitted_count,
)
from corepair.cli.parsing import Command
from corepair.placement.checker import Violation, find_soft_group_violations, find_violations
from corepair.placement.errors import InputError, format_unknown_name
from corepair.placement.occupancy import Occupancy

_MAX_LISTED_VIOLATIONS = 30


@click.command("check", cls=Command)
@add_fleet_source_options
@click.option("--host", "hosts", multiple=True, help="draw this host's cores; may be repeated")
@json_option
def command(source: FleetSource, hosts: tuple[str, ...], json_output: bool) -> int:
    fleet = source.load_fleet()
    for name in hosts:
        if name not in fleet.hosts:
            raise InputError(f"--host: {format_unknown_name('host', name, fleet.hosts)}")
    occupancy = Occupancy(fleet)
    hard_violations, soft_violations = (
        find_violations(occupancy),
        find_soft_group_violations(occupancy),
    )
    unplaced = [vm.name for vm in fleet.vms.values() if vm.host is None]
    if json_output:
        print_json(
            {
                "violations": list(map(asdict, hard_violations)),
                "unmet_preferences": list(map(asdict, soft_violations)),
                "stranded_threads": occupancy.stranded_threads,
                "hosts": len(fleet.hosts),
                "hosts_used": occupancy.hosts_used,
                "vms": len(fleet.vms),
                "unplaced": unplaced,
            }
        )
    else:
        from corepair.reports.core_map_terminal import render_core_maps

        console = get_console()
        console.print(render_core_maps(occupancy, console.width, list(hosts) or None))
        console.print(
            f"\nVMs: {len(fleet.vms) - len(unplaced):,} placed, {len(unplaced):,} without a host"
            f"\nHosts in use: {occupancy.hosts_used:,} of {len(fleet.hosts):,}"
            f"\nStranded threads: {occupancy.stranded_threads:,}"
        )
        if soft_violations:
            _print_violations("Soft groups not met", soft_violations, "yellow")
        _print_violations("Violations", hard_violations, "red" if hard_violations else "green")
    return EXIT_INCOMPLETE if hard_violations else EXIT_SUCCESS


def _print_violations(title: str, rule_violations: list[Violation], style: str) -> None:
    console = get_console()
    console.print(f"{title}: {len(rule_violations):,}", style=style)
    for violation in rule_violations[:_MAX_LISTED_VIOLATIONS]:
        console.print(f"  {violation.message}", soft_wrap=True)
    print_omitted_count(len(rule_violations) - _MAX_LISTED_VIOLATIONS)
