"""Compares a bill with the usage ledger, per VM."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from decimal import Decimal
from unicodedata import normalize

from corepair.control.billing.bills import TOTAL_ROW_NAME, BilledItem
from corepair.control.billing.lines import LineTable
from corepair.control.billing.metering import compute_period_lines
from corepair.control.billing.money import BillingTerms, millionths_to_decimal
from corepair.control.billing.periods import load_closed_periods
from corepair.control.billing.report import clip_period_to_now
from corepair.control.billing.settings import BillingSettings
from corepair.control.billing.spans import update_spans
from corepair.control.billing.times import HOUR_MS, Period, format_time
from corepair.control.billing.usage import format_flavor_placeholder
from corepair.control.db.tables import from_ms
from corepair.control.openstack.usage import read_tenant_usage
from corepair.control.service import Service
from corepair.placement.errors import InputError
from corepair.reports.statement import Discrepancy, DiscrepancyKind, Reconciliation

TOLERANCE_HOURS = 0.1


@dataclass(frozen=True, slots=True)
class _LedgerItem:
    """One VM at one size and tier."""

    tenant: str
    vm: str
    hours: float
    unbilled_hours: float
    vcpus: int
    memory_mb: int
    flavor: str | None
    tier: str
    charged: Decimal
    credit: Decimal


_COMPARED_ATTRIBUTES: Sequence[
    tuple[DiscrepancyKind, str, Callable[[BilledItem | _LedgerItem], object]]
] = (
    ("wrong_tenant", "tenant {}", lambda line: line.tenant),
    ("wrong_size", "{} vCPU", lambda line: line.vcpus),
    ("wrong_size", "{} MB", lambda line: line.memory_mb),
    ("wrong_size", "flavor {}", lambda line: line.flavor),
    ("wrong_tier", "tier {}", lambda line: line.tier),
)


def reconcile_bill(
    service: Service,
    period: Period,
    bill: Sequence[BilledItem],
    source: str,
    tolerance_hours: float = TOLERANCE_HOURS,
) -> Reconciliation:
    """Uses the current ledger, including adjustments. A closed period keeps its terms."""
    terms = service.get_settings(BillingSettings).terms
    elapsed_period = clip_period_to_now(service, period)
    update_spans(service.database)
    with service.database.read() as connection:
        terms = next(
            (c.terms for c in load_closed_periods(connection) if c.period.contains(period)), terms
        )
        lines = compute_period_lines(connection, elapsed_period, terms, None)
    matched, discrepancies = 0, []
    for billed, recorded in _pair_items(bill, _iter_ledger_items(lines)):
        first_item = recorded[0] if recorded else billed[0]
        hours = [item.hours for item in billed]
        billed_hours = None if None in hours else sum(filter(None, hours), 0.0)
        ledger_hours = sum((entry.hours for entry in recorded), 0.0)
        mismatches = dict(_find_mismatches(billed, recorded, tolerance_hours, terms))
        matched += bool(billed) and not mismatches
        discrepancies += [
            Discrepancy(kind, first_item.tenant, first_item.vm, billed_hours, ledger_hours, detail)
            for kind, detail in mismatches.items()
        ]
    discrepancies.sort(key=lambda entry: (entry.kind, entry.tenant or "", entry.vm))
    start, end = format_time(period.start), format_time(period.end)
    field_names = (field.name for field in fields(BilledItem))
    compared = [key for key in field_names if any(getattr(item, key) is not None for item in bill)]
    return Reconciliation(start, end, source, tolerance_hours, compared, matched, discrepancies)


def fetch_nova_bill(service: Service, period: Period) -> list[BilledItem]:
    """Nova counts from launch to deletion, stopped or not, and at a server's latest flavor."""
    if period.start == period.end:
        raise InputError("the period has not started, so Nova has no usage for it")
    return [
        BilledItem(
            usage.vm,
            usage.hours,
            usage.tenant,
            vcpus=usage.vcpus,
            memory_mb=usage.memory_mb,
            flavor=usage.flavor or None,
        )
        for usage in read_tenant_usage(service, from_ms(period.start), from_ms(period.end))
    ]


def _iter_ledger_items(lines: LineTable) -> Iterator[_LedgerItem]:
    lines = lines.select_amounts("billed_ms", "unbilled_ms", "charged", "credit")
    for labels, totals in lines.group_by("tenant", "vm", "size", "flavor", "tier").to_sorted_rows():
        tenant, vm, (vcpus, memory_mb), flavor, tier = labels
        yield _LedgerItem(
            tenant=tenant,
            vm=vm,
            hours=totals.billed_ms / HOUR_MS,
            unbilled_hours=totals.unbilled_ms / HOUR_MS,
            vcpus=vcpus,
            memory_mb=memory_mb,
            flavor=None if flavor == format_flavor_placeholder(vcpus, memory_mb) else flavor,
            tier=tier,
            charged=millionths_to_decimal(totals.charged),
            credit=millionths_to_decimal(totals.credit),
        )


def _normalize_name(name: object) -> str:
    """Ignore letter case, no-break spaces and Unicode composition."""
    return normalize("NFKC", str(name)).casefold()


