"""Admission checks on a VM's tier, shared by the service and the Nova filter's cached policy."""

from collections.abc import Sequence

from corepair.placement.model import BOUNDARY_STRENGTH, Boundary, Tier


def get_offer_error(tier: Tier, upgrades: Sequence[Boundary], boundary: Boundary) -> str | None:
    """The error for a `boundary` that is stronger than the tier's and not among its `upgrades`."""
    if BOUNDARY_STRENGTH[boundary] <= BOUNDARY_STRENGTH[tier.boundary] or boundary in upgrades:
        return None
    return f'tier "{tier.name}" offers {", ".join((tier.boundary, *upgrades))}, not {boundary}'
