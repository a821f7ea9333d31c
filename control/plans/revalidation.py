"""Revalidates stored moves against the current fleet."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from corepair.control.plans.pool_resizing import resize_pools_for_moves
from corepair.control.plans.repository import MoveState, StoredMove, group_by_wave
from corepair.control.state.cache import FleetCache
from corepair.placement.model import Fleet
from corepair.placement.occupancy import Occupancy
from corepair.placement.plan_checker import (
    complete_move,
    find_unanchored_group,
    get_move_error,
    start_move,
)
from corepair.placement.rejections import describe_cause


@dataclass(frozen=True, slots=True)
class MoveRejection:
    state: MoveState
    detail: str


def get_move_rejection(
    cache: FleetCache, occupancy: Occupancy, move: StoredMove, moving_vms: Collection[str]
) -> MoveRejection | None:
    """Return why `move` cannot start in `occupancy`, or None.

    `moving_vms` names the VMs in the same wave.
    """
    record = cache.vms.get(move.vm_id)
    if record is None:
        return MoveRejection("needless", f"{move.vm} was deleted")
    vm = occupancy.residents.get(record.hosts[-1], {}).get(move.vm) if record.hosts else None
    is_resizing = record.move is not None and record.move.host == record.host
    if record.state == "held" or is_resizing or (vm is not None and vm.migrating_to is not None):
        return MoveRejection("skipped", f"{move.vm} is being started, moved or resized")
    if move.vm in occupancy.residents.get(move.target, ()):
        return MoveRejection("needless", f"{move.vm} is already on {move.target}")
    reason = get_move_error(occupancy, move.move) or _get_host_exclusion_reason(cache, move)
    if reason is None:
        vm = occupancy.residents[move.source][move.vm]
        if group := find_unanchored_group(
            occupancy, vm, move.source, move.target, {*moving_vms, move.vm}
        ):
            reason = f"{move.vm} would join no member of affinity group {group} that stays"
    return MoveRejection("skipped", reason) if reason else None


def _get_host_exclusion_reason(cache: FleetCache, move: StoredMove) -> str | None:
    for name in (move.source, move.target):
        if not cache.hosts[name].adopted:
            return f"{move.vm} cannot move, because {name} {describe_cause('not_adopted')}"
    if rejection := cache.agent_availability.get_rejection(cache.vms[move.vm_id].vm, move.target):
        return f"{move.vm} may not go to {move.target}, which {describe_cause(rejection.cause)}"
    return None


def find_stale_moves(
    cache: FleetCache, moves: Sequence[StoredMove]
) -> dict[StoredMove, MoveRejection]:
    """Simulate `moves` on the current fleet, and return the waiting ones that could not start.

    A move that needs the capacity that a stale move would free is stale too.
    """
    occupancy = _copy_affected_occupancy(cache, moves)
    stale = {}
    for wave in group_by_wave(moves):
        started = [move for move in wave if _is_in_progress(cache, move)]
        moving_vms = {move.vm for move in wave if move.state in ("waiting", "running")}
        for move in wave:
            if move.state != "waiting":
                continue
            if rejection := get_move_rejection(cache, occupancy, move, moving_vms):
                stale[move] = rejection
            else:
                start_move(occupancy, move.move)
                started.append(move)
        for move in started:
            complete_move(occupancy, move.move)
            arrivals = occupancy.residents[move.target]
            arrivals[move.vm] = replace(arrivals[move.vm], migrating_to=None)
    return stale


def _is_in_progress(cache: FleetCache, move: StoredMove) -> bool:
    record = cache.vms.get(move.vm_id)
    return move.state == "running" and bool(record and record.hosts == (move.source, move.target))


def _copy_affected_occupancy(cache: FleetCache, moves: Sequence[StoredMove]) -> Occupancy:
    """Copy the hosts that `moves` touch, and those of their VMs' group members."""
    live_occupancy = cache.cluster_state.occupancy
    names = {
        host
        for move in moves
        for host in (move.source, move.target)
        if host in live_occupancy.hosts
    }
    records = (cache.vms.get(move.vm_id) for move in moves)
    for group in {group for record in records if record for group in record.spec.groups}:
        for members in live_occupancy.group_members[group].scopes.values():
            names.update(host for key in members for host in cache.vms_by_key[key].hosts)
    groups = {name: record.group for name, record in cache.groups.items()}
    hosts = {name: live_occupancy.hosts[name] for name in names} | resize_pools_for_moves(
        cache, moves
    )
    copy = Occupancy(Fleet(hosts=hosts, groups=groups))
    for name in names:
        for vm in live_occupancy.residents[name].values():
            copy.add_vm(vm, name)
    return copy
