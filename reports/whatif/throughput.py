"""The report of modelled throughput, per host and per isolation mode."""

from corepair.placement.throughput import WORKLOADS, ThroughputEstimate
from corepair.reports.report import Column, Figures, Part, RangeChart, Report, Table
from corepair.reports.whatif.queries import ProgressCallback, QueryContext, ThroughputQuery
from corepair.reports.whatif.shared_parts import (
    TERMINAL_ROWS,
    build_model_note,
    build_pending_notes,
    format_context_subtitle,
    serialize_estimate,
    serialize_shares,
)
from corepair.solver.analysis.isolation_modes import ISOLATION_MODES
from corepair.solver.analysis.pending_vms import place_pending_vms
from corepair.solver.analysis.throughput import compare_throughput

_ESTIMATE_COLUMNS = (
    *(Column(title, 1) for title in ("Throughput", "Low", "High")),
    Column("Speed of a busy vCPU", percent=True),
    Column("Threads in forced idle", 1),
)
_RATIO_COLUMN = Column("Of unprotected", percent=True)


def run_throughput_query(
    query: ThroughputQuery, context: QueryContext, progress: ProgressCallback
) -> Report:
    pending = place_pending_vms(context.fleet, query.time_limit)
    workload = WORKLOADS[query.workload]
    by_host, by_mode = compare_throughput(
        pending.fleet, context.restrictions, workload, query.utilization, progress
    )
    ratios = {key: total.compute_ratio_to(by_mode["unprotected"]) for key, total in by_mode.items()}
    titles = ["As it is", *(mode.title for mode in ISOLATION_MODES.values())]
    current = by_mode["current"]
    # Idle hosts sort last: no vCPU reaches twice the speed of a whole core.
    slowest_first = sorted(by_host.items(), key=lambda item: _compute_vcpu_speed(item[1]) or 2)
    parts: list[Part] = [
        Figures(
            [
                (Column("Throughput, in cores running one thread", 1), current.throughput),
                (_RATIO_COLUMN, ratios["current"][1]),
            ]
        ),
        *build_pending_notes(pending),
        Table(
            "boundaries",
            "The same VMs on the same hosts, under each boundary",
            [Column("Boundary"), *_ESTIMATE_COLUMNS, _RATIO_COLUMN],
            [
                (title, *_list_cells(by_mode[key]), ratios[key][1])
                for key, title in zip(by_mode, titles, strict=True)
            ],
        ),
        RangeChart("Throughput under each boundary", _RATIO_COLUMN, titles, [*ratios.values()]),
        Table(
            "hosts",
            "By host, slowest vCPUs first",
            [Column("Host"), Column("Boundary"), Column("Busy vCPUs", 1), *_ESTIMATE_COLUMNS],
            [
                (
                    name,
                    context.fleet.hosts[name].boundary,
                    estimate.busy_vcpus,
                    *_list_cells(estimate),
                )
                for name, estimate in slowest_first
            ],
            terminal_rows=TERMINAL_ROWS,
        ),
        build_model_note(query),
    ]
    data = {
        "workload": query.workload,
        "utilization": query.utilization,
        **serialize_estimate(current),
        "boundaries": {
            key: {**serialize_estimate(total), "of_unprotected": serialize_shares(ratios[key])}
            for key, total in by_mode.items()
        },
        "unplaced": pending.unplaced,
        "hosts": {
            name: {
                **serialize_estimate(estimate),
                "busy_vcpus": round(estimate.busy_vcpus, 4),
                "forced_idle_threads": round(estimate.forced_idle_threads, 4),
            }
            for name, estimate in by_host.items()
        },
    }
    subtitle = format_context_subtitle(context)
    return Report("Throughput", parts, data, subtitle, complete=not pending.unplaced)


def _compute_vcpu_speed(estimate: ThroughputEstimate) -> float | None:
    return estimate.throughput / estimate.busy_vcpus if estimate.busy_vcpus else None


def _list_cells(estimate: ThroughputEstimate) -> list[float | None]:
    """Return the cells for `_ESTIMATE_COLUMNS`."""
    speed = _compute_vcpu_speed(estimate)
    return [estimate.throughput, estimate.low, estimate.high, speed, estimate.forced_idle_threads]
