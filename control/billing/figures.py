"""Converts exact integer totals to report figures. All rounding for display is done here."""

from corepair.control.billing.lines import (
    OVERCOMMIT_SCALE,
    PARTS_PER_CORE,
    PARTS_PER_THREAD,
    Totals,
)
from corepair.control.billing.money import MONEY_DECIMAL_PLACES, BillingTerms, millionths_to_decimal
from corepair.control.billing.times import HOUR_MS, Period, format_time
from corepair.reports.statement import Adjustment, Figures

_HOUR_US = 1000 * HOUR_MS
_PHYSICAL_CORE_HOUR = PARTS_PER_CORE * OVERCOMMIT_SCALE * HOUR_MS


def compute_figures(totals: Totals, terms: BillingTerms) -> Figures:
    earned = totals.charged - totals.credit
    cost = margin = per_core_hour = None
    if terms.core_hour_cost is not None:
        numerator, denominator = terms.core_hour_cost.as_integer_ratio()
        total_cost = (
            totals.physical_parts_ms
            * numerator
            * 10**MONEY_DECIMAL_PLACES
            // (denominator * _PHYSICAL_CORE_HOUR)
        )
        cost, margin = millionths_to_decimal(total_cost), millionths_to_decimal(earned - total_cost)
    if totals.physical_parts_ms:
        per_core_hour = millionths_to_decimal(
            earned * _PHYSICAL_CORE_HOUR // totals.physical_parts_ms
        )
    return Figures(
        hours=totals.billed_ms / HOUR_MS,
        vcpu_hours=totals.vcpu_ms / HOUR_MS,
        unpriced_vcpu_hours=totals.unpriced_vcpu_ms / HOUR_MS,
        estimated_hours=totals.estimated_ms / HOUR_MS,
        charged=millionths_to_decimal(totals.charged),
        credit=millionths_to_decimal(totals.credit),
        core_hours=totals.core_parts_ms / (PARTS_PER_CORE * HOUR_MS),
        stranded_thread_hours=totals.stranded_parts_ms / (PARTS_PER_THREAD * HOUR_MS),
        earned_per_core_hour=per_core_hour,
        cost=cost,
        margin=margin,
        cpu_hours=totals.cpu_us / _HOUR_US if totals.cpu_known_ms else None,
        wait_hours=totals.wait_us / _HOUR_US if totals.wait_known_ms else None,
        forced_idle_hours=totals.forced_idle_us / _HOUR_US if totals.forced_idle_known_ms else None,
        delivered_share=1 - totals.wait_us / totals.wanted_us if totals.wanted_us else None,
        measured_share=totals.wait_known_ms / totals.running_ms if totals.running_ms else None,
        verified_hours=totals.verified_ms / HOUR_MS,
        violated_hours=totals.violated_ms / HOUR_MS,
        unprotected_hours=totals.unprotected_ms / HOUR_MS,
        unobserved_hours=totals.unobserved_ms / HOUR_MS,
    )


ADJUSTED_FIELDS = (
    *("vcpu_ms", "core_parts_ms", "charged", "credit", "estimated_ms"),
    *("verified_ms", "violated_ms", "unprotected_ms", "unobserved_ms"),
)


def build_adjustment(
    period: Period, carried_to: str | None, tenant: str, vm: str, change: Totals
) -> Adjustment:
    figures = compute_figures(change, BillingTerms())
    return Adjustment(
        start=format_time(period.start),
        end=format_time(period.end),
        carried_to=carried_to,
        tenant=tenant,
        vm=vm,
        vcpu_hours=figures.vcpu_hours,
        core_hours=figures.core_hours,
        charged=figures.charged,
        credit=figures.credit,
        verified_hours=figures.verified_hours,
        violated_hours=figures.violated_hours,
        unprotected_hours=figures.unprotected_hours,
        unobserved_hours=figures.unobserved_hours,
        estimated_hours=figures.estimated_hours,
    )
