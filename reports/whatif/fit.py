"""The report of how many more VMs fit."""

from collections.abc import Iterator

from corepair.formats.planning import read_mix
from corepair.placement.formatting import format_count, format_truncated_list
from corepair.placement.model import VM
from corepair.placement.rejections import describe_cause
from corepair.reports.report import (
    BarChart,
    Cell,
    Column,
    Figures,
    Note,
    Part,
    Report,
    Series,
    Table,
)
from corepair.reports.whatif.queries import FitQuery, ProgressCallback, QueryContext
from corepair.reports.whatif.shared_parts import (
    TERMINAL_ROWS,
    build_pending_notes,
    format_context_subtitle,
)
from corepair.solver.analysis.fit import (
    FitResult,
    RebalancedFit,
    VMMix,
    compute_fit,
    compute_fit_after_rebalancing,
)
from corepair.solver.analysis.host_fit import FitLimit
from corepair.solver.analysis.pending_vms import PendingPlacement, place_pending_vms


def run_fit_query(query: FitQuery, context: QueryContext, progress: ProgressCallback) -> Report:
    mix = read_mix(query.vms, context.fleet, context.default_tier)
    restrictions = context.restrictions
    # Independent of `query.rebalance`, so that the current fit is the same either way.
    time_limit = query.time_limit / 2
    pending = place_pending_vms(restrictions.drop_unenforced_isolation(context.fleet), time_limit)
    progress("counting", 0)
    fit = compute_fit(pending.fleet, mix, restrictions, time_limit)
    rebalanced = None
    if query.rebalance:
        progress("planning migrations", 0.2)
        rebalanced = compute_fit_after_rebalancing(
            pending.fleet, mix, restrictions, fit, time_limit / 4
        )
    return build_fit_report(mix, fit, format_context_subtitle(context), rebalanced, pending)


def build_fit_report(
    mix: VMMix,
    fit: FitResult,
    subtitle: str,
    rebalanced: RebalancedFit | None = None,
    pending: PendingPlacement | None = None,
) -> Report:
    set_size = sum(count for _, count in mix)
    unit = "VMs" if set_size == 1 else "Sets"
    vcpus = fit.set_count * sum(vm.vcpus * count for vm, count in mix)
    bottleneck = fit.bottleneck
    overfull_hosts = [name for name, host_fit in fit.host_fits.items() if host_fit.overfull]
    figures: list[tuple[Column, Cell]] = [(Column(f"{unit} that fit now"), fit.set_count)]
    if rebalanced is not None:
        figures.append((Column("After rebalancing"), rebalanced.fit.set_count))
    figures.append((Column("vCPUs added now"), vcpus))
    figures.append((Column("Runs out first"), bottleneck and bottleneck.replace("_", " ")))
    parts: list[Part] = [
        Figures(figures),
        *(build_pending_notes(pending) if pending else ()),
        *_build_notes(fit, overfull_hosts, rebalanced),
        *_build_limit_parts(fit),
    ]
    data = {
        "fits": fit.set_count,
        "at_most": fit.upper_bound,
        "vms": fit.set_count * set_size,
        "vcpus": vcpus,
        "runs_out": bottleneck,
        "limits": dict(fit.limit_counts),
        "after_rebalancing": rebalanced
        and {
            "fits": rebalanced.fit.set_count,
            "goal": rebalanced.goal,
            "moves": rebalanced.move_count,
            "runs_out": rebalanced.fit.bottleneck,
        },
        "overfull": overfull_hosts,
        "unplaced": pending.unplaced if pending else {},
        "hosts": {name: host.vm_count for name, host in fit.host_fits.items() if host.vm_count},
    }
    if set_size == 1:
        description = _describe_vm(mix[0][0])
    else:
        description = " + ".join(f"{count} of {_describe_vm(vm)}" for vm, count in mix)
    title = f"Room for {'VMs' if set_size == 1 else 'sets'} of {description}"
    return Report(title, parts, data, subtitle)


def _build_notes(
    fit: FitResult, overfull_hosts: list[str], rebalanced: RebalancedFit | None
) -> Iterator[Note]:
    if overfull_hosts:
        names = format_truncated_list(overfull_hosts)
        yield Note(f"Already overfull, and taking nothing: {names}.", "warning")
    if fit.upper_bound is None:
        yield Note("Counting stopped at its limit; more would fit.", "warning")
    elif fit.upper_bound > fit.set_count:
        yield Note(f"That many were placed. No placement holds more than {fit.upper_bound:,}.")
    if rebalanced is None:
        yield Note("No VM was moved. The rebalance option counts after migrations too.")
    elif rebalanced.goal is None:
        yield Note("Neither pairing nor consolidating frees capacity for more.")
    else:
        migrations = format_count(rebalanced.move_count, "migration")
        yield Note(f"That takes {migrations}: corepair rebalance --goal {rebalanced.goal}.")


def _build_limit_parts(fit: FitResult) -> list[Part]:
    """Tabulate the hosts by the limit that they reach, and then one by one."""
    totals_by_limit = {limit: [host_count, 0, 0, 0] for limit, host_count in fit.limit_counts}
    for host_fit in fit.host_fits.values():
        totals = totals_by_limit[host_fit.limit]
        totals[1] += host_fit.vm_count
        totals[2] += host_fit.free_cores
        totals[3] += host_fit.free_memory_mb
    labels = [_describe_limit(limit, host_count=2) for limit in totals_by_limit]
    limit_rows: list[list[Cell]] = [
        [label, *totals] for label, totals in zip(labels, totals_by_limit.values(), strict=True)
    ]
    host_rows = [
        (name, host.vm_count, host.free_cores, host.free_memory_mb, _describe_limit(host.limit, 1))
        for name, host in sorted(fit.host_fits.items(), key=lambda item: -item[1].vm_count)
    ]
    columns = [Column("VMs added"), Column("Cores left"), Column("Memory left (MB)")]
    host_counts = [Series("Hosts", [host_count for _, host_count in fit.limit_counts])]
    return [
        Table(
            "limits", "What runs out", [Column("Then hosts"), Column("Hosts"), *columns], limit_rows
        ),
        BarChart("Why hosts take no more", Column("Hosts"), labels, host_counts),
        Table(
            "hosts",
            "By host",
            [Column("Host"), *columns, Column("Then it")],
            host_rows,
            terminal_rows=TERMINAL_ROWS,
        ),
    ]


def _describe_limit(limit: FitLimit, host_count: int) -> str:
    if limit == "nothing":
        return "room is left, but for no whole set"
    return describe_cause(limit, host_count)


def _describe_vm(vm: VM) -> str:
    flags = [flag for flag in ("paired", "dedicated") if getattr(vm, flag)]
    owner = f", all of {vm.tenant}" if vm.boundary == "tenant" else ""
    size = f"{format_count(vm.vcpus, 'vCPU')} and {vm.memory_mb:,} MB"
    return f"{size} ({', '.join([vm.boundary + ' boundary', *flags])}{owner})"
