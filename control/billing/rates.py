"""The tier and the price at which a VM is billed. Both are independent of its host."""

from bisect import bisect_right
from collections.abc import Sequence
from decimal import Decimal
from operator import itemgetter
from typing import NamedTuple

from corepair.control.billing.histories import History
from corepair.placement.model import BOUNDARY_STRENGTH, Boundary, Tier


class Rate(NamedTuple):
    tier: str
    price: Decimal | None


def compute_rate_history(
    tiers: History[Tier], name: str, boundary: Boundary
) -> list[tuple[int, Rate]]:
    """Return the rates, with start times, of a VM with `boundary` on the tier `name`."""
    tenant_tier, boundary_tier = tiers[name], tiers[boundary]
    rates: list[tuple[int, Rate]] = []
    for since in sorted({since for since, _ in (*tenant_tier, *boundary_tier)}):
        rate = _select_rate(_get_tier_at(tenant_tier, since), _get_tier_at(boundary_tier, since))
        if not rates or rates[-1][1] != rate:
            rates.append((since, rate))
    return rates


def _get_tier_at(history: Sequence[tuple[int, Tier]], time: int) -> Tier:
    return history[bisect_right(history, time, key=itemgetter(0)) - 1][1]


def _select_rate(tenant_tier: Tier, boundary_tier: Tier) -> Rate:
    """Requesting a stronger boundary that has no price must not make a VM free."""
    if tenant_tier.boundary == boundary_tier.boundary:
        return Rate(tenant_tier.name, tenant_tier.price)
    unpriced = (
        boundary_tier.price is None
        and BOUNDARY_STRENGTH[boundary_tier.boundary] > BOUNDARY_STRENGTH[tenant_tier.boundary]
    )
    return Rate(boundary_tier.name, tenant_tier.price if unpriced else boundary_tier.price)
