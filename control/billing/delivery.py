"""Computes each running VM's delivered CPU time and enforced isolation from samples."""

import numpy as np

from corepair.control.billing import records as r
from corepair.control.billing.charges import build_meters
from corepair.control.billing.intervals import (
    AmountArray,
    IntArray,
    Intervals,
    sum_by_key,
    trim_overlaps,
)
from corepair.control.billing.money import BillingTerms
from corepair.control.billing.sample_matching import SampleArchive, SampleMatcher
from corepair.control.billing.usage import UsageSegments
from corepair.placement.model import BOUNDARY_STRENGTH


def compute_delivery(
    usage: UsageSegments, archive: SampleArchive, terms: BillingTerms
) -> dict[str, AmountArray]:
    segment, rows, start, end = SampleMatcher(usage, archive).match_samples()
    count, length, state = len(usage), end - start, rows[:, r.STATE]
    cpu, wait, idle = (
        _prorate_counters(rows[:, field], rows[:, r.START], rows[:, r.END], start, end)
        for field in (r.CPU_US, r.WAIT_US, r.FORCED_IDLE_US)
    )
    return {
        "cpu_us": sum_by_key(segment, cpu, count),
        "cpu_known_ms": sum_by_key(segment, length * (state & r.HAS_CPU > 0), count),
        "wait_us": sum_by_key(segment, wait, count),
        "wanted_us": sum_by_key(segment, (cpu + wait) * (state & r.HAS_WAIT > 0), count),
        "wait_known_ms": sum_by_key(segment, length * (state & r.HAS_WAIT > 0), count),
        "forced_idle_us": sum_by_key(segment, idle, count),
        "forced_idle_known_ms": sum_by_key(
            segment, length * (state & r.HAS_FORCED_IDLE > 0), count
        ),
        **_compute_isolation(usage, Intervals(segment, start, end), state, terms),
    }


def _prorate_counters(
    counts: IntArray, record_start: IntArray, record_end: IntArray, start: IntArray, end: IntArray
) -> IntArray:
    """Interpolate the part of each record's `counts` that falls between `start` and `end`."""
    partial = np.flatnonzero((start > record_start) | (end < record_end))
    length = (record_end - record_start)[partial]
    quotient, remainder = np.divmod(counts[partial], length)
    start_offset, end_offset = (start - record_start)[partial], (end - record_start)[partial]
    result = counts.copy()
    result[partial] = (
        quotient * (end_offset - start_offset)
        + remainder * end_offset // length
        - remainder * start_offset // length
    )
    return result


def _compute_isolation(
    usage: UsageSegments, sampled: Intervals, state: IntArray, terms: BillingTerms
) -> dict[str, AmountArray]:
    """Time is verified if the billed boundary was enforced on a host that supports it.

    Samples can overlap around an agent restart. The overlap counts once, as violated if any is.
    """
    vm_classes, count = usage.vm_classes, len(usage)
    billed_strength = usage.expand_by_vm_class(
        [BOUNDARY_STRENGTH[vm_class.boundary] for vm_class in vm_classes]
    )
    host_strength = usage.expand_by_capacity(
        [max(BOUNDARY_STRENGTH[b] for b in c.boundaries) for c in usage.capacities]
    )
    bounded = usage.running & (billed_strength > 0)
    sampled, state = sampled.select_rows(bounded[sampled.key]), state[bounded[sampled.key]]
    enforced_strength = np.minimum(state & r.ENFORCED_STRENGTH_MASK, host_strength[sampled.key])
    paired = usage.expand_by_vm_class([vm_class.paired for vm_class in vm_classes])[sampled.key] > 0
    unpaired = paired & (state & r.PAIRED == 0) & (enforced_strength < BOUNDARY_STRENGTH["process"])
    is_violated = (enforced_strength < billed_strength[sampled.key]) | unpaired
    observed, violated = trim_overlaps(sampled), trim_overlaps(sampled.select_rows(is_violated))
    observed_ms = sum_by_key(observed.key, observed.length, count)
    violated_ms = sum_by_key(violated.key, violated.length, count)
    credit = sum_by_key(
        violated.key, build_meters(usage, terms.violated_credit).compute_amounts(*violated), count
    )
    bounded_ms = (usage.end - usage.start) * bounded
    if terms.unobserved_credit:
        meter = build_meters(usage, terms.unobserved_credit)
        credit += meter.compute_amounts(np.arange(count), usage.start, usage.start + bounded_ms)
        credit -= sum_by_key(observed.key, meter.compute_amounts(*observed), count)
    return {
        "verified_ms": observed_ms - violated_ms,
        "violated_ms": violated_ms * usage.isolation_owed,
        "unprotected_ms": violated_ms * ~usage.isolation_owed,
        "unobserved_ms": bounded_ms - observed_ms,
        "credit": np.where(usage.isolation_owed, credit, 0),
    }
