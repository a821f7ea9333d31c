"""The report of which host or rack failures a fleet survives."""

from corepair.placement.formatting import format_count, format_truncated_list
from corepair.placement.mobility import get_immobility_reason
from corepair.placement.model import Fleet
from corepair.reports.report import BarChart, Column, Figures, Note, Part, Report, Series, Table
from corepair.reports.whatif.queries import FailureQuery, ProgressCallback, QueryContext
from corepair.reports.whatif.shared_parts import (
    TERMINAL_ROWS,
    build_pending_notes,
    format_context_subtitle,
)
from corepair.solver.analysis.pending_vms import place_pending_vms, unassign_vms_of_down_hosts
from corepair.solver.failover.failure_cases import FailureAnalysis, analyze_failures
from corepair.solver.failover.simulator import Outage

_MAX_JSON_CASE_COUNT = 10**15
"""JSON parsers that use doubles would lose digits of a larger count."""
_FAILURE_COLUMN_TITLES = ("Failed", "VMs restarted", "VMs left over", "vCPUs left over", "Result")


def run_failure_query(
    query: FailureQuery, context: QueryContext, progress: ProgressCallback
) -> Report:
    restrictions = context.restrictions
    fleet = unassign_vms_of_down_hosts(restrictions.drop_unenforced_isolation(context.fleet))
    pending = place_pending_vms(fleet, query.time_limit)
    progress("simulating failures", 0)
    unverified_hosts = restrictions.unobserved | restrictions.not_adopted
    analysis = analyze_failures(
        pending.fleet, query.k, query.scope, query.time_limit, unverified_hosts
    )
    loss = f"any {query.scope}" if query.k == 1 else f"any {query.k} {query.scope}s"
    cases = [
        (format_truncated_list(case, 10), outage, _describe_lost_vms(pending.fleet, outage))
        for case, outage in analysis.failed_cases
    ]
    rows = [
        (label, len(outage.restarts), len(lost), sum(fleet.vms[name].vcpus for name in lost))
        for label, outage, lost in cases
    ]
    verdicts = [outage.verdict for _, outage in analysis.failed_cases]
    worst_rows = rows[:TERMINAL_ROWS]
    parts: list[Part] = [
        _build_verdict_note(analysis, loss),
        *build_pending_notes(pending),
        Figures(
            [
                (Column("Failing cases found"), verdicts.count("fails")),
                (Column("Unknown cases"), verdicts.count("unknown")),
                (Column("Most VMs left over"), max((row[2] for row in rows), default=0)),
            ]
        ),
        Table(
            "failures",
            "Failures that leave VMs over",
            [*map(Column, _FAILURE_COLUMN_TITLES)],
            [(*row, verdict) for row, verdict in zip(rows, verdicts, strict=True)],
            terminal_rows=TERMINAL_ROWS,
        ),
        BarChart(
            "The worst failures",
            Column("VMs"),
            [row[0] for row in worst_rows],
            [
                Series("Left over", [row[2] for row in worst_rows]),
                Series("Restarted", [row[1] for row in worst_rows]),
            ],
            stacked=True,
        ),
        Table(
            "left-over",
            "VMs left over",
            [*map(Column, ("Failed", "VM", "vCPUs", "Memory (MB)", "Why"))],
            [
                (label, name, fleet.vms[name].vcpus, fleet.vms[name].memory_mb, reason)
                for label, _, lost in cases
                for name, reason in lost.items()
            ],
            terminal_rows=TERMINAL_ROWS,
        ),
        Note("VMs restart inside their migration domain, and no other VM moves to free capacity."),
    ]
    data = {
        "result": analysis.verdict,
        "survives": analysis.survives,
        "k": query.k,
        "scope": query.scope,
        "method": analysis.method,
        "cases": analysis.case_count if analysis.case_count <= _MAX_JSON_CASE_COUNT else None,
        "tested": analysis.tested_count,
        "unplaced": pending.unplaced,
        "failures": [
            {
                "failed": list(case),
                "left_over": _describe_lost_vms(pending.fleet, outage),
                "result": outage.verdict,
                "proven": outage.verdict == "fails",
            }
            for case, outage in analysis.failed_cases
        ],
    }
    complete = bool(analysis.survives) and not pending.unplaced
    return Report(f"Losing {loss}", parts, data, format_context_subtitle(context), complete)


def _describe_lost_vms(fleet: Fleet, outage: Outage) -> dict[str, str]:
    """Return the reason why each VM that does not restart cannot."""
    immovable = {
        name: f"it {get_immobility_reason(fleet.vms[name], 'evacuate')}"
        for name in outage.immovable
    }
    return immovable | {name: str(rejection) for name, rejection in outage.unplaced.items()}


def _build_verdict_note(analysis: FailureAnalysis, loss: str) -> Note:
    tested = format_count(analysis.tested_count, "case")
    if analysis.survives:
        proof = {
            "all": f"Every case was simulated: {analysis.tested_count:,}.",
            "counting": f"Counting each host's free capacity left {tested} to simulate.",
            "reserves": "It splits into twice as many parts as failures, each able to take one.",
        }[analysis.method]
        return Note(f"The fleet survives the loss of {loss}. {proof}", "good")
    unknown_count = sum(outage.verdict == "unknown" for _, outage in analysis.failed_cases)
    if analysis.verdict == "unknown" and unknown_count:
        return Note(
            f"It is unknown whether the fleet survives the loss of {loss}: in {unknown_count:,} of "
            f"the {tested} simulated, the search reached its limit without a restart for every VM.",
            "warning",
        )
    if analysis.verdict == "unknown":
        return Note(
            f"Not decided. The fleet survives the {tested} simulated, the likeliest to fail "
            "first, but there are too many to simulate them all.",
            "warning",
        )
    failed_count = len(analysis.failed_cases) - unknown_count
    unknown_text = f" The result of {unknown_count:,} more is unknown." if unknown_count else ""
    return Note(
        f"The fleet does not survive the loss of {loss}: {failed_count:,} of the {tested} "
        f"simulated failed.{unknown_text}",
        "warning",
    )
