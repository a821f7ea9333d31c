"""Selects hosts for one VM: `filters` finds the feasible hosts, and `scorers` ranks them."""

from dataclasses import dataclass

import numpy as np

from corepair.placement.capacity import PoolLoad
from corepair.placement.checker import InvalidSolutionError
from corepair.placement.formatting import format_count
from corepair.placement.model import VM
from corepair.solver.filters import (
    Exclusions,
    compute_added_cost,
    find_feasible_hosts,
    get_flavor_profile,
    iterate_groups,
)
from corepair.solver.scorers import ScoringContext, score_hosts
from corepair.solver.state import ClusterState, Mask
from corepair.solver.strategy import Strategy


def rank_hosts(
    state: ClusterState,
    vm: VM,
    strategy: Strategy = "balanced",
    limit: int = 1,
    candidates: Mask | None = None,
    excluded: Exclusions | None = None,
    avoided: Mask | None = None,
) -> list[str]:
    """Up to `limit` feasible hosts, best first. `avoided` hosts rank below all others."""
    profile = get_flavor_profile(state, vm)
    cores, idle_threads = compute_added_cost(state, vm, profile)
    feasible = find_feasible_hosts(state, vm, candidates, excluded, cores)
    if not len(feasible) or not feasible[feasible.argmax()]:  # Faster than `any`.
        return []
    context = ScoringContext(state, vm, strategy, avoided, profile, cores, idle_threads)
    scores = score_hosts(context)
    np.putmask(scores, ~feasible, np.inf)
    if limit == 1:
        return [state.host_names[scores.argmin()]]
    host_names: list[str] = []
    while len(host_names) < limit and scores[index := scores.argmin()] < np.inf:
        host_names.append(state.host_names[index])
        scores[index] = np.inf
    return host_names


def verify_host(state: ClusterState, vm: VM, host_name: str) -> None:
    """Raise unless the scalar form of the constraints also accepts `vm` on the host."""
    if rejection := state.occupancy.get_rejection(vm, host_name):
        raise InvalidSolutionError(f"host {host_name} was selected for VM {vm.name}: {rejection}")


def select_host(
    state: ClusterState,
    vm: VM,
    strategy: Strategy = "balanced",
    candidates: Mask | None = None,
    excluded: Exclusions | None = None,
) -> str | None:
    """The best host, verified with `verify_host`. Does not assign the VM."""
    for host_name in rank_hosts(state, vm, strategy, 1, candidates, excluded):
        verify_host(state, vm, host_name)
        return host_name
    return None


@dataclass(slots=True)
class PlacementExplanation:
    """The effects of placing a VM on `host`."""

    host: str
    strategy: Strategy
    cores_added: int
    stranded_threads_added: int
    """Negative if the VM fills a stranded thread."""
    opens_host: bool
    overcommits: bool
    uses_scarce_host: bool
    soft_groups_unmet: tuple[str, ...]
    free_cores_after: int
    free_memory_mb_after: int

    def __str__(self) -> str:
        cores, stranded = self.cores_added, self.stranded_threads_added
        parts = [f"takes {format_count(cores, 'core') if cores else 'no core'}"]
        if stranded < 0:
            parts.append(f"fills {format_count(-stranded, 'stranded thread')}")
        else:
            parts.append(f"strands {format_count(stranded, 'thread') if stranded else 'no thread'}")
        if self.opens_host:
            parts.append("is the first VM on the host")
        if self.overcommits:
            parts.append("overcommits the host")
        if self.uses_scarce_host:
            parts.append("uses a host that could keep a stronger boundary")
        parts.extend(f"goes against the soft group {name}" for name in self.soft_groups_unmet)
        return f"on {self.host} it {', '.join(parts[:-1])} and {parts[-1]} ({self.strategy})"


def explain_placement(
    state: ClusterState, vm: VM, host_name: str, strategy: Strategy = "balanced"
) -> PlacementExplanation:
    """Call it before assigning `vm` to the host."""
    index = state.host_indexes[host_name]
    load = state.loads[index]
    capacity, memory_mb = load.capacity, load.memory_mb + vm.memory_mb
    pool = capacity.dedicated if vm.dedicated else capacity.shared
    before = load.dedicated if vm.dedicated else load.shared
    cores, idle_threads = load.compute_added_cost(vm)
    after = PoolLoad(before.cores + cores, idle_threads=before.idle_threads + idle_threads)
    shared_cores = load.shared.cores if vm.dedicated else after.cores
    unmet_groups = [
        members.group.name
        for members in (iterate_groups(state, vm, soft=True) if vm.groups else ())
        if members.get_rejection_cause(vm, state.hosts[index])
    ]
    return PlacementExplanation(
        host=host_name,
        strategy=strategy,
        cores_added=cores,
        stranded_threads_added=after.count_stranded_threads(pool)
        - before.count_stranded_threads(pool),
        opens_host=not state.occupancy.residents[host_name],
        overcommits=shared_cores > capacity.physical.cores
        or memory_mb > capacity.physical_memory_mb,
        uses_scarce_host=bool(get_flavor_profile(state, vm).scarcity.item(index)),
        soft_groups_unmet=tuple(unmet_groups),
        free_cores_after=pool.cores - after.cores,
        free_memory_mb_after=capacity.memory_mb - memory_mb,
    )
