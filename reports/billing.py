"""Builds the tables and charts of a billing statement and of a reconciliation."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from operator import attrgetter

import msgspec

from corepair.reports.report import (
    BarChart,
    Cell,
    Column,
    Note,
    Part,
    RangeChart,
    Report,
    Series,
    Table,
)
from corepair.reports.report import Figures as Headlines
from corepair.reports.statement import ClosedPeriod, Figures, Reconciliation, Spread, Statement

_COLUMNS: Mapping[str, Column] = {
    "hours": Column("VM-hours", 2),
    "vcpu_hours": Column("vCPU-hours", 2),
    "unpriced_vcpu_hours": Column("Unpriced vCPU-hours", 2),
    "charged": Column("Charged", 2),
    "credit": Column("Credit", 2),
    "due": Column("Due"),
    "core_hours": Column("Core-hours", 2),
    "stranded_thread_hours": Column("Stranded thread-hours", 2),
    "earned_per_core_hour": Column("Earned per core-hour", 4),
    "cost": Column("Cost", 2),
    "margin": Column("Margin", 2),
    "cpu_hours": Column("CPU hours", 2),
    "wait_hours": Column("Wait hours", 2),
    "forced_idle_hours": Column("Forced idle hours", 2),
    "delivered_share": Column("Delivered", 1, percent=True),
    "measured_share": Column("Measured", 1, percent=True),
    "verified_hours": Column("Verified hours", 2),
    "violated_hours": Column("Violated hours", 2),
    "unprotected_hours": Column("Unprotected hours", 2),
    "unobserved_hours": Column("Unobserved hours", 2),
    "estimated_hours": Column("Estimated hours", 2),
}
_SUMMARY_FIELDS = (
    *("vcpu_hours", "charged", "credit", "core_hours", "stranded_thread_hours"),
    *("delivered_share", "violated_hours", "unobserved_hours"),
)
_COST_FIELDS = (
    "vcpu_hours",
    "core_hours",
    "stranded_thread_hours",
    "charged",
    "earned_per_core_hour",
)
_DELIVERY_FIELDS = (
    "cpu_hours",
    "wait_hours",
    "forced_idle_hours",
    "delivered_share",
    "measured_share",
)
_ISOLATION_FIELDS = ("verified_hours", "violated_hours", "unprotected_hours", "unobserved_hours")
_OUTLIER_CAUSE_LABELS = {
    "forced_idle": "forced idle",
    "overcommit": "overcommit",
    "shared_sibling": "a sibling shared with strangers",
    None: "unknown",
}
TERMINAL_ROWS = 15
CHART_ROWS = 20

Rows = Sequence[tuple[Sequence[str], Figures]]


def build_statement_report(statement: Statement, *, all_columns: bool = False) -> Report:
    """With `all_columns`, as for CSV, tables have every `Figures` field and may be empty."""

    def build_table(
        name: str, title: str, keys: Sequence[str], rows: Rows, fields: Sequence[str]
    ) -> Table:
        if all_columns:
            fields = [field for field in _COLUMNS if field != "due" or field in fields]
        get_cells = attrgetter(*fields)
        largest_first = sorted(rows, key=lambda row: -row[1].vcpu_hours)
        return Table(
            name,
            title,
            [*map(Column, keys), *(_COLUMNS[field] for field in fields)],
            [(*labels, *get_cells(figures)) for labels, figures in largest_first],
            total=("Total", *[""] * (len(keys) - 1), *get_cells(statement.total)),
            terminal_rows=TERMINAL_ROWS,
        )

    def label_rows(figures_by_name: Mapping[str, Figures]) -> Rows:
        return [((name,), figures) for name, figures in figures_by_name.items()]

    offers = [((offer.flavor, offer.tier), offer.figures) for offer in statement.offers]
    cost_fields = (*_COST_FIELDS, *(("cost", "margin") if statement.total.cost is not None else ()))
    summary_fields = (
        *_SUMMARY_FIELDS,
        *(("estimated_hours",) if statement.total.estimated_hours else ()),
    )
    parts: list[Part] = [_build_headline_figures(statement), *_build_notes(statement)]
    parts += [
        build_table(
            "tenants",
            "Tenants",
            ["Tenant"],
            label_rows(statement.tenants),
            (*_SUMMARY_FIELDS[:3], "due", *summary_fields[3:]),
        ),
        build_table(
            "tiers",
            "Tiers",
            ["Tier"],
            label_rows(statement.tiers),
            (*_COST_FIELDS, *_ISOLATION_FIELDS, "credit"),
        ),
        *_build_tier_charts(statement),
        build_table(
            "offers", "Cost of each flavor and tier", ["Flavor", "Tier"], offers, cost_fields
        ),
    ]
    if all_columns:
        parts.append(
            build_table(
                "flavors", "Flavors", ["Flavor"], label_rows(statement.flavors), _SUMMARY_FIELDS
            )
        )
    parts += _build_distribution_parts(statement)
    if statement.hosts is not None:
        parts.append(
            build_table(
                "hosts",
                "Hosts",
                ["Host"],
                label_rows(statement.hosts),
                (*_COST_FIELDS[:3], *_DELIVERY_FIELDS),
            )
        )
    if statement.vms is not None:
        vms = [((vm.tenant, vm.vm, vm.tier, vm.flavor), vm.figures) for vm in statement.vms]
        parts.append(
            build_table("vms", "VMs", ["Tenant", "VM", "Tier", "Flavor"], vms, summary_fields)
        )
    parts.append(_build_adjustments_table(statement))
    status = "closed" if statement.closed else "open"
    subtitle = f"{statement.start} to {statement.end}, {status}, in {statement.currency}"
    if not all_columns:
        parts = [part for part in parts if not isinstance(part, Table) or part.rows]
    return Report("Billing report", parts, subtitle=subtitle)


def _build_headline_figures(statement: Statement) -> Headlines:
    fields = ("vcpu_hours", "charged", "credit", "due", "core_hours", "stranded_thread_hours")
    return Headlines(
        [(_COLUMNS[key], getattr(statement.total, key)) for key in (*fields, *_DELIVERY_FIELDS[:4])]
    )


def _build_notes(statement: Statement) -> Iterator[Note]:
    total = statement.total
    yield Note(
        f"Billed while {' or '.join(statement.billable_states)}. "
        f"The credit is {statement.violated_credit:%} of the charge for violated time, "
        f"and {statement.unobserved_credit:%} of that for unobserved time."
    )
    if not statement.tenants:
        yield Note("No VM was on a host in this period.")
    if unpriced := [name for name, tier in statement.tiers.items() if tier.unpriced_vcpu_hours]:
        yield Note(
            f"{total.unpriced_vcpu_hours:,.2f} vCPU-hours were charged nothing, because these "
            f"tiers had no price then: {', '.join(unpriced)}.",
            "warning",
        )
    if total.estimated_hours:
        yield Note(
            f"{total.estimated_hours:,.2f} VM-hours are estimated: sync was not running, and "
            "Nova no longer has the state or size of those servers at that time.",
            "warning",
        )
    if total.violated_hours:
        yield Note(f"Isolation was violated for {total.violated_hours:,.2f} VM-hours.", "warning")
    if total.unprotected_hours:
        yield Note(
            f"{total.unprotected_hours:,.2f} VM-hours ran without isolation, on hosts that were "
            "not adopted. None had been promised, so they earn no credit.",
            "warning",
        )
    if total.unobserved_hours:
        yield Note(f"No sample covers {total.unobserved_hours:,.2f} VM-hours of isolation.")
    margins = sorted(
        (offer.figures.margin, offer.flavor, offer.tier)
        for offer in statement.offers
        if offer.figures.margin
    )
    if losses := [
        f"{flavor} on {tier} ({margin:,.2f})" for margin, flavor, tier in margins if margin < 0
    ]:
        overflow_text = f"; and {len(losses) - 10} more" if len(losses) > 10 else ""
        yield Note(
            f"These cost more than they earn: {'; '.join(losses[:10])}{overflow_text}.", "warning"
        )
    net_adjustments: dict[str, Decimal] = defaultdict(Decimal)
    for adjustment in statement.adjustments:
        disposition = (
            f"carried to the one from {adjustment.carried_to}"
            if adjustment.carried_to
            else "outstanding"
        )
        net_adjustments[f"the period from {adjustment.start}, {disposition}"] += (
            adjustment.charged - adjustment.credit
        )
    for period_label, net in net_adjustments.items():
        yield Note(f"Late data adds {net:+,.2f} {statement.currency} to {period_label}.", "warning")
    if statement.closed_periods and not statement.closed:
        period_list = "; ".join(
            f"{period.start} to {period.end}" for period in statement.closed_periods
        )
        yield Note(
            f"It overlaps closed periods, and only whole ones keep their figures: {period_list}."
        )


def _build_tier_charts(statement: Statement) -> Iterator[BarChart]:
    tiers = dict(sorted(statement.tiers.items(), key=lambda item: -item[1].vcpu_hours)[:CHART_ROWS])

    def build_series(*fields: str) -> list[Series]:
        values = ([getattr(tier, key) or 0 for tier in tiers.values()] for key in fields)
        return [Series(_COLUMNS[key].title, row) for key, row in zip(fields, values, strict=True)]

    if statement.total.charged or statement.total.cost:
        money = build_series(
            "charged", "credit", *(["cost"] if statement.total.cost is not None else [])
        )
        yield BarChart("Money by tier", Column(statement.currency, 2), list(tiers), money)
    if tiers:
        hours = build_series("vcpu_hours", "core_hours", "stranded_thread_hours")
        yield BarChart("Sold and occupied, by tier", Column("Hours", 1), list(tiers), hours)
    if any(getattr(statement.total, key) for key in _ISOLATION_FIELDS):
        hours = build_series(*_ISOLATION_FIELDS)
        yield BarChart("Isolation by tier", Column("VM-hours", 1), list(tiers), hours, stacked=True)


def _build_distribution_parts(statement: Statement) -> Iterator[Part]:
    def build_share_column(title: str) -> Column:
        return Column(title, 1, percent=True)

    rows: list[Sequence[Cell]] = []
    ranges: dict[str, Spread] = {}
    for offer in sorted(statement.offers, key=lambda offer: -offer.figures.vcpu_hours):
        for between, spread in (("VMs", offer.between_vms), ("hosts", offer.between_hosts)):
            if spread is not None:
                ranges.setdefault(f"{offer.flavor} on {offer.tier}", spread)
                rows.append(
                    (offer.flavor, offer.tier, between, *msgspec.to_builtins(spread).values())
                )
    columns = [
        *map(Column, ("Flavor", "Tier", "Between", "Count")),
        *map(
            build_share_column, ("Lowest", "5th percentile", "Median", "95th percentile", "Highest")
        ),
    ]
    title = "Share of requested CPU time that was delivered"
    yield Table("spread", title, columns, rows, terminal_rows=TERMINAL_ROWS)
    if largest := dict(list(ranges.items())[:CHART_ROWS]):
        yield RangeChart(
            "Requested CPU time that was not delivered: median, and 5th to 95th percentile",
            build_share_column("Spent waiting"),
            list(largest),
            [(1 - spread.p95, 1 - spread.median, 1 - spread.p5) for spread in largest.values()],
        )
    yield Table(
        "outliers",
        f"Outliers, the worst {len(statement.outliers):,} of {statement.outlier_count:,}",
        [
            *map(Column, ("Tenant", "VM", "Host", "Flavor", "Tier")),
            *(build_share_column("Delivered"), build_share_column("Usual"), Column("Likely cause")),
        ],
        [
            (
                *(outlier.tenant, outlier.vm, outlier.host, outlier.flavor, outlier.tier),
                *(
                    outlier.delivered_share,
                    outlier.usual_share,
                    _OUTLIER_CAUSE_LABELS[outlier.cause],
                ),
            )
            for outlier in statement.outliers
        ],
        terminal_rows=TERMINAL_ROWS,
    )


def _build_adjustments_table(statement: Statement) -> Table:
    fields = (
        "vcpu_hours",
        "core_hours",
        "charged",
        "credit",
        *_ISOLATION_FIELDS,
        "estimated_hours",
    )
    return Table(
        "adjustments",
        "Adjustments to closed periods",
        [
            *map(Column, ("Period from", "Carried to", "Tenant", "VM")),
            *(_COLUMNS[key] for key in fields),
        ],
        list(
            map(attrgetter("start", "carried_to", "tenant", "vm", *fields), statement.adjustments)
        ),
        terminal_rows=TERMINAL_ROWS,
    )


def build_reconciliation_report(result: Reconciliation) -> Report:
    discrepancies = result.discrepancies
    kinds = Counter(entry.kind.replace("_", " ") for entry in discrepancies)
    parts: list[Part] = [
        Headlines(
            [
                (Column("VMs that agree"), result.matched),
                (Column("Discrepancies"), len(discrepancies)),
            ]
        )
    ]
    parts.append(Note(f"Compared: {', '.join(result.compared) or 'nothing; the bill is empty'}."))
    if discrepancies:
        counts = [Series("VMs", list(kinds.values()))]
        parts.append(BarChart("Discrepancies by kind", Column("VMs", 0), list(kinds), counts))
    else:
        parts.append(Note("The bill agrees with the ledger.", "good"))
    parts.append(
        Table(
            "discrepancies",
            "Discrepancies",
            [
                *map(Column, ("Kind", "Tenant", "VM")),
                *(Column("Billed hours", 2), Column("Ledger hours", 2), Column("Detail")),
            ],
            [
                (
                    entry.kind,
                    entry.tenant,
                    entry.vm,
                    entry.billed_hours,
                    entry.ledger_hours,
                    entry.detail,
                )
                for entry in discrepancies
            ],
            terminal_rows=50,
        )
    )
    subtitle = (
        f"{result.source}, {result.start} to {result.end}, within {result.tolerance_hours:g} h"
    )
    return Report("Reconciliation", parts, subtitle=subtitle, complete=not discrepancies)


def build_periods_report(periods: Sequence[ClosedPeriod]) -> Report:
    columns = [Column("Start"), Column("End"), Column("Closed at")]
    table = Table(
        "periods", "", columns, [(period.start, period.end, period.closed_at) for period in periods]
    )
    return Report("Closed periods", [table] if periods else [Note("No period is closed."), table])
