"""Prints the impact of a tier change on the fleet, as a preview or after it is saved."""

from collections.abc import Iterator

import click

from corepair.cli.records import MAX_LISTED_NAMES, Record
from corepair.cli.service_group import ServiceContext
from corepair.placement.formatting import format_count, format_truncated_list

preview_option = click.option("--preview", is_flag=True, help="show the cost and change nothing")
lower_vms_option = click.option(
    "--lower-vms", is_flag=True, help="also give existing VMs a weaker boundary"
)


def format_repair_job(result: Record) -> list[str]:
    if result["repair_job"] is None:
        return []
    return [f"Job {result['repair_job']} plans the repair: see `corepair plans`, then approve it."]


def print_impact_preview(service: ServiceContext, impact: Record) -> None:
    service.print_result(impact, "A preview: nothing was changed.", *_format_impact(impact))


def print_saved_change(service: ServiceContext, result: Record, headline: str) -> None:
    """The response to a tenant's token has no `effect`, because that would reveal hosts."""
    impact_lines = _format_impact(result["effect"]) if result["effect"] else ()
    service.print_result(result, headline, *impact_lines, *format_repair_job(result))


def _format_impact(impact: Record) -> Iterator[str]:
    yield (
        "{vms_raised:,} VMs raised, {vms_lowered:,} lowered: "
        "{cores_added:+,} cores, {stranded_threads_added:+,} stranded threads."
    ).format(**impact)
    if overfull_hosts := impact["overfull_hosts"]:
        yield f"Overfull hosts: {format_truncated_list(overfull_hosts, MAX_LISTED_NAMES)}."
    if required_moves := impact["must_move"]:
        yield f"{format_count(len(required_moves), 'VM')} must move:"
        for move in required_moves[:MAX_LISTED_NAMES]:
            yield "  {vm} on {host}: {reason}".format(**move)
        if len(required_moves) > MAX_LISTED_NAMES:
            yield "  --json lists them all."
