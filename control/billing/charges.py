"""Computes charges, which are independent of a VM's host and of co-located VMs."""

from decimal import Decimal

import numpy as np

from corepair.control.billing.intervals import AmountArray
from corepair.control.billing.money import BillingTerms, Meters
from corepair.control.billing.usage import UsageSegments


def build_meters(usage: UsageSegments, share: Decimal | int = 1) -> Meters:
    return Meters(
        usage.prices,
        usage.price,
        usage.expand_by_vm_class([vm_class.vcpus for vm_class in usage.vm_classes]),
        share,
    )


def compute_charges(usage: UsageSegments, terms: BillingTerms) -> dict[str, AmountArray]:
    billed = usage.state.is_in(terms.billable_states)
    length = usage.end - usage.start
    vcpu_ms = (
        length
        * billed
        * usage.expand_by_vm_class([vm_class.vcpus for vm_class in usage.vm_classes])
    )
    unpriced = np.array([price is None for price in usage.prices], bool)[usage.price]
    segments = np.arange(len(usage))
    return {
        "billed_ms": length * billed,
        "unbilled_ms": length * ~(billed | usage.state.is_in(["held"])),
        "vcpu_ms": vcpu_ms,
        "unpriced_vcpu_ms": vcpu_ms * unpriced,
        "estimated_ms": length * (usage.estimated & ~usage.state.is_in(["held"])),
        "charged": build_meters(usage).compute_amounts(
            segments, usage.start, usage.start + length * billed
        ),
    }
