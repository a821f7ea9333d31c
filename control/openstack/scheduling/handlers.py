"""One handler per Nova operation. Each holds capacity, and returns the host and its alternates.

A handler raises NoHostFitsError if no candidate fits. Its caller then rolls back its changes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from dataclasses import replace as replace_fields

from corepair.control.openstack.scheduling.operations import Operation, OperationKind
from corepair.control.scheduling.claims import (
    ClaimRequest,
    claim_vm,
    compute_hold_expiry,
    confirm_hold,
    release_hold,
)
from corepair.control.scheduling.host_selection import (
    NoHostFitsError,
    SelectionOptions,
    exclude_vm_from_state,
    select_host,
)
from corepair.control.scheduling.migrations import abort_move, start_move
from corepair.control.state.records import VMRecord, VMSpec, build_vm, replace
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.constraints import AgentAvailability, get_ineligibility_cause
from corepair.placement.rejections import RejectionSummary


@dataclass(frozen=True, slots=True)
class OperationContext:
    transaction: FleetTransaction
    server_id: str
    spec: VMSpec
    options: SelectionOptions

    @property
    def record(self) -> VMRecord:
        """The server's current record. Only a boot may lack one."""
        return self.transaction.cache.vms[self.server_id]


def handle_operation(operation: Operation, context: OperationContext) -> list[str]:
    """A retry whose held host no longer fits is handled as a new request."""
    if operation.is_retry and (hosts := _handle_retry(context)):
        return hosts
    return _HANDLERS[operation.kind](context)


def _handle_boot(context: OperationContext) -> list[str]:
    record = context.transaction.cache.vms.get(context.server_id)
    if record is not None and record.spec != context.spec:
        release_hold(context.transaction, record)
    return _claim_host(context)


def _handle_delayed_boot(context: OperationContext) -> list[str]:
    """Holds nothing, as the server is already on its host."""
    return list(context.record.hosts)


def _handle_unshelve(context: OperationContext) -> list[str]:
    if context.record.state == "held" and context.record.spec != context.spec:
        release_hold(context.transaction, context.record)
    if context.record.host is None:
        # With its zone the spec would count as a new request, which the tier may no longer offer.
        context.transaction.put_vm(_clear_zone(context.record), "hold")
    return _claim_host(context)


def _handle_migration(context: OperationContext) -> list[str]:
    source = context.record.host
    targets = [host for host in context.options.candidates or () if host != source]
    return _hold_move(context, replace_fields(context.options, candidates=targets), new_spec=None)


def _handle_planned_migration(context: OperationContext) -> list[str]:
    """Validates the target that the plan holds, and holds nothing more."""
    cache, record = context.transaction.cache, confirm_hold(context.transaction, context.record)
    target = record.hosts[-1]
    vm = record.get_vm_on_host(target)
    if cause := get_ineligibility_cause(cache.get_host(target), vm):
        raise NoHostFitsError(RejectionSummary({cause: 1}))
    if rejection := AgentAvailability(cache.unobserved_hosts).get_rejection(vm, target):
        raise NoHostFitsError(RejectionSummary({rejection.cause: 1}))
    return [target]


def _handle_resize(context: OperationContext) -> list[str]:
    return _hold_move(context, context.options, new_spec=context.spec)


def _handle_retry(context: OperationContext) -> list[str]:
    """Renew the existing hold. Returns no host, and changes nothing, if it no longer fits."""
    transaction, record = context.transaction, context.record
    held_host = record.hosts[-1]
    if not _rank_hosts(transaction, record, SelectionOptions([held_host])):
        return []
    ranked_hosts = _rank_hosts(transaction, record, context.options)
    alternates = [host for host in ranked_hosts if host != held_host]
    expires_at = compute_hold_expiry(transaction, transaction.settings.hold_seconds)
    if record.move:
        record = replace(record, move=replace(record.move, expires_at=expires_at))
    else:
        record = replace(record, expires_at=expires_at)
    event = "move" if record.move else "hold"
    transaction.put_vm(replace(record, decided_at=transaction.now), event)
    return [held_host, *alternates[: context.options.alternate_count]]


_HANDLERS: Mapping[OperationKind, Callable[[OperationContext], list[str]]] = {
    OperationKind.BOOT: _handle_boot,
    OperationKind.DELAYED_BOOT: _handle_delayed_boot,
    OperationKind.UNSHELVE: _handle_unshelve,
    OperationKind.MIGRATION: _handle_migration,
    OperationKind.PLANNED_MIGRATION: _handle_planned_migration,
    OperationKind.RESIZE: _handle_resize,
}


def _claim_host(context: OperationContext) -> list[str]:
    hold_seconds = context.transaction.settings.hold_seconds
    request = ClaimRequest(
        context.spec, context.options, hold_seconds, context.server_id, "nova", "raise"
    )
    claim = claim_vm(context.transaction, request)
    return [claim.vm.hosts[-1], *claim.alternates]


def _hold_move(
    context: OperationContext, options: SelectionOptions, new_spec: VMSpec | None
) -> list[str]:
    """Replaces any earlier move of the server."""
    transaction = context.transaction
    # The record is still `held` if the server was built after the last sync.
    record = abort_move(transaction, confirm_hold(transaction, context.record))
    claim = start_move(
        transaction,
        transaction.put_vm(_clear_zone(record), "move"),
        options,
        spec=new_spec,
        cold=True,  # Nova checks the server's mobility and the target's compatibility.
        hold_seconds=transaction.settings.hold_seconds,
        on_weaker_boundary="raise",
    )
    return [claim.vm.hosts[-1], *claim.alternates]


def _clear_zone(record: VMRecord) -> VMRecord:
    return replace(record, spec=replace(record.spec, zone=None))


def _rank_hosts(
    transaction: FleetTransaction, record: VMRecord, options: SelectionOptions
) -> list[str]:
    """Rank hosts for the spec that `record` holds, without counting its own allocations."""
    cache, allocation = transaction.cache, record.move or record
    source = record.host if record.move else None
    vm = build_vm(record.key, allocation.spec, allocation.policy, source)
    try:
        with exclude_vm_from_state(cache, record):
            selection = select_host(
                cache, vm, allocation.policy, options, transaction.settings.strategy
            )
    except NoHostFitsError:
        return []
    return [selection.host, *selection.alternates]
