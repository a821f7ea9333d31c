"""The report of which hosts should run core scheduling, and which SMT off."""

from corepair.placement.formatting import format_count
from corepair.reports.report import BarChart, Column, Figures, Note, Part, Report, Series, Table
from corepair.reports.whatif.queries import ModesQuery, ProgressCallback, QueryContext
from corepair.reports.whatif.shared_parts import (
    TERMINAL_ROWS,
    build_unplaced_table,
    format_context_subtitle,
)
from corepair.solver.analysis.host_modes import compare_mode_assignments

_ASSIGNMENT_TITLES = {
    "recommended": "Recommended",
    "current": "As it is",
    "all_core_scheduling": "All core scheduling",
    "all_smt_off": "All SMT off",
}
_MODE_LABELS = {"host": "unprotected", "vm": "core scheduling", "process": "SMT off"}


def run_modes_query(query: ModesQuery, context: QueryContext, progress: ProgressCallback) -> Report:
    progress("packing each choice", 0)
    assignments = compare_mode_assignments(context.fleet, query.time_limit)
    best, current_modes = assignments["recommended"], assignments["current"].modes
    changed_hosts = [name for name, mode in best.modes.items() if mode != current_modes[name]]
    options = {
        key: {
            "core_scheduling": list(assignment.modes.values()).count("vm"),
            "smt_off": list(assignment.modes.values()).count("process"),
            "hosts_used": assignment.hosts_used,
            "vcpus_for_sale": assignment.vcpus_for_sale,
        }
        for key, assignment in assignments.items()
    }
    mode_columns = [*map(Column, ("Hosts with core scheduling", "Hosts with SMT off"))]
    parts: list[Part] = [
        Figures(
            [
                (mode_columns[0], options["recommended"]["core_scheduling"]),
                (mode_columns[1], options["recommended"]["smt_off"]),
                (Column("Hosts to change"), len(changed_hosts)),
            ]
        )
    ]
    if best.unplaced:
        vm_count = format_count(len(best.unplaced), "VM")
        parts.append(Note(f"Even so, no host takes {vm_count}.", "warning"))
    parts += [
        Table(
            "options",
            "Each choice, with the VMs repacked",
            [
                Column("Choice"),
                *mode_columns,
                *map(Column, ("Hosts used", "vCPUs for sale", "VMs left over")),
            ],
            [
                (_ASSIGNMENT_TITLES[key], *options[key].values(), len(assignment.unplaced))
                for key, assignment in assignments.items()
            ],
        ),
        BarChart(
            "For sale, in this mix of tiers",
            Column("vCPUs"),
            [_ASSIGNMENT_TITLES[key] for key in assignments],
            [Series("vCPUs", [assignment.vcpus_for_sale for assignment in assignments.values()])],
        ),
        Table(
            "changes",
            "Hosts to change",
            [*map(Column, ("Host", "Now", "Recommended"))],
            [
                (name, _MODE_LABELS[current_modes[name]], _MODE_LABELS[best.modes[name]])
                for name in changed_hosts
            ],
            terminal_rows=TERMINAL_ROWS,
        ),
        build_unplaced_table("Choice", {"Recommended": best.unplaced}, context.fleet),
        Note(
            "Only VMs with the process boundary need SMT off, and only on CPUs that leak across "
            "threads. The recommendation leaves them capacity to grow with the rest, if that "
            "sells more. Immovable VMs stay where they are."
        ),
    ]
    data = {
        "hosts": best.modes,
        "changes": changed_hosts,
        "options": {
            key: {**options[key], "left_over": assignments[key].unplaced} for key in options
        },
    }
    subtitle = format_context_subtitle(context)
    return Report("Core scheduling or SMT off", parts, data, subtitle, complete=not best.unplaced)
