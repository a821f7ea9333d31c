"""Which VMs can be live-migrated and which can be evacuated. The states are those Nova accepts."""

from collections.abc import Mapping

from corepair.placement.model import VM, Host, PowerState
from corepair.placement.plan import MoveKind

_ACCEPTED_STATES: Mapping[MoveKind, tuple[PowerState, ...]] = {
    "live": ("running", "paused"),
    "evacuate": ("running", "stopped", "error"),
}


def get_move_kind(source: Host) -> MoveKind:
    return "evacuate" if source.state == "down" else "live"


def get_immobility_reason(vm: VM, kind: MoveKind) -> str | None:
    """Why a move of `kind` is impossible, as a predicate to follow the VM's name, or None."""
    if not vm.movable:
        return "is not movable"
    operation = "live-migrated" if kind == "live" else "evacuated"
    if vm.state not in _ACCEPTED_STATES[kind]:
        return f"cannot be {operation} in state {vm.state}"
    if not (vm.live_migratable if kind == "live" else vm.evacuable):
        return f"cannot be {operation}"
    return None


def can_evacuate(vm: VM) -> bool:
    """Whether the VM can be rebuilt on another host if its host fails."""
    return get_immobility_reason(vm, "evacuate") is None


def can_leave_host(vm: VM, source: Host) -> bool:
    """Whether the VM can be live-migrated off `source`, or evacuated if `source` is down."""
    return get_immobility_reason(vm, get_move_kind(source)) is None
