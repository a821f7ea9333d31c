"""The report of what each isolation mode costs."""

from corepair.placement.formatting import format_count
from corepair.placement.throughput import WORKLOADS
from corepair.reports.report import (
    BarChart,
    Column,
    Figures,
    Note,
    Part,
    RangeChart,
    Report,
    Series,
    Table,
)
from corepair.reports.whatif.queries import CompareQuery, ProgressCallback, QueryContext
from corepair.reports.whatif.shared_parts import (
    build_model_note,
    build_unplaced_table,
    compute_cost,
    format_context_subtitle,
    serialize_estimate,
    serialize_shares,
)
from corepair.solver.analysis.isolation_comparison import compare_isolation_modes
from corepair.solver.analysis.isolation_modes import ISOLATION_MODES
from corepair.solver.analysis.placement import get_in_service_hosts

_COLUMNS = (
    *map(Column, ("Isolation", "Hosts needed", "Hosts to buy", "vCPUs for sale")),
    Column("Stranded threads"),
    *(Column(title, percent=True) for title in ("Throughput per host", "Low", "High")),
)
_COST_COLUMNS = (Column("Cost", 0), Column("Cost per vCPU", 2))
_METHOD_TEXT = (
    "Each row gives every VM that boundary and repacks all of them, with no spare host and "
    "across migration domains, adding hosts like the fleet's own where it needs more. vCPUs for "
    "sale are those of this mix of VMs that the fleet's own hosts hold. Throughput is that of "
    "one of the hosts needed, as a share of unprotected."
)
_NO_SMT_TEXT = (
    "No host has more than one thread per core, so the modes do not differ. A host whose SMT is "
    "only turned off has threads_per_core: 2 and boundary: process."
)
_SECURITY_TEXT = (
    "A cookie keeps guests off each other's cores. Unlike SCAv2 it does not shield the "
    "hypervisor: on a CPU that leaks across threads, only SMT off does."
)


def run_compare_query(
    query: CompareQuery, context: QueryContext, progress: ProgressCallback
) -> Report:
    fleet, price = context.fleet, query.price_per_host
    workload = WORKLOADS[query.workload]
    results = compare_isolation_modes(
        fleet, workload, query.utilization, query.time_limit, progress
    )
    baseline, host_count = results["unprotected"], len(get_in_service_hosts(fleet.hosts))
    titles = {key: ISOLATION_MODES[key].title for key in results}
    per_host = {key: result.compute_per_host_ratio(baseline) for key, result in results.items()}
    rows = []
    serialized_results = {}
    for key, result in results.items():
        cost = compute_cost(result.hosts_needed, price)
        per_vcpu = round(cost / result.vcpus, 4) if cost is not None and result.vcpus else None
        low, expected, high = per_host[key]
        rows.append(
            (
                *(titles[key], result.hosts_needed, result.hosts_to_buy, result.vcpus_for_sale),
                *(result.stranded_threads, expected, low, high, cost, per_vcpu),
            )
        )
        total_ratio = result.throughput.compute_ratio_to(baseline.throughput)
        serialized_results[key] = {
            "hosts_needed": result.hosts_needed,
            "hosts_bound": result.hosts_bound,
            "hosts_to_buy": result.hosts_to_buy,
            "vcpus_for_sale": result.vcpus_for_sale,
            "stranded_threads": result.stranded_threads,
            **serialize_estimate(result.throughput),
            "throughput_of_unprotected": serialize_shares(total_ratio),
            "throughput_per_host_of_unprotected": serialize_shares(per_host[key]),
            "cost": cost,
            "cost_per_vcpu": per_vcpu,
            "left_over": result.unplaced,
        }
    columns = _COLUMNS if price is None else (*_COLUMNS, *_COST_COLUMNS)
    saved_hosts = results["smt_off"].hosts_needed - results["tenant_pairing"].hosts_needed
    unplaced = {titles[key]: result.unplaced for key, result in results.items() if result.unplaced}
    figures = [
        (Column("Hosts now"), host_count),
        (Column("vCPUs now"), sum(vm.vcpus for vm in fleet.vms.values())),
        (Column("Hosts saved by pairing, against SMT off"), saved_hosts),
    ]
    savings = [(Column("What those cost", 0), compute_cost(saved_hosts, price))]
    labels = list(titles.values())

    def build_chart(title: str, unit: str, key: str) -> BarChart:
        values = [getattr(result, key) for result in results.values()]
        return BarChart(title, Column(unit), labels, [Series(unit, values)])

    has_smt = any(host.threads_per_core > 1 for host in fleet.hosts.values())
    parts: list[Part] = [
        Figures(figures if price is None else [*figures, *savings]),
        *([] if has_smt else [Note(_NO_SMT_TEXT, "warning")]),
        *(
            Note(
                f"{title} leaves out {format_count(len(vms), 'VM')} that no host takes.", "warning"
            )
            for title, vms in unplaced.items()
        ),
        Table("ways", "Four ways to run it", columns, [row[: len(columns)] for row in rows]),
        build_chart("Hosts needed", "Hosts", "hosts_needed"),
        build_chart("For sale on today's hosts", "vCPUs", "vcpus_for_sale"),
        build_chart("Stranded", "Threads", "stranded_threads"),
        RangeChart(
            "Throughput per host",
            Column("Of unprotected", percent=True),
            labels,
            list(per_host.values()),
        ),
        build_unplaced_table("Isolation", unplaced, fleet),
        Note(_METHOD_TEXT),
        build_model_note(query),
        Note(_SECURITY_TEXT),
    ]
    data = {"hosts": host_count, "price_per_host": price, "ways": serialized_results}
    return Report("What isolation costs", parts, data, format_context_subtitle(context))
