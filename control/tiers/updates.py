"""Updates of tiers and tenants. VMs are raised at once, but lowered only with `lower`."""

from collections.abc import Iterable
from dataclasses import replace as replace_fields

from corepair.control.errors import Problem
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import (
    EffectivePolicy,
    TenantRecord,
    TierRecord,
    VMRecord,
    VMSpec,
    replace,
)
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.effective_policy import resolve_policy_for_tier, validate_request
from corepair.control.tiers.impact import BoundaryImpact, compute_boundary_impact
from corepair.control.tiers.timeline import read_default_tier
from corepair.placement.errors import InputError, format_unknown_name
from corepair.placement.model import BOUNDARY_STRENGTH, BUILT_IN_TIERS, Boundary, Tier
from corepair.placement.validation import validate_tier


def _apply_tier_to_vm(record: VMRecord, tier: Tier, is_assigned: bool, lower: bool) -> VMRecord:
    def resolve_again(spec: VMSpec, old: EffectivePolicy) -> EffectivePolicy:
        floor = None if lower else old
        return resolve_policy_for_tier(
            tier, is_assigned, spec, floor, is_explicit=record.origin == "file"
        )

    move = record.move and replace(
        record.move, policy=resolve_again(record.move.spec, record.move.policy)
    )
    return replace(record, policy=resolve_again(record.spec, record.policy), move=move)


def _compute_changed_vms(
    cache: FleetCache, tenant: str, tier: Tier, is_assigned: bool, lower: bool
) -> list[VMRecord]:
    records = cache.vms_by_tenant.get(tenant, {}).values()
    return [
        new for old in records if (new := _apply_tier_to_vm(old, tier, is_assigned, lower)) != old
    ]


def preview_tier_update(cache: FleetCache, record: TierRecord, lower: bool) -> list[VMRecord]:
    """Validate a new or changed tier, and return the updated records of the affected VMs."""
    tier = record.tier
    validate_tier(tier)
    if tier.name in BUILT_IN_TIERS and tier.boundary != tier.name:
        raise InputError(f'the built-in tier "{tier.name}" keeps its boundary; make another tier')
    for boundary in record.upgrades or ():
        if BOUNDARY_STRENGTH[boundary] <= BOUNDARY_STRENGTH[tier.boundary]:
            raise InputError(f"upgrades: {boundary} is not stronger than {tier.boundary}")
    if record.retired and tier.name == cache.default_tier:
        raise Problem("in_use", f'"{tier.name}" is the default tier, so it cannot be retired')
    old = cache.tiers.get(tier.name)
    if old is not None and replace_fields(old.tier, price=tier.price) == tier and not lower:
        return []
    changed = []
    for name in cache.vms_by_tenant:
        assigned_tier = cache.tenants[name].tier if name in cache.tenants else None
        if (assigned_tier or cache.default_tier) == tier.name:
            changed += _compute_changed_vms(cache, name, tier, assigned_tier is not None, lower)
    return changed


def preview_tenant_update(cache: FleetCache, record: TenantRecord, lower: bool) -> list[VMRecord]:
    """Validate a tenant's tier, and return the updated records of the affected VMs."""
    old = cache.tenants.get(record.name, TenantRecord(record.name))
    for name in (record.tier, *record.offered):
        if name is not None and name not in cache.tiers:
            raise Problem("unknown_reference", format_unknown_name("tier", name, cache.tiers))
    tier = cache.tiers[record.tier or cache.default_tier]
    if tier.retired and record.tier not in (None, old.tier):
        raise Problem("tier_retired", f'tier "{tier.name}" is retired, and takes no more tenants')
    return _compute_changed_vms(cache, record.name, tier.tier, record.tier is not None, lower)


def save_tier(
    transaction: FleetTransaction, record: TierRecord, *, lower: bool = False
) -> BoundaryImpact:
    changed = preview_tier_update(transaction.cache, record, lower)
    old = transaction.cache.tiers.get(record.name)
    if transaction.put_tier(record, lower_vms=lower) is not old:
        transaction.add_audit_entry("tier.save", record.name, tier=replace(record, version=0))
    return _save_changed_vms(transaction, changed)


