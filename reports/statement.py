"""A billing report and a reconciliation as plain data, which is also their JSON.

Money is `Decimal`, and a string in JSON. None means unknown, never zero. Times are in UTC.
"""

from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

OutlierCause = Literal["forced_idle", "overcommit", "shared_sibling"]
DiscrepancyKind = Literal[
    "billed_not_running",
    "running_not_billed",
    "wrong_tenant",
    "wrong_size",
    "wrong_tier",
    "hours_differ",
    "amount_differs",
]


@dataclass(slots=True)
class Figures:
    hours: float
    """VM-hours in a billable state."""
    vcpu_hours: float
    unpriced_vcpu_hours: float
    """The part of `vcpu_hours` whose tier had no price at the time."""
    estimated_hours: float
    """VM-hours, billed or not, whose state or size Nova's records did not establish."""
    charged: Decimal
    credit: Decimal
    core_hours: float
    stranded_thread_hours: float
    earned_per_core_hour: Decimal | None
    """Charged less credit, for each hour of a physical core."""
    cost: Decimal | None
    margin: Decimal | None
    cpu_hours: float | None
    wait_hours: float | None
    forced_idle_hours: float | None
    delivered_share: float | None
    """CPU time, as a share of CPU time and wait."""
    measured_share: float | None
    """The share of running time from which `delivered_share` was measured."""
    verified_hours: float
    violated_hours: float
    unprotected_hours: float
    """VM-hours on hosts that were not adopted, for VMs with no isolation promise."""
    unobserved_hours: float
    due: Decimal | None = None
    """Charged less credit, rounded to the currency. Only for a tenant and for the total."""


@dataclass(slots=True)
class VMLine:
    tenant: str
    vm: str
    tier: str
    flavor: str
    figures: Figures


@dataclass(slots=True)
class Spread:
    """The distribution of `delivered_share`."""

    count: int
    lowest: float
    p5: float
    median: float
    p95: float
    highest: float


@dataclass(slots=True)
class Offer:
    """One flavor on one tier."""

    flavor: str
    tier: str
    figures: Figures
    between_vms: Spread | None
    between_hosts: Spread | None


@dataclass(slots=True)
class Outlier:
    """A VM on a host, or a whole host, whose delivered share is far below the offer's usual one."""

    flavor: str
    tier: str
    tenant: str | None
    vm: str | None
    host: str | None
    delivered_share: float
    usual_share: float
    cause: OutlierCause | None


@dataclass(slots=True)
class ClosedPeriod:
    start: str
    end: str
    closed_at: str


@dataclass(slots=True)
class Adjustment:
    """A correction from late data for one VM in a closed period. No `Figures` includes it."""

    start: str
    end: str
    carried_to: str | None
    """The start of the later period that was closed with it. None while it is outstanding."""
    tenant: str
    vm: str
    vcpu_hours: float
    core_hours: float
    charged: Decimal
    credit: Decimal
    verified_hours: float
    violated_hours: float
    unprotected_hours: float
    unobserved_hours: float
    estimated_hours: float


@dataclass(slots=True)
class Statement:
    start: str
    end: str
    currency: str
    billable_states: tuple[str, ...]
    violated_credit: Decimal
    unobserved_credit: Decimal
    closed: bool
    """Whether closed periods cover the whole range, so that its figures are final."""
    closed_periods: list[ClosedPeriod]
    """The closed periods that overlap the range. A partial overlap is recomputed."""
    total: Figures
    tenants: dict[str, Figures]
    tiers: dict[str, Figures]
    flavors: dict[str, Figures]
    hosts: dict[str, Figures] | None
    """None in a tenant's statement."""
    vms: list[VMLine] | None
    """None unless requested."""
    offers: list[Offer]
    outliers: list[Outlier]
    """Sorted by severity, the worst first."""
    outlier_count: int
    adjustments: list[Adjustment]


@dataclass(slots=True)
class Discrepancy:
    kind: DiscrepancyKind
    tenant: str | None
    vm: str
    billed_hours: float | None
    ledger_hours: float
    detail: str


@dataclass(slots=True)
class Reconciliation:
    start: str
    end: str
    source: str
    tolerance_hours: float
    compared: list[str]
    """The fields that the bill contains, such as `hours` and `tier`. No others were checked."""
    matched: int
    """The number of VMs on which the bill and the ledger agree."""
    discrepancies: list[Discrepancy]
