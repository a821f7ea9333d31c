"""Resolves a VM's effective policy from its spec and its tenant's tier."""

from typing import Literal

from corepair.control.errors import Problem
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import EffectivePolicy, VMSpec, build_vm
from corepair.placement.admission import get_offer_error
from corepair.placement.model import BOUNDARY_STRENGTH, Tier, apply_tier, get_strongest_boundary
from corepair.placement.validation import validate_name, validate_vm

WeakerBoundaryAction = Literal["refuse", "raise"]


def resolve_policy(
    cache: FleetCache,
    spec: VMSpec,
    minimum: EffectivePolicy | None = None,
    *,
    is_explicit: bool = False,
) -> EffectivePolicy:
    """The strongest of `spec`, the tenant's tier and `minimum`, whose pairing is also kept.

    With `is_explicit`, as in a fleet file, only an assigned tier overrides `spec.boundary`.
    """
    tenant = cache.tenants.get(spec.tenant)
    is_assigned = tenant is not None and tenant.tier is not None
    return resolve_policy_for_tier(
        cache.get_tenant_tier(spec.tenant).tier, is_assigned, spec, minimum, is_explicit=is_explicit
    )


def resolve_policy_for_tier(
    tier: Tier,
    is_assigned: bool,
    spec: VMSpec,
    minimum: EffectivePolicy | None,
    *,
    is_explicit: bool,
) -> EffectivePolicy:
    promised = is_assigned or spec.boundary is not None
    floor = minimum or EffectivePolicy(tier.name, "host")
    boundary = get_strongest_boundary(spec.boundary or "host", floor.boundary)
    paired = (spec.paired or floor.paired) and boundary != "process"
    requested = EffectivePolicy(tier.name, boundary, paired, spec.traits, promised)
    if is_explicit and spec.boundary is not None and not is_assigned:
        return requested
    vm = apply_tier(build_vm(spec.name, spec, requested), tier)
    # A VM keeps the default tier's boundary on its tenant's first tier, but does not pay for it.
    billed_floor = floor.billed_boundary or floor.boundary
    if is_assigned and not floor.promised:
        billed_floor = "host"
    billed = get_strongest_boundary(
        get_strongest_boundary(spec.boundary or "host", tier.boundary), billed_floor
    )
    billed_boundary = None if billed == vm.boundary else billed
    return EffectivePolicy(tier.name, vm.boundary, vm.paired, vm.traits, promised, billed_boundary)


def validate_spec(spec: VMSpec) -> None:
    validate_vm(
        build_vm(
            spec.name, spec, EffectivePolicy("", spec.boundary or "host", spec.paired, spec.traits)
        )
    )
    validate_name("flavor", spec.flavor)


def validate_request(
    cache: FleetCache, spec: VMSpec, on_weaker_boundary: WeakerBoundaryAction = "refuse"
) -> None:
    """Raise unless `spec` is valid and the tenant's tier allows its boundary."""
    validate_spec(spec)
    record = cache.get_tenant_tier(spec.tenant)
    for group in spec.groups:
        if group not in cache.groups:
            raise Problem("unknown_reference", f'there is no group "{group}"')
    if spec.boundary is None or spec.boundary == record.tier.boundary:
        return
    if BOUNDARY_STRENGTH[spec.boundary] < BOUNDARY_STRENGTH[record.tier.boundary]:
        if on_weaker_boundary == "refuse":
            raise Problem(
                "boundary_too_weak",
                f'the tenant is on tier "{record.name}", whose boundary is {record.tier.boundary}; '
                f"a VM cannot ask for the weaker {spec.boundary}",
            )
    elif error := get_offer_error(record.tier, record.stronger_boundaries, spec.boundary):
        raise Problem("boundary_not_offered", error)
