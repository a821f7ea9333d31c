"""Sets `billed_boundary` on VMs whose tenant got its first tier before schema 0008."""

from sqlalchemy import Connection

from corepair.control.state.cache import FleetCache
from corepair.control.state.ledger import read_timelines
from corepair.control.state.records import VMRecord, replace
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.timeline import read_tier_timelines
from corepair.placement.model import BOUNDARY_STRENGTH, Boundary


def _list_vms_billed_above_tier(cache: FleetCache) -> list[VMRecord]:
    """Excludes VMs that request their boundary."""
    return [
        record
        for record in cache.vms.values()
        if record.policy.promised
        and record.policy.billed_boundary is None
        and record.policy.boundary != record.spec.boundary
        and record.policy.boundary != cache.get_tenant_tier(record.tenant).tier.boundary
    ]


def find_overbilled_vms(cache: FleetCache, connection: Connection) -> list[VMRecord]:
    """Corrected records of the VMs that are billed for a boundary that was never promised."""
    candidates = _list_vms_billed_above_tier(cache)
    timelines = read_timelines(connection, [record.id for record in candidates])
    tenants = (record.tenant for record in candidates)
    tier_timelines = read_tier_timelines(connection, tenants, cache.default_tier)
    corrected = []
    for record in candidates:
        entries, tiers = timelines[record.id], tier_timelines[record.tenant]
        if not entries or entries[0]["promised"]:
            continue
        first_tier_index = next(
            (i for i, tier_change in enumerate(tiers) if tier_change.assigned), None
        )
        if first_tier_index is None:
            continue
        promised: list[Boundary] = [
            tier_change.tier.boundary for tier_change in tiers[first_tier_index:]
        ]
        promised += [entry["asked_boundary"] for entry in entries if entry["asked_boundary"]]
        boundary = max(promised, key=BOUNDARY_STRENGTH.__getitem__)
        if BOUNDARY_STRENGTH[boundary] < BOUNDARY_STRENGTH[record.policy.boundary]:
            policy, move = replace(record.policy, billed_boundary=boundary), record.move
            if move is not None and move.policy == record.policy:
                move = replace(move, policy=policy)
            corrected.append(replace(record, policy=policy, move=move))
    return corrected


def correct_overbilled_vms(transaction: FleetTransaction) -> None:
    """Applies from `transaction.now`, and leaves the enforced boundaries unchanged."""
    for record in find_overbilled_vms(transaction.cache, transaction.connection):
        transaction.put_vm(record, "tier")