def save_tenant(
    transaction: FleetTransaction, record: TenantRecord, *, lower: bool = False
) -> BoundaryImpact:
    changed = preview_tenant_update(transaction.cache, record, lower)
    old_tier = transaction.cache.get_tenant_tier(record.name).name
    old = transaction.cache.tenants.get(record.name)
    if transaction.put_tenant(record, lower_vms=lower) is not old:
        transaction.add_audit_entry(
            "tenant.save", record.name, was=old_tier, tier=record.tier, offered=record.offered
        )
    return _save_changed_vms(transaction, changed)


def preview_default_tier_update(cache: FleetCache) -> list[VMRecord]:
    """The updated records of the VMs that are still on a previous `default_tier`."""
    changed = []
    for name, records in cache.vms_by_tenant.items():
        tier = cache.get_tenant_tier(name).tier
        if any(record.policy.tier != tier.name for record in records.values()):
            changed += _compute_changed_vms(cache, name, tier, is_assigned=False, lower=False)
    return changed


def apply_default_tier(transaction: FleetTransaction) -> BoundaryImpact:
    if read_default_tier(transaction.connection) != transaction.cache.default_tier:
        transaction.record_tier_assignment(None, transaction.cache.default_tier, lower_vms=False)
    if changed := preview_default_tier_update(transaction.cache):
        transaction.add_audit_entry(
            "tier.default", transaction.cache.default_tier, vms=len(changed)
        )
    return _save_changed_vms(transaction, changed)


def set_boundary(
    transaction: FleetTransaction,
    record: VMRecord,
    boundary: Boundary | None,
    *,
    lower: bool = False,
) -> BoundaryImpact:
    """Set the VM's requested boundary. With None, its tier's boundary applies."""
    cache = transaction.cache
    if record.move is not None:
        raise Problem("wrong_state", f'VM "{record.name}" has a move in progress')
    spec = replace(
        record.spec, boundary=boundary, paired=record.spec.paired and boundary != "process"
    )
    validate_request(cache, spec)
    tenant = cache.tenants.get(record.tenant, TenantRecord(record.tenant))
    tier = cache.get_tenant_tier(record.tenant).tier
    new = _apply_tier_to_vm(
        replace(record, spec=spec, decided_at=transaction.now), tier, tenant.tier is not None, lower
    )
    if (
        not lower
        and BOUNDARY_STRENGTH[boundary or tier.boundary] < BOUNDARY_STRENGTH[record.policy.boundary]
    ):
        detail = (
            f"this lowers the boundary from {record.policy.boundary}; set lower: true to confirm"
        )
        raise Problem("would_lower_boundary", detail)
    transaction.add_audit_entry("vm.boundary", record.id, name=record.name, boundary=boundary)
    return _save_changed_vms(transaction, [new])


def _save_changed_vms(transaction: FleetTransaction, changed: list[VMRecord]) -> BoundaryImpact:
    impact = compute_boundary_impact(transaction.cache, changed)
    for record in changed:
        old_boundary, boundary = (
            transaction.cache.vms[record.id].policy.boundary,
            record.policy.boundary,
        )
        if BOUNDARY_STRENGTH[boundary] < BOUNDARY_STRENGTH[old_boundary]:
            transaction.add_audit_entry(
                "vm.lower", record.id, name=record.name, was=old_boundary, boundary=boundary
            )
        transaction.put_vm(record, "tier")
    return impact


def list_selectable_tiers(cache: FleetCache, tenant: str) -> Iterable[TierRecord]:
    """The tiers that a token of `tenant` may select."""
    offered = cache.tenants[tenant].offered if tenant in cache.tenants else ()
    return (r for r in cache.tiers.values() if not r.retired and (r.public or r.name in offered))


def require_boundaries_offered(cache: FleetCache, tenant: str) -> None:
    """Stops a tenant from keeping an expensive tier's boundary after switching to a cheap tier."""
    record = cache.get_tenant_tier(tenant)
    offered = (record.tier.boundary, *record.stronger_boundaries)
    for vm in cache.vms_by_tenant.get(tenant, {}).values():
        if vm.policy.boundary not in offered:
            raise Problem(
                "boundary_not_offered",
                f'VM "{vm.name}" would keep the boundary {vm.policy.boundary}, which tier '
                f'"{record.name}" does not offer; lower_vms lowers those that did not ask for it',
            )
