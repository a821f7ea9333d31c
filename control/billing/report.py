"""The billing report for any period."""

from dataclasses import replace
from datetime import tzinfo
from decimal import Decimal

from corepair.control.billing.figures import compute_figures
from corepair.control.billing.lines import LineTable, Totals, concatenate_lines
from corepair.control.billing.metering import compute_period_lines
from corepair.control.billing.money import BillingTerms, round_amount
from corepair.control.billing.outliers import compute_delivery_distribution, select_worst_outliers
from corepair.control.billing.periods import (
    ClosedPeriodRecord,
    iter_adjustments,
    load_closed_lines,
    load_closed_periods,
)
from corepair.control.billing.settings import BillingSettings
from corepair.control.billing.spans import update_spans
from corepair.control.billing.times import Period, format_time, parse_period, parse_zone
from corepair.control.db.tables import to_ms
from corepair.control.service import Service
from corepair.placement.errors import InputError
from corepair.reports.statement import Figures, Offer, Statement, VMLine


def resolve_zone(service: Service, zone: str | None = None) -> tzinfo:
    return parse_zone(zone or service.get_settings(BillingSettings).billing_zone)


def resolve_period(
    service: Service,
    start: str | None,
    end: str | None,
    zone: str | None = None,
    *,
    until_now: bool = True,
) -> Period:
    """Parse user input. Without `start` and `end`, the period is the current month."""
    now = to_ms(service.store.clock()) if until_now else None
    return parse_period(start, end, resolve_zone(service, zone), now)


def clip_period_to_now(service: Service, period: Period) -> Period:
    """The part of a period that is not in the future."""
    return Period(period.start, max(period.start, min(period.end, to_ms(service.store.clock()))))


def build_statement(
    service: Service,
    period: Period,
    *,
    tenant: str | None = None,
    for_operator: bool = False,
    with_vms: bool = False,
    core_hour_cost: Decimal | None = None,
) -> Statement:
    """Host names and the economics of physical cores are only `for_operator`."""
    if tenant is None and not for_operator:
        raise ValueError("only an operator may see every tenant")
    terms = service.get_settings(BillingSettings).terms
    elapsed_period = clip_period_to_now(service, period)
    update_spans(service.database)
    with service.database.read() as connection:
        overlapping = [
            entry for entry in load_closed_periods(connection) if entry.period.overlaps(period)
        ]
        contained = [entry for entry in overlapping if period.contains(entry.period)]
        open_periods = _subtract_closed_periods(elapsed_period, contained)
        if closed := not _subtract_closed_periods(period, contained):
            terms = contained[-1].terms
        if mismatched := next(
            (record for record in contained if record.terms.currency != terms.currency), None
        ):
            raise InputError(
                f"{mismatched.period} was closed in {mismatched.terms.currency}, and other "
                f"parts of the period are in {terms.currency}; report on them separately"
            )
        parts = [load_closed_lines(connection, entry, tenant) for entry in contained]
        adjustments = list(iter_adjustments(connection, contained, parts, tenant))
        parts += [compute_period_lines(connection, part, terms, tenant) for part in open_periods]
        lines = concatenate_lines(
            parts or [compute_period_lines(connection, elapsed_period, terms, tenant)]
        )
    if not for_operator:
        terms = replace(terms, core_hour_cost=None)
        lines = lines.select_amounts(*(key for key in lines.amounts if key != "physical_parts_ms"))
    elif core_hour_cost is not None:
        terms = replace(terms, core_hour_cost=core_hour_cost)

    def sum_by_label(label: str, lines: LineTable) -> dict[str, Totals]:
        return {name: totals for (name,), totals in lines.group_by(label).to_sorted_rows()}

    def to_figures(totals: dict[str, Totals]) -> dict[str, Figures]:
        return {name: compute_figures(group_totals, terms) for name, group_totals in totals.items()}

    by_offer = lines.group_by("flavor", "tier")
    hosts = sum_by_label("host", lines) if for_operator else None
    complete_host_totals = hosts if tenant is None else None
    host_labels = ("host",) if for_operator else ()
    vms = compute_delivery_distribution(lines, ("tenant", "vm", *host_labels), complete_host_totals)
    between_hosts = (
        compute_delivery_distribution(lines, host_labels, complete_host_totals)
        if host_labels
        else None
    )
    tenants = _compute_tenant_figures(sum_by_label("tenant", lines), terms)
    total = compute_figures(by_offer.compute_totals(), terms)
    zero = round_amount(0, terms.currency_places)
    total.due = sum((entry.due or zero for entry in tenants.values()), zero)
    return Statement(
        start=format_time(period.start),
        end=format_time(period.end),
        currency=terms.currency,
        billable_states=terms.billable_states,
        violated_credit=terms.violated_credit,
        unobserved_credit=terms.unobserved_credit,
        closed=closed,
        closed_periods=[entry.summary for entry in overlapping],
        total=total,
        tenants=tenants,
        tiers=to_figures(sum_by_label("tier", by_offer)),
        flavors=to_figures(sum_by_label("flavor", by_offer)),
        hosts=None if hosts is None else to_figures(hosts),
        vms=_build_vm_lines(lines, terms) if with_vms else None,
        offers=[
            Offer(
                flavor=name[0],
                tier=name[1],
                figures=compute_figures(totals, terms),
                between_vms=vms.spreads.get(name),
                between_hosts=between_hosts.spreads.get(name) if between_hosts else None,
            )
            for name, totals in by_offer.to_sorted_rows()
        ],
        outliers=select_worst_outliers(
            vms.outliers + (between_hosts.outliers if between_hosts else [])
        ),
        outlier_count=vms.outlier_count + (between_hosts.outlier_count if between_hosts else 0),
        adjustments=adjustments,
    )


def _subtract_closed_periods(period: Period, contained: list[ClosedPeriodRecord]) -> list[Period]:
    edges = [
        period.start,
        *(time for record in contained for time in (record.period.start, record.period.end)),
        period.end,
    ]
    return [
        Period(start, end)
        for start, end in zip(edges[::2], edges[1::2], strict=True)
        if start < end
    ]


def _compute_tenant_figures(totals: dict[str, Totals], terms: BillingTerms) -> dict[str, Figures]:
    tenants = {
        name: compute_figures(tenant_totals, terms) for name, tenant_totals in totals.items()
    }
    for name, tenant_totals in totals.items():
        tenants[name].due = round_amount(
            tenant_totals.charged - tenant_totals.credit, terms.currency_places
        )
    return tenants


def _build_vm_lines(lines: LineTable, terms: BillingTerms) -> list[VMLine]:
    rows = lines.group_by("tenant", "vm", "tier", "flavor").to_sorted_rows()
    return [
        VMLine(tenant, vm, tier, flavor, compute_figures(totals, terms))
        for (tenant, vm, tier, flavor), totals in rows
    ]
