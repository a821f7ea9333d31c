"""Determines which Nova operation a scheduling request belongs to.

The request only says whether the server was built before, so the operation follows from a
comparison with the VM's record. A rebuild never reaches the service: the filter passes it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from corepair.control.state.records import VMRecord, VMSpec, replace


class OperationKind(Enum):
    BOOT = auto()
    """Also a move of a server that the service has no record of."""
    DELAYED_BOOT = auto()
    """A boot request that arrives after sync has recorded the built server."""
    UNSHELVE = auto()
    MIGRATION = auto()
    """A live or cold migration, or an evacuation."""
    PLANNED_MIGRATION = auto()
    """A migration or evacuation to a target that a plan already holds."""
    RESIZE = auto()
    """Also a cold migration whose only candidate is the server's own host."""


@dataclass(frozen=True, slots=True)
class Operation:
    kind: OperationKind
    is_retry: bool = False
    """An equal request already made a hold. A retry can commit before or after the original."""


def determine_operation(
    record: VMRecord | None, spec: VMSpec, candidates: Collection[str], server_exists: bool
) -> Operation:
    """`spec` is the requested spec, and `candidates` are the adopted hosts that Nova allows."""
    if record is None:
        return Operation(OperationKind.BOOT)
    move = record.move
    allocation = move or record
    is_allocated = allocation.host in candidates and spec == replace(allocation.spec, zone=None)
    if record.state != "held" and move is None:
        if is_allocated and not server_exists:
            return Operation(OperationKind.DELAYED_BOOT)
        is_retry = False
    else:
        is_in_place = move is not None and move.host == record.host
        is_retry = is_allocated and record.deadline is not None and not is_in_place
    return Operation(_determine_kind(record, spec, list(candidates), server_exists), is_retry)


def _determine_kind(
    record: VMRecord, spec: VMSpec, candidates: list[str], server_exists: bool
) -> OperationKind:
    if record.host is None or (record.state == "held" and record.state_before_hold is not None):
        return OperationKind.UNSHELVE
    if record.state == "held" and not server_exists:
        return OperationKind.BOOT
    if spec != replace(record.spec, zone=None):
        return OperationKind.RESIZE
    if (move := record.move) and move.expires_at is None and candidates == [move.host]:
        return OperationKind.PLANNED_MIGRATION
    return OperationKind.RESIZE if candidates == [record.host] else OperationKind.MIGRATION
