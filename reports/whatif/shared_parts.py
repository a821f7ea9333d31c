"""Report parts and JSON fragments that several what-if reports share."""

from collections.abc import Collection, Mapping
from decimal import Decimal

from corepair.placement.formatting import format_count, format_truncated_list
from corepair.placement.model import Fleet
from corepair.placement.throughput import WORKLOADS, ThroughputEstimate
from corepair.reports.report import Column, Note, Table
from corepair.reports.whatif.queries import QueryContext, ThroughputQuery
from corepair.solver.analysis.pending_vms import PendingPlacement

TERMINAL_ROWS = 15


def format_subtitle(source: str, host_count: int, vm_count: int) -> str:
    return f"{source}: {format_count(host_count, 'host')}, {format_count(vm_count, 'VM')}"


def format_context_subtitle(context: QueryContext) -> str:
    return format_subtitle(context.source, len(context.fleet.hosts), len(context.fleet.vms))


def build_pending_notes(pending: PendingPlacement) -> list[Note]:
    notes = []
    if pending.placed_count:
        notes.append(
            Note(f"First placed: {format_count(pending.placed_count, 'VM')} with no host.")
        )
    if pending.unplaced:
        name, reason = next(iter(pending.unplaced.items()))
        text = f"No host takes {format_truncated_list(pending.unplaced)}. For {name}, {reason}."
        notes.append(Note(text, "warning"))
    return notes


def build_unplaced_table(
    case_title: str, unplaced_by_case: Mapping[str, Collection[str]], fleet: Fleet
) -> Table:
    columns = [Column(case_title), Column("VM"), Column("vCPUs"), Column("Memory (MB)")]
    rows = [
        (case, name, fleet.vms[name].vcpus, fleet.vms[name].memory_mb)
        for case, names in unplaced_by_case.items()
        for name in names
    ]
    return Table("left-over", "VMs that no host takes", columns, rows, terminal_rows=TERMINAL_ROWS)


def build_model_note(query: ThroughputQuery) -> Note:
    return Note(
        f"Throughput is modelled, not measured, for the {query.workload} workload "
        f"({WORKLOADS[query.workload].description}). VMs that state no utilization are "
        f"{query.utilization:.0%} busy. The range moves the gain of a second thread by ten "
        "points, and halves and doubles the scheduler's costs."
    )


def compute_cost(host_count: int, price_per_host: float | None) -> Decimal | None:
    return None if price_per_host is None else host_count * Decimal(str(price_per_host))


def serialize_estimate(estimate: ThroughputEstimate) -> dict[str, float]:
    return {
        "throughput": round(estimate.throughput, 4),
        "low": round(estimate.low, 4),
        "high": round(estimate.high, 4),
    }


def serialize_shares(shares: tuple[float, float, float]) -> dict[str, float]:
    low, expected, high = shares
    return {"low": round(low, 4), "expected": round(expected, 4), "high": round(high, 4)}
