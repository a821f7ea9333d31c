"""Migrations and resizes. Each holds capacity at its destination until finished or aborted."""

from collections.abc import Mapping
from dataclasses import replace as replace_fields
from datetime import datetime

from corepair.control.errors import Problem
from corepair.control.scheduling.claims import Claim, compute_hold_expiry
from corepair.control.scheduling.host_selection import (
    HostSelection,
    NoHostFitsError,
    SelectionOptions,
    exclude_vm_from_state,
    require_unpaused,
    select_host,
)
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import (
    EffectivePolicy,
    PendingMove,
    VMRecord,
    VMSpec,
    build_vm,
    compute_resize_envelope,
    replace,
)
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.effective_policy import (
    WeakerBoundaryAction,
    resolve_policy,
    validate_request,
)
from corepair.placement.constraints import get_ineligibility_cause
from corepair.placement.mobility import get_immobility_reason, get_move_kind
from corepair.placement.model import VM
from corepair.placement.rejections import Cause, RejectionSummary
from corepair.solver.filters import get_migration_exclusions
from corepair.solver.host_selector import explain_placement


def start_move(
    transaction: FleetTransaction,
    record: VMRecord,
    options: SelectionOptions,
    *,
    spec: VMSpec | None = None,
    cold: bool = False,
    hold_seconds: float | None = None,
    on_weaker_boundary: WeakerBoundaryAction = "refuse",
) -> Claim:
    """Hold capacity for a migration, or with `spec` for a resize, which prefers the same host.

    A `cold` move restarts the VM, so mobility and migration domains do not restrict it. If
    `hold_seconds` is None, the hold lasts until `finish_move` or `abort_move`. Idempotent while the
    pending move has the same spec and its destination is one of the candidates.
    """
    cache, new = transaction.cache, spec or record.spec
    if record.host is None or record.state == "held":
        raise Problem("wrong_state", f'VM "{record.name}" is {record.state}, so it cannot move')
    if (move := record.move) is not None:
        if move.spec != new or not (options.candidates is None or move.host in options.candidates):
            raise Problem("wrong_state", f'VM "{record.name}" has another move in progress')
        if move.expires_at is not None:
            move = replace(move, expires_at=compute_hold_expiry(transaction, hold_seconds))
        return Claim(transaction.put_vm(replace(record, move=move), "move"), None)
    require_unpaused(cache)
    if (new.name, new.tenant, new.groups) != (record.name, record.tenant, record.spec.groups):
        raise Problem("conflict", "a resize cannot change a VM's name, tenant or groups")
    policy = record.policy
    if new != record.spec:
        # A boundary that the VM already has needs no offer from the tier.
        same_boundary = new.boundary == record.spec.boundary
        validate_request(
            cache, replace(new, boundary=None) if same_boundary else new, on_weaker_boundary
        )
        policy = resolve_policy(
            cache, new, policy, is_explicit=same_boundary and record.origin == "file"
        )
    selection = _select_destination(
        transaction, record, new, policy, options, resize=spec is not None, cold=cold
    )
    move = PendingMove(
        selection.host,
        new,
        policy,
        compute_hold_expiry(transaction, hold_seconds),
        str(selection.reasons),
    )
    event = "move" if spec is None else "resize"
    transaction.add_audit_entry(
        f"vm.{event}", record.id, name=record.name, source=record.host, target=move.host
    )
    return Claim(
        transaction.put_vm(replace(record, move=move, decided_at=transaction.now), event), selection
    )


def _select_destination(
    transaction: FleetTransaction,
    record: VMRecord,
    new: VMSpec,
    policy: EffectivePolicy,
    options: SelectionOptions,
    *,
    resize: bool,
    cold: bool,
) -> HostSelection:
    cache, strategy, source_host = transaction.cache, transaction.settings.strategy, record.host
    assert source_host is not None
    causes: Mapping[Cause, int] = {}
    # A resize restarts the VM, so only `movable` restricts it.
    subject = (
        replace_fields(record.vm, state="running", live_migratable=True) if resize else record.vm
    )
    immobility = (
        None if cold else get_immobility_reason(subject, get_move_kind(cache.get_host(source_host)))
    )
    allows_in_place = options.candidates is None or source_host in options.candidates
    if resize and allows_in_place and new.dedicated == record.spec.dedicated:
        vm = build_vm(record.key, *compute_resize_envelope(record.spec, record.policy, new, policy))
        try:
            with exclude_vm_from_state(cache, record):
                if _shrinks_on_overfull_host(cache, record, vm):
                    return HostSelection(
                        source_host,
                        (),
                        explain_placement(cache.cluster_state, vm, source_host, strategy),
                    )
                return select_host(
                    cache, vm, policy, replace_fields(options, candidates=[source_host]), strategy
                )
        except NoHostFitsError as error:
            if immobility:
                raise
            causes = error.refusal.causes
    if immobility:
        raise Problem("not_movable", f'VM "{record.name}" {immobility}')
    domain = cache.get_host(source_host).migration_domain
    exclusions = None if cold else get_migration_exclusions(cache.cluster_state, domain)
    try:
        return select_host(
            cache,
            build_vm(record.key, new, policy, source_host),
            policy,
            options,
            strategy,
            exclusions,
        )
    except NoHostFitsError as error:
        total = dict(error.refusal.causes)
        for cause, count in causes.items():
            total[cause] = total.get(cause, 0) + count
        raise NoHostFitsError(RejectionSummary(total)) from None


def _shrinks_on_overfull_host(cache: FleetCache, record: VMRecord, envelope: VM) -> bool:
    """Such a resize worsens no violation and may resolve one. Needs `exclude_vm_from_state`."""
    (source_host,) = record.hosts
    if (
        replace_fields(envelope, host=source_host) != record.vm
        or not cache.hosts[source_host].adopted
    ):
        return False
    load = cache.cluster_state.occupancy.loads[source_host]
    return (
        get_ineligibility_cause(cache.get_host(source_host), envelope) is None
        and load.get_fit_failure_cause(envelope) is not None
    )


def finish_move(
    transaction: FleetTransaction, record: VMRecord, at: datetime | None = None
) -> VMRecord:
    """Complete the pending move, if any, and free the VM's previous allocation."""
    if (move := record.move) is None:
        return record
    transaction.add_audit_entry(
        "vm.land", record.id, name=record.name, source=record.host, target=move.host
    )
    moved = replace(
        record,
        spec=move.spec,
        policy=move.policy,
        host=move.host,
        placement_reason=move.placement_reason,
        move=None,
        decided_at=transaction.now,
    )
    return transaction.put_vm(moved, "land", at)


def abort_move(transaction: FleetTransaction, record: VMRecord, event: str = "abort") -> VMRecord:
    """Cancel the pending move, if any, and free the capacity that it holds."""
    if record.move is None:
        return record
    transaction.add_audit_entry(f"vm.{event}", record.id, name=record.name, target=record.move.host)
    # An expiry only assumes that the move did not happen, so any observation may override it.
    decided_at = record.decided_at if event == "expire" else transaction.now
    aborted = replace(record, move=None, decided_at=decided_at)
    return transaction.put_vm(aborted, event, record.move.expires_at)
