"""Revalidates the reserved target of a running move."""

from dataclasses import replace

from corepair.control.plans.repository import StoredMove
from corepair.control.plans.revalidation import MoveRejection
from corepair.control.state.cache import FleetCache
from corepair.placement.constraints import get_ineligibility_cause
from corepair.placement.rejections import describe_cause


def check_held_target(cache: FleetCache, move: StoredMove) -> MoveRejection | None:
    """Return a rejection if the target of `move` is now overfull or ineligible for the VM.

    A tier raise can cause both, because it also applies to migrating VMs.
    """
    record = cache.vms.get(move.vm_id)
    if record is None or record.hosts != (move.source, move.target):
        return None
    load = cache.cluster_state.occupancy.loads[move.target]
    target = replace(cache.get_host(move.target), state="active")
    if load.list_exceeded_limits():
        reason = "became overfull after the move started"
    elif cause := get_ineligibility_cause(
        target, record.get_vm_on_host(move.target), load.capacity
    ):
        reason = describe_cause(cause)
    else:
        return None
    return MoveRejection("skipped", f"{move.vm} may not go to {move.target}, which {reason}")