def _pair_items(
    bill: Iterable[BilledItem], ledger: Iterable[_LedgerItem]
) -> Iterator[tuple[list[BilledItem], list[_LedgerItem]]]:
    """Group items by VM name, and also by tenant if several tenants use the name."""
    by_name: dict[str, tuple[list[BilledItem], list[_LedgerItem]]] = defaultdict(lambda: ([], []))
    for item in bill:
        by_name[_normalize_name(item.vm)][0].append(item)
    for entry in ledger:
        by_name[_normalize_name(entry.vm)][1].append(entry)
    for name, (billed, recorded) in by_name.items():
        if name == TOTAL_ROW_NAME and not recorded:
            continue
        tenants = {line.tenant for line in recorded}
        if len(tenants) < 2 or any(item.tenant is None for item in billed):
            yield billed, recorded
            continue
        by_tenant: dict[str, tuple[list[BilledItem], list[_LedgerItem]]] = defaultdict(
            lambda: ([], [])
        )
        for item in billed:
            by_tenant[_normalize_name(item.tenant)][0].append(item)
        for entry in recorded:
            by_tenant[_normalize_name(entry.tenant)][1].append(entry)
        yield from by_tenant.values()


def _find_mismatches(
    billed: list[BilledItem], recorded: list[_LedgerItem], tolerance: float, terms: BillingTerms
) -> Iterator[tuple[DiscrepancyKind, str]]:
    hours, unbilled = (
        sum(entry.hours for entry in recorded),
        sum(entry.unbilled_hours for entry in recorded),
    )
    unbilled_note = f"; it spent {unbilled:.2f} h in states that are not billed" if unbilled else ""
    if not hours:
        if any(
            sum(getattr(item, key) or 0 for item in billed)
            for key in ("hours", "vcpu_hours", "amount")
        ):
            yield "billed_not_running", "it did not run in the period" + unbilled_note
        return
    if not billed:
        yield "running_not_billed", f"it ran for {hours:.2f} h and is not on the bill"
        return
    recorded = [entry for entry in recorded if entry.hours]
    mismatches: dict[DiscrepancyKind, str] = {}
    for kind, template, get_value in _COMPARED_ATTRIBUTES:
        if _has_attribute_mismatch(billed, recorded, get_value, tolerance):
            billed_values = _format_attribute_values(billed, template, get_value)
            recorded_values = _format_attribute_values(recorded, template, get_value)
            mismatches.setdefault(kind, f"billed as {billed_values}, ran as {recorded_values}")
    vcpu_hours = sum(entry.hours * entry.vcpus for entry in recorded)
    if all(item.hours is not None for item in billed):
        billed_total = sum(item.hours or 0 for item in billed)
        if abs(billed_total - hours) > tolerance:
            mismatches["hours_differ"] = (
                f"billed for {billed_total:.2f} h, ran for {hours:.2f} h" + unbilled_note
            )
    if not mismatches and all(item.vcpu_hours is not None for item in billed):
        billed_total = sum(item.vcpu_hours or 0 for item in billed)
        if abs(billed_total - vcpu_hours) > tolerance * max(entry.vcpus for entry in recorded):
            mismatches["hours_differ"] = (
                f"billed for {billed_total:.2f} vCPU-h, ran {vcpu_hours:.2f}" + unbilled_note
            )
    if not mismatches and all(item.amount is not None for item in billed):
        amount = sum((item.amount or 0 for item in billed), Decimal())
        charged = sum((entry.charged for entry in recorded), Decimal())
        decimal_places = terms.currency_places
        amount_tolerance = charged * Decimal(tolerance / hours) + Decimal(len(billed)).scaleb(
            -decimal_places
        )
        credited = charged - sum(entry.credit for entry in recorded)
        if min(abs(amount - charged), abs(amount - credited)) > amount_tolerance:
            mismatches["amount_differs"] = (
                f"billed {amount}, and the charge is {charged:.{decimal_places}f}"
            )
    yield from mismatches.items()


def _has_attribute_mismatch(
    billed: list[BilledItem],
    recorded: list[_LedgerItem],
    get_value: Callable[[BilledItem | _LedgerItem], object],
    tolerance: float,
) -> bool:
    """Whether the bill names a value that the VM never had, or moves hours from one to another."""
    if any(get_value(line) is None for lines in (billed, recorded) for line in lines):
        return False
    excess: dict[str, float] = defaultdict(float)
    for entry in recorded:
        excess[_normalize_name(get_value(entry))] -= entry.hours
    if any(_normalize_name(get_value(item)) not in excess for item in billed if item.hours != 0):
        return True
    for item in billed:
        excess[_normalize_name(get_value(item))] += item.hours or 0
    total_excess = sum(hours for hours in excess.values() if hours > 0)
    return min(total_excess, total_excess - sum(excess.values())) > tolerance


def _format_attribute_values(
    lines: Sequence[BilledItem | _LedgerItem],
    template: str,
    get_value: Callable[[BilledItem | _LedgerItem], object],
) -> str:
    hours: dict[object, float] = defaultdict(float)
    for line in lines:
        hours[get_value(line)] += line.hours or 0
    if len(hours) == 1:
        return template.format(*hours)
    return " and ".join(
        f"{template.format(key)} for {value_hours:.2f} h" for key, value_hours in hours.items()
    )
