"""The report that compares scenarios."""

from corepair.formats.planning import read_scenarios
from corepair.placement.throughput import WORKLOADS
from corepair.reports.report import BarChart, Column, Note, Part, RangeChart, Report, Series, Table
from corepair.reports.whatif.queries import ProgressCallback, QueryContext, ScenariosQuery
from corepair.reports.whatif.shared_parts import (
    TERMINAL_ROWS,
    build_model_note,
    compute_cost,
    format_context_subtitle,
    serialize_estimate,
)
from corepair.solver.analysis.scenarios import evaluate_scenarios

_COLUMNS = (
    *map(Column, ("Scenario", "Hosts", "Hosts used", "VMs", "vCPUs", "VMs moved")),
    *map(Column, ("VMs left over", "Stranded threads", "Room (vCPUs)", "N+1")),
    Column("Throughput", 0),
)


def run_scenarios_query(
    query: ScenariosQuery, context: QueryContext, progress: ProgressCallback
) -> Report:
    scenarios = read_scenarios(query.scenarios, context.fleet, context.default_tier)
    fleets = {scenario.name: scenario.fleet for scenario in scenarios}
    workload, price = WORKLOADS[query.workload], query.price_per_host
    results = evaluate_scenarios(fleets, workload, query.utilization, query.time_limit, progress)
    columns = _COLUMNS if price is None else (*_COLUMNS, Column("Cost", 0))
    rows = [
        (
            *(name, result.host_count, result.hosts_used, result.vm_count, result.vcpus),
            *(result.moved_count, len(result.unplaced), result.stranded_threads),
            result.headroom_vcpus,
            "unknown" if result.n_plus_one is None else result.n_plus_one,
            *(result.throughput.throughput, compute_cost(result.host_count, price)),
        )
        for name, result in results.items()
    ]
    estimates = [result.throughput for result in results.values()]
    parts: list[Part] = [
        Table("scenarios", "Side by side", columns, [row[: len(columns)] for row in rows]),
        BarChart(
            "Requested, and free capacity",
            Column("vCPUs"),
            list(results),
            [
                Series("Requested", [result.vcpus for result in results.values()]),
                Series("Room", [result.headroom_vcpus for result in results.values()]),
            ],
            stacked=True,
        ),
        RangeChart(
            "Throughput",
            Column("Cores running one thread", 0),
            list(results),
            [(estimate.low, estimate.throughput, estimate.high) for estimate in estimates],
        ),
        Table(
            "left-over",
            "VMs that no host takes",
            [*map(Column, ("Scenario", "VM", "Why"))],
            [(name, *item) for name, result in results.items() for item in result.unplaced.items()],
            terminal_rows=TERMINAL_ROWS,
        ),
        Note(
            "VMs stay where the rule still allows them, and the others are placed again, in any "
            "migration domain. If some then find no host but a full repacking holds all, that is "
            "shown. Room is the capacity for more VMs like the scenario's own."
        ),
        build_model_note(query),
    ]
    serialized_results = {
        name: {
            "hosts": result.host_count,
            "hosts_used": result.hosts_used,
            "vms": result.vm_count,
            "vcpus": result.vcpus,
            "moved": result.moved_count,
            "left_over": result.unplaced,
            "stranded_threads": result.stranded_threads,
            "room_vcpus": result.headroom_vcpus,
            "n_plus_one_result": result.n_plus_one_result,
            **serialize_estimate(result.throughput),
            "cost": compute_cost(result.host_count, price),
            "n_plus_one": result.n_plus_one,
        }
        for name, result in results.items()
    }
    # The first result is the unchanged fleet, which does not affect the exit status.
    complete = not any(result.unplaced for result in list(results.values())[1:])
    data = {"scenarios": serialized_results}
    return Report("Scenarios", parts, data, format_context_subtitle(context), complete)
