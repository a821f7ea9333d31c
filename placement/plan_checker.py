"""Simulates a plan move by move and finds its first violation. Independent of the solver."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from corepair.placement.checker import InvalidSolutionError
from corepair.placement.constraints import MigrationDomain
from corepair.placement.groups import get_scope
from corepair.placement.mobility import get_immobility_reason
from corepair.placement.model import VM, Fleet
from corepair.placement.occupancy import Occupancy
from corepair.placement.plan import Move, WaveLimits
from corepair.placement.rejections import describe_cause


@dataclass(frozen=True, slots=True)
class PlanViolation:
    message: str
    wave: int | None = None
    """Counted from 1."""
    move: Move | None = None

    def __str__(self) -> str:
        return self.message if self.wave is None else f"wave {self.wave}: {self.message}"


def get_move_error(occupancy: Occupancy, move: Move) -> str | None:
    """The error message if `move` may not start now, or None if it may.

    Only the source, the target and the VM's groups are read, so `occupancy` may be partial.
    """
    for name in (move.source, move.target):
        if name not in occupancy.hosts:
            return f"{move.vm} cannot move: there is no host {name}"
    source = occupancy.hosts[move.source]
    vm = occupancy.residents[move.source].get(move.vm)
    if vm is None:
        return f"{move.vm} is not on {move.source}"
    if vm.migrating_to is not None:
        return f"{move.vm} is already migrating to {vm.migrating_to}"
    if move.vm in occupancy.residents[move.target]:
        return f"{move.vm} is already on {move.target}"
    if source.state == "down" and move.kind != "evacuate":
        return f"{move.vm} cannot be live-migrated, because {move.source} is down"
    if source.state != "down" and move.kind != "live":
        return f"{move.vm} may not be evacuated, because {move.source} is not down"
    if reason := get_immobility_reason(vm, move.kind):
        return f"{move.vm} {reason}"
    domain = MigrationDomain(occupancy.hosts, source.migration_domain)
    rejection = domain.get_rejection(vm, move.target) or occupancy.get_rejection(vm, move.target)
    if rejection is not None:
        return f"{move.vm} may not go to {move.target}, which {describe_cause(rejection.cause)}"
    return None


def start_move(occupancy: Occupancy, move: Move) -> None:
    """Count the VM on its target as well as on its source."""
    occupancy.add_vm(occupancy.residents[move.source][move.vm], move.target)


def complete_move(occupancy: Occupancy, move: Move) -> None:
    occupancy.remove_vm(occupancy.residents[move.source][move.vm], move.source)


def simulate_wave(
    occupancy: Occupancy, wave: Sequence[Move], limits: WaveLimits | None
) -> PlanViolation | None:
    """Apply `wave` to `occupancy`, or return a violation that some order of its moves causes.

    Capacity and anti-affinity are tightest when every move has started and none has completed.
    After a violation, `occupancy` is partially updated.
    """
    if limits is not None and (violation := _check_wave_limits(wave, limits)):
        return violation
    moving: set[str] = set()
    for move in wave:
        if move.vm in moving:
            return PlanViolation(f"{move.vm} moves twice at once", move=move)
        moving.add(move.vm)
        if error := get_move_error(occupancy, move):
            return PlanViolation(error, move=move)
        start_move(occupancy, move)
    for move in wave:
        vm = occupancy.residents[move.source][move.vm]
        if group := find_unanchored_group(occupancy, vm, move.source, move.target, moving):
            message = f"{move.vm} joins only members of affinity group {group} that move with it"
            return PlanViolation(message, move=move)
    for move in wave:
        complete_move(occupancy, move)
    return None


def find_unanchored_group(
    occupancy: Occupancy, vm: VM, source: str, target: str, moving: set[str]
) -> str | None:
    """A hard affinity group that `vm` joins in a new scope whose members are all `moving`."""
    for name in vm.groups:
        members = occupancy.group_members[name]
        group = members.group
        if group.soft or group.policy != "affinity":
            continue
        scope = get_scope(group, occupancy.hosts[target])
        if scope == get_scope(group, occupancy.hosts[source]):
            continue
        is_only_member = all(
            other == vm.name for vm_names in members.scopes.values() for other in vm_names
        )
        if not is_only_member and all(other in moving for other in members.scopes.get(scope, ())):
            return name
    return None


def _check_wave_limits(wave: Sequence[Move], limits: WaveLimits) -> PlanViolation | None:
    if len(wave) > limits.total:
        return PlanViolation(f"{len(wave)} moves run at once, and the limit is {limits.total}")
    move_counts = Counter(host for move in wave for host in (move.source, move.target))
    for host, moves in move_counts.most_common(1):
        if moves > limits.per_host:
            return PlanViolation(
                f"{host} has {moves} moves at once, and the limit is {limits.per_host}"
            )
    return None


def simulate_plan(
    occupancy: Occupancy, waves: Iterable[Sequence[Move]], limits: WaveLimits | None = None
) -> PlanViolation | None:
    """Apply `waves` to `occupancy`, and return the first violation, if any.

    A valid move never worsens a host or an anti-affinity group. Merging a split affinity group may
    have to empty its larger part, so those groups are compared only before and after the plan.
    """
    hard_groups = [
        members for members in occupancy.group_members.values() if not members.group.soft
    ]
    misplaced_counts = [members.count_misplaced() for members in hard_groups]
    for wave_number, wave in enumerate(waves, 1):
        if violation := simulate_wave(occupancy, wave, limits):
            return PlanViolation(violation.message, wave_number, violation.move)
    for members, before in zip(hard_groups, misplaced_counts, strict=True):
        if members.count_misplaced() > before:
            return PlanViolation(f"the plan splits group {members.group.name} further")
    return None


def check_plan(
    fleet: Fleet, waves: Iterable[Sequence[Move]], limits: WaveLimits | None = None
) -> PlanViolation | None:
    """The first violation of `waves` on `fleet`, which may have changed since they were planned."""
    return simulate_plan(Occupancy(fleet), waves, limits)


def verify_plan(
    occupancy: Occupancy, waves: Iterable[Sequence[Move]], limits: WaveLimits | None = None
) -> None:
    """`simulate_plan` for a plan that the solver just returned, in which a violation is a bug."""
    if violation := simulate_plan(occupancy, waves, limits):
        raise InvalidSolutionError(str(violation))
