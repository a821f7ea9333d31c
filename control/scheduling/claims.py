"""Claims: select a host for a VM and allocate its capacity in one transaction."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from datetime import datetime, timedelta
from typing import Any

from corepair.control.errors import Problem
from corepair.control.scheduling.host_selection import (
    HostSelection,
    NoHostFitsError,
    SelectionOptions,
    require_unpaused,
    select_host,
)
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import (
    HOSTLESS_STATES,
    Origin,
    VMRecord,
    VMSpec,
    VMState,
    build_vm,
    replace,
)
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.effective_policy import (
    WeakerBoundaryAction,
    resolve_policy,
    validate_request,
)
from corepair.placement.errors import InputError
from corepair.placement.validation import MAX_NAME_LENGTH, MAX_VMS


@dataclass(frozen=True, slots=True)
class ClaimRequest:
    spec: VMSpec
    options: SelectionOptions = SelectionOptions()  # noqa: RUF009 (frozen)
    hold_seconds: float | None = None
    """If set, the VM is `held`, and is released after this time unless confirmed."""
    id: str | None = None
    origin: Origin = "api"
    on_weaker_boundary: WeakerBoundaryAction = "refuse"
    """The action if `spec.boundary` is weaker than the boundary of the tenant's tier."""
    details: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Claim:
    vm: VMRecord
    selection: HostSelection | None
    """None if an identical request had already succeeded."""

    @property
    def alternates(self) -> tuple[str, ...]:
        return self.selection.alternates if self.selection else ()


def generate_vm_id() -> str:
    return str(uuid.uuid4())


def generate_unique_key(cache: FleetCache, name: str, vm_id: str) -> str:
    """`name` if no other VM has it as its key, and otherwise `name` with a suffix."""
    key, suffix = name, vm_id[:8]
    while key in cache.vms_by_key:
        key = f"{name[: MAX_NAME_LENGTH - len(suffix) - 1]}~{suffix}".strip()
        suffix = generate_vm_id()[:8]
    return key


def compute_hold_expiry(
    transaction: FleetTransaction, hold_seconds: float | None
) -> datetime | None:
    return None if hold_seconds is None else transaction.now + timedelta(seconds=hold_seconds)


def claim_vm(transaction: FleetTransaction, request: ClaimRequest) -> Claim:
    """Place a new, unplaced or shelved VM. Idempotent: the same spec returns the same host.

    A repeated request renews a hold, or confirms it if `hold_seconds` is None. A hold whose host is
    no longer a candidate is placed again. Raises NoHostFitsError or another Problem, in which case
    nothing has changed.
    """
    cache, spec, candidates = transaction.cache, request.spec, request.options.candidates
    old = _find_existing_vm(cache, request)
    if old is not None and old.state not in HOSTLESS_STATES:
        if old.spec != spec:
            raise Problem("name_taken", f'VM "{spec.name}" exists, and differs from this request')
        if old.state != "held":
            return Claim(old, None)
        if candidates is None or old.host in candidates:
            if request.hold_seconds is None:
                return Claim(confirm_hold(transaction, old), None)
            expires_at = compute_hold_expiry(transaction, request.hold_seconds)
            renewed = replace(old, expires_at=expires_at, decided_at=transaction.now)
            return Claim(transaction.put_vm(renewed, "hold"), None)
    with transaction.open_savepoint():
        if old is not None and old.host is not None:
            transaction.put_vm(
                replace(old, host=None, state="unplaced", expires_at=None), "release"
            )
        return _place_vm(transaction, request, old)


def _find_existing_vm(cache: FleetCache, request: ClaimRequest) -> VMRecord | None:
    same_name_vm = cache.find_vm_by_name(request.spec.tenant, request.spec.name)
    if request.id is not None and cache.vms.get(request.id) is not same_name_vm:
        raise Problem(
            "name_taken",
            f'id "{request.id}" and name "{request.spec.name}" do not identify the same VM',
        )
    return same_name_vm


def _place_vm(transaction: FleetTransaction, request: ClaimRequest, old: VMRecord | None) -> Claim:
    cache, spec = transaction.cache, request.spec
    require_unpaused(cache)
    if old is not None and old.spec == spec:
        policy = old.policy
    else:
        validate_request(cache, spec, request.on_weaker_boundary)
        policy = resolve_policy(cache, spec, old.policy if old else None)
    if old is None and len(cache.vms) >= MAX_VMS:
        raise Problem("conflict", f"the service has reached its limit of {MAX_VMS:,} VMs")
    vm_id = old.id if old else request.id or generate_vm_id()
    key = old.key if old else generate_unique_key(cache, spec.name, vm_id)
    vm = build_vm(key, spec, policy)
    selection = select_host(cache, vm, policy, request.options, transaction.settings.strategy)
    held = request.hold_seconds is not None
    record = VMRecord(
        id=vm_id,
        key=key,
        spec=spec,
        policy=policy,
        state="held" if held else "running",
        origin=old.origin if old else request.origin,
        created_at=old.created_at if old else transaction.now,
        decided_at=transaction.now,
        host=selection.host,
        expires_at=compute_hold_expiry(transaction, request.hold_seconds),
        state_before_hold=(old.state_before_hold or old.state)
        if held and old and _outlives_hold(old)
        else None,
        placement_reason=str(selection.reasons),
        details=request.details or (old.details if old else None),
    )
    event = "hold" if held else "place"
    transaction.add_audit_entry(
        f"vm.{event}", vm_id, name=spec.name, tenant=spec.tenant, host=selection.host
    )
    return Claim(transaction.put_vm(record, event), selection)


