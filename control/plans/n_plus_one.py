"""The effect of a stored plan on failover capacity for the loss of any one host (N+1)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from corepair.control.plans.pool_resizing import resize_pools_for_moves
from corepair.control.plans.repository import StoredMove, StoredPlan
from corepair.control.plans.unadopted_members import add_unadopted_members
from corepair.control.state.store import FleetStore
from corepair.solver.failover.simulator import (
    FailoverSimulator,
    classify_impact,
    find_affected_domains,
)


@dataclass(frozen=True, slots=True)
class NPlusOneImpact:
    lost: list[str] = field(default_factory=list)
    """Hosts whose failure the fleet survives now, and does not survive after the moves."""
    unknown: list[str] = field(default_factory=list)
    """Hosts that may be `lost`: the search before or after the moves reached its limit."""


def get_n_plus_one_impact(
    store: FleetStore, plan: StoredPlan, moves: Sequence[StoredMove]
) -> NPlusOneImpact:
    """Compare N+1 before and after `moves`, in the migration domains that they can affect.

    Hosts that the plan drains count as powered off. The search runs on a snapshot, outside the
    cache lock, because it takes seconds on a large fleet.
    """
    if not plan.request.get("n_plus_one"):
        return NPlusOneImpact()
    with store.open_view() as fleet_cache:
        fleet = add_unadopted_members(fleet_cache, fleet_cache.build_controlled_fleet())
        unobserved_hosts = frozenset(fleet_cache.unobserved_hosts)
        resized = resize_pools_for_moves(fleet_cache, moves)
    targets = fleet.hosts.keys() - plan.request["closed_hosts"]
    powered_off_hosts = {
        *plan.request["hosts"],
        *(plan.summary["emptied"] if plan.goal == "consolidate" else ()),
    }
    placements = {
        move.vm: move.target
        for move in moves
        if move.vm in fleet.vms and move.target in fleet.hosts
    }
    hosts = {name: resized.get(name, host) for name, host in fleet.hosts.items()}
    after = FailoverSimulator(
        replace(fleet.with_placements(placements), hosts=hosts),
        targets - powered_off_hosts,
        unobserved_hosts,
    )
    before = cache(lambda: FailoverSimulator(fleet, targets, unobserved_hosts))
    domains = find_affected_domains(fleet, placements, powered_off_hosts)
    impact = NPlusOneImpact()
    for host in after.occupied_hosts:
        if fleet.hosts[host].migration_domain not in domains:
            continue
        if (verdict := after.simulate_failure([host]).capacity_verdict) == "survives":
            continue
        match classify_impact(before().simulate_failure([host]).capacity_verdict, verdict):
            case "lost":
                impact.lost.append(host)
            case "unknown":
                impact.unknown.append(host)
    return impact
