"""Resizes the CPU pools of hosts without `cpu_dedicated_set`, whose pools depend on their VMs.

The planner treats pools as fixed. They are therefore resized in its input, again in the copy that
revalidates a plan, and in the host record only when a move starts.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from corepair.control.plans.repository import StoredMove
from corepair.control.scheduling.cpu_pools import (
    has_no_pcpu_inventory,
    list_resized_hosts,
    resize_pools_to_fit,
)
from corepair.control.state.cache import FleetCache
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.mobility import can_leave_host
from corepair.placement.model import Fleet, Host
from corepair.placement.occupancy import Occupancy
from corepair.placement.plan import Plan


def resize_pools_for_blocked_vms(
    fleet: Fleet, plan: Plan, resizable: Collection[str]
) -> dict[str, Host]:
    """Return the `resizable` hosts that fit VMs blocked in `plan`, with their new pools."""
    occupancy = Occupancy(fleet)
    residents = {name: list(occupancy.residents[name].values()) for name in resizable}
    for move in plan.moves:
        if move.target in residents:
            residents[move.target].append(fleet.vms[move.vm])
    resized: dict[str, Host] = {}
    emptiest_first = sorted(resizable, key=lambda name: (len(residents[name]), name))
    for vm in map(fleet.vms.__getitem__, plan.blocked):
        if vm.host is None or not can_leave_host(vm, source := fleet.hosts[vm.host]):
            continue
        for name in emptiest_first:
            host = resized.get(name, fleet.hosts[name])
            if name == vm.host or host.migration_domain != source.migration_domain:
                continue
            if not (vm.dedicated or host.dedicated_cores):
                continue
            groups = (occupancy.group_members[group] for group in vm.groups)
            if any(
                not members.group.soft and members.get_rejection_cause(vm, host)
                for members in groups
            ):
                continue
            if fitted := resize_pools_to_fit(host, residents[name], vm):
                resized[name] = fitted
                residents[name].append(vm)
                break
    return {name: host for name, host in resized.items() if host != fleet.hosts[name]}


def resize_pools_for_moves(cache: FleetCache, moves: Iterable[StoredMove]) -> dict[str, Host]:
    """Return the targets of the waiting `moves`, with their pools after those moves start."""
    arrivals = defaultdict(list)
    for move in moves:
        target, record = cache.hosts.get(move.target), cache.vms.get(move.vm_id)
        if move.state == "waiting" and target and record and has_no_pcpu_inventory(target):
            arrivals[move.target].append(record.vm)
    resized = {}
    for name, vms in arrivals.items():
        residents = dict(cache.cluster_state.occupancy.residents[name])
        for vm in vms:
            if vm.name not in residents and (
                fitted := resize_pools_to_fit(cache.get_host(name), list(residents.values()), vm)
            ):
                resized[name], residents[vm.name] = fitted, vm
    return resized


def resize_target_pools(transaction: FleetTransaction, move: StoredMove) -> None:
    """Resize the pools of the target of `move`, if its VM fits only then."""
    cache = transaction.cache
    record, target = cache.vms.get(move.vm_id), cache.hosts.get(move.target)
    if record is None or target is None or not has_no_pcpu_inventory(target):
        return
    if cache.cluster_state.occupancy.get_rejection_cause(record.vm, move.target):
        for resized in list_resized_hosts(cache, record.vm, [move.target]):
            transaction.put_host(resized)