def _outlives_hold(old: VMRecord) -> bool:
    return old.state in HOSTLESS_STATES or old.state_before_hold is not None


def claim_batch(transaction: FleetTransaction, requests: Sequence[ClaimRequest]) -> list[Claim]:
    """Atomic. Places the largest VM first, and on failure retries with the `spread` strategy."""
    names = [(request.spec.tenant, request.spec.name) for request in requests]
    if len(set(names)) < len(names):
        raise InputError("the batch names a VM twice")
    try:
        return _claim_largest_first(transaction, requests)
    except NoHostFitsError:
        spread = [
            replace_fields(r, options=replace_fields(r.options, strategy="spread"))
            for r in requests
        ]
        return _claim_largest_first(transaction, spread)


def _claim_largest_first(
    transaction: FleetTransaction, requests: Sequence[ClaimRequest]
) -> list[Claim]:
    claims = {}
    largest_first = sorted(
        enumerate(requests), key=lambda e: (-e[1].spec.vcpus, -e[1].spec.memory_mb)
    )
    with transaction.open_savepoint():
        for index, request in largest_first:
            try:
                claims[index] = claim_vm(transaction, request)
            except Problem as problem:
                problem.detail = f'VM "{request.spec.name}": {problem.detail}'
                problem.members["vm"] = request.spec.name
                raise
            except InputError as error:
                raise InputError(f"vms[{index}]: {error}") from None
    return [claims[index] for index in range(len(requests))]


def place_vm_on_host(transaction: FleetTransaction, record: VMRecord, host: str) -> VMRecord:
    """Place an unplaced VM on `host`, which a solver selected, if that is still valid."""
    if record.state != "unplaced":
        raise Problem("wrong_state", f'VM "{record.name}" is {record.state}, not unplaced')
    return claim_vm(transaction, ClaimRequest(record.spec, SelectionOptions(candidates=[host]))).vm


def confirm_hold(
    transaction: FleetTransaction, record: VMRecord, at: datetime | None = None
) -> VMRecord:
    """Idempotent. A hold past `expires_at` can be confirmed until it has been released."""
    if record.state != "held":
        return record
    transaction.add_audit_entry("vm.confirm", record.id, name=record.name, tenant=record.tenant)
    running = replace(
        record, state="running", expires_at=None, state_before_hold=None, decided_at=transaction.now
    )
    return transaction.put_vm(running, "confirm", at)


def release_hold(
    transaction: FleetTransaction, record: VMRecord, event: str = "release"
) -> VMRecord | None:
    """Delete the VM, or restore its state if it was unplaced or shelved before the hold."""
    transaction.add_audit_entry(f"vm.{event}", record.id, name=record.name, tenant=record.tenant)
    at = record.expires_at  # If it has passed, a later time would mask events since then.
    if record.state_before_hold is None:
        transaction.remove_vm(record.id, event, at)
        return None
    restored = replace(
        record,
        state=record.state_before_hold,
        host=None,
        expires_at=None,
        state_before_hold=None,
        placement_reason=None,
    )
    return transaction.put_vm(restored, event, at)


def set_vm_state(transaction: FleetTransaction, record: VMRecord, state: VMState) -> VMRecord:
    """Record a power state, or that the VM was shelved, which frees its capacity."""
    if state == record.state:
        return record
    if record.host is None or record.state == "held":
        remedy = "confirm" if record.host else "place"
        raise Problem("wrong_state", f'VM "{record.name}" is {record.state}; {remedy} it first')
    new = replace(record, state=state, decided_at=transaction.now)
    if state in HOSTLESS_STATES:
        new = replace(new, host=None, move=None, placement_reason=None)
    transaction.add_audit_entry("vm.state", record.id, name=record.name, state=state)
    return transaction.put_vm(new, "state")


def delete_vm(transaction: FleetTransaction, record: VMRecord, at: datetime | None = None) -> None:
    transaction.add_audit_entry("vm.delete", record.id, name=record.name, tenant=record.tenant)
    transaction.remove_vm(record.id, "delete", at)
