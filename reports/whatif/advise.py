"""The report of VM changes that add vCPUs or throughput at no cost in cores."""

from corepair.placement.throughput import WORKLOADS
from corepair.reports.report import BarChart, Column, Figures, Note, Part, Report, Series, Table
from corepair.reports.whatif.queries import AdviseQuery, ProgressCallback, QueryContext
from corepair.reports.whatif.shared_parts import (
    TERMINAL_ROWS,
    build_model_note,
    build_pending_notes,
    format_context_subtitle,
)
from corepair.solver.analysis.advice import compute_advice
from corepair.solver.analysis.pending_vms import place_pending_vms

_CHART_ROWS = 10


def run_advise_query(
    query: AdviseQuery, context: QueryContext, progress: ProgressCallback
) -> Report:
    pending = place_pending_vms(context.fleet, query.time_limit)
    progress("analyzing each host", 0)
    workload = WORKLOADS[query.workload]
    advice = compute_advice(pending.fleet, workload, query.utilization, query.sockets)
    extra_vcpus = [flavor.extra_vcpus for flavor in advice.odd_flavors]
    odd_flavors = [
        {
            "vcpus": flavor.vcpus,
            "memory_mb": flavor.memory_mb,
            "free_vcpus": flavor.rounded_vcpus,
            "vms": flavor.vm_count,
        }
        for flavor in advice.odd_flavors
    ]
    large_vms = [
        {
            "vm": large.vm.name,
            "host": large.vm.host,
            "vcpus": large.vm.vcpus,
            "throughput": round(large.throughput, 4),
            "smaller_vcpus": large.smaller_vcpus,
            "smaller_throughput": round(large.smaller_throughput, 4),
            "smt_off_vcpus": large.smt_off_vcpus,
            "smt_off_throughput": round(large.smt_off_throughput, 4),
        }
        for large in advice.large_vms
    ]
    pairings = [
        {
            "vm": pairing.vm.name,
            "host": pairing.vm.host,
            "vcpus": pairing.vm.vcpus,
            "host_gain": round(pairing.host_gain, 4),
        }
        for pairing in advice.pairings
    ]
    vm_columns = [*map(Column, ("VM", "Host", "vCPUs"))]
    parts: list[Part] = [
        Figures(
            [
                (Column("vCPUs free to give away"), sum(extra_vcpus)),
                (Column("VMs that should be paired"), len(pairings)),
                (Column("VMs too large for their host"), len(large_vms)),
            ]
        ),
        *build_pending_notes(pending),
    ]
    if not any(host.boundary == "vm" for host in context.fleet.hosts.values()):
        parts.append(
            Note("This advice is for hosts with core scheduling, and none has it.", "warning")
        )
    parts += [
        Table(
            "flavors",
            "Odd flavors: the spare sibling costs no core",
            [*map(Column, ("vCPUs", "Memory (MB)", "vCPUs at no cost", "VMs", "vCPUs to give"))],
            [(*row.values(), extra) for row, extra in zip(odd_flavors, extra_vcpus, strict=True)],
            terminal_rows=TERMINAL_ROWS,
        ),
        BarChart(
            "Free to give away",
            Column("vCPUs"),
            [f"{row['vcpus']} vCPU, {row['memory_mb']:,} MB" for row in odd_flavors[:_CHART_ROWS]],
            [Series("vCPUs", extra_vcpus[:_CHART_ROWS])],
        ),
        Table(
            "paired",
            "VMs to pair: it costs no core, and their vCPUs then run together",
            [*vm_columns, Column("Gain of the host", percent=True)],
            [tuple(row.values()) for row in pairings],
            terminal_rows=TERMINAL_ROWS,
        ),
        Table(
            "large",
            "VMs that fill their host: leave a core per socket free, or turn SMT off",
            [
                *vm_columns,
                Column("Throughput", 1),
                Column("vCPUs with cores left free"),
                Column("Throughput then", 1),
                Column("vCPUs with SMT off"),
                Column("Throughput with SMT off", 1),
            ],
            [tuple(row.values()) for row in large_vms],
            terminal_rows=TERMINAL_ROWS,
        ),
        Note(
            "A paired VM is slower on a host with idle cores, so it is advised only on busy ones."
        ),
        build_model_note(query),
    ]
    data = {
        "free_vcpus": sum(extra_vcpus),
        "odd_flavors": odd_flavors,
        "paired": pairings,
        "large_vms": large_vms,
        "unplaced": pending.unplaced,
    }
    return Report("Advice", parts, data, format_context_subtitle(context))
