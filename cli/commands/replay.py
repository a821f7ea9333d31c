"""`corepair replay`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from corepair.cli.garbage_collection import suspend_gc
from corepair.cli.options import json_option
from corepair.cli.output import (
    EXIT_INCOMPLETE,
    EXIT_SUCCESS,
    build_table,
    get_console,
    print_json,
    show_progress,
)
from corepair.cli.parsing import Command
from corepair.formats.fleet_file import read_fleet
from corepair.formats.trace import read_trace
from corepair.solver.analysis.replay import (
    BaselineResult,
    ReplayResult,
    replay_baselines,
    replay_trace,
)
from corepair.solver.strategy import STRATEGIES, Strategy

_HEADERS = ("Isolation", "Strategy", "vCPUs at the first refusal", "corepair runs")


@click.command("replay", cls=Command)
@click.argument("trace", help="a table of start, end, name, tenant, vcpus, memory_mb, boundary")
@click.option(
    "--fleet", "fleet_path", required=True, metavar="FLEET", help="the fleet file to replay it on"
)
@click.option("--strategy", type=click.Choice(STRATEGIES), default="balanced")
@click.option("--stop-at-refusal", is_flag=True, help="stop at the first refusal")
@click.option(
    "--no-baselines", is_flag=True, help="skip the replays with SMT off and without pairing"
)
@json_option
def command(
    trace: str,
    fleet_path: str,
    strategy: Strategy,
    stop_at_refusal: bool,
    no_baselines: bool,
    json_output: bool,
) -> int:
    with suspend_gc(), show_progress("reading the trace") as update_progress:
        fleet = read_fleet(fleet_path)
        arrivals = read_trace(trace, fleet)
        result = replay_trace(
            fleet,
            arrivals,
            strategy,
            stop_at_rejection=stop_at_refusal,
            progress=lambda fraction: update_progress("replaying", fraction),
        )
        update_progress("replaying the baselines", None)
        baseline_results = [] if no_baselines else list(replay_baselines(fleet, arrivals))
    if json_output:
        print_json(_serialize_result(result, baseline_results, strategy))
    else:
        _print_summary(result, baseline_results, strategy)
    return EXIT_INCOMPLETE if result.rejected_count else EXIT_SUCCESS


def _serialize_result(
    result: ReplayResult, baseline_results: Sequence[BaselineResult], strategy: Strategy
) -> dict[str, Any]:
    first = result.first_rejection
    return {
        "strategy": strategy,
        "vcpus_at_first_refusal": first and first.vcpus,
        "first_refusal": first
        and {
            "row": first.row_index,
            "vm": first.vm.name,
            "reason": str(first.rejection),
            "stranded_threads": first.stranded_threads,
        },
        "played": result.request_count,
        "refused": result.rejected_count,
        "peak_vcpus": result.peak_vcpus,
        "baselines": list(map(asdict, baseline_results)),
        "placements": result.placements,
    }


def _print_summary(
    result: ReplayResult, baseline_results: Sequence[BaselineResult], strategy: Strategy
) -> None:
    from corepair.reports.core_map_terminal import render_core_maps

    console, first = get_console(), result.first_rejection
    console.print(render_core_maps(result.final_state.occupancy, console.width))
    console.print(
        f"\nPlayed {result.request_count:,} of {len(result.placements):,} requests and refused "
        f"{result.rejected_count:,}. At most {result.peak_vcpus:,} vCPUs ran at once."
    )
    if first:
        console.print(f"First refusal: {first.vm.name}: {first.rejection}", soft_wrap=True)
    vcpus = first.vcpus if first else result.peak_vcpus
    rows: list[tuple[object, ...]] = [("corepair", strategy, vcpus if first else "no refusal", "")]
    qualifier = "" if first else "at least "
    for baseline in baseline_results:
        baseline_vcpus = baseline.vcpus_at_first_refusal
        gain = f"{qualifier}{vcpus / baseline_vcpus:.2f}x" if baseline_vcpus else ""
        vcpus_cell = "no refusal" if baseline_vcpus is None else baseline_vcpus
        rows.append((baseline.isolation, baseline.strategy, vcpus_cell, gain))
    console.print()
    console.print(build_table(_HEADERS, rows))
