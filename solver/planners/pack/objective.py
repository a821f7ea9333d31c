"""The lexicographic objective of each strategy: integer criteria to minimize, in priority order."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from corepair.placement.capacity import HostCapacity
from corepair.placement.cpu_cost import count_threads
from corepair.placement.model import BOUNDARIES, VM
from corepair.solver.construction.context import CORES_AND_MEMORY, PackingContext
from corepair.solver.state import CORES, MEMORY, THREADS, UNASSIGNED, Ints
from corepair.solver.strategy import Strategy

Criterion = Literal["unplaced", "misses", "peak", "excess", "hosts", "stranded", "scarcity"]
Score = dict[Criterion, int]

FULL_LOAD = 1000
"""Loads are counted in thousandths, rounded up."""
OVERCOMMIT_COLUMNS = [CORES, MEMORY, THREADS]
"""The columns that `cpu_ratio` and `memory_ratio` scale."""

CRITERIA_BY_STRATEGY: Mapping[Strategy, tuple[Criterion, ...]] = {
    "pack": ("unplaced", "misses", "hosts", "stranded", "scarcity"),
    "balanced": ("unplaced", "misses", "peak", "excess", "hosts", "stranded", "scarcity"),
    "spread": ("unplaced", "misses", "stranded", "scarcity", "peak", "excess"),
}


class PackingObjective:
    """Scores the packings of one fleet.

    - unplaced: vCPUs.
    - misses: the VMs that would have to move for all soft groups to hold.
    - peak: the highest load of an open host. Under `balanced` it is at least `FULL_LOAD`.
    - excess: the load above `target_load`, summed over the open hosts.
    - scarcity: vCPUs times the boundaries that their host supports beyond the minimum they need.
    """

    def __init__(self, context: PackingContext, strategy: Strategy) -> None:
        overcommits = (context.capacity > context.max_request)[:, OVERCOMMIT_COLUMNS]
        if strategy == "balanced" and not overcommits[context.is_open].any():
            strategy = "pack"
        self.strategy, self.criteria = strategy, CRITERIA_BY_STRATEGY[strategy]
        self.reference_capacity = context.capacity if strategy == "spread" else context.max_request
        """The denominator of a host's load."""
        self._denominators = np.maximum(self.reference_capacity[:, CORES_AND_MEMORY], 1)
        self.target_load = FULL_LOAD
        """Under `spread`, the search lowers it to the bound on the peak load."""
        open_hosts = np.flatnonzero(context.is_open).tolist()
        boundary_sets = {context.state.loads[host].capacity.boundaries for host in open_hosts}
        self._has_scarce_hosts = len(boundary_sets) > 1
        self._min_boundary_counts = {
            boundary: min((len(s) for s in boundary_sets if boundary in s), default=0)
            for boundary in BOUNDARIES
        }

    def compute_scarcity(self, vm: VM, capacity: HostCapacity) -> int:
        return vm.vcpus * max(len(capacity.boundaries) - self._min_boundary_counts[vm.boundary], 0)

    def count_disabled_siblings(self, vm: VM, capacity: HostCapacity) -> int:
        """Return 1 if `vm` strands no thread only because a scarce host has SMT off."""
        is_odd = capacity.width == 1 and count_threads(vm) % 2 and vm.boundary != "process"
        return int(is_odd and self.compute_scarcity(vm, capacity) > 0)

    def compute_loads(self, context: PackingContext) -> Ints:
        """Return each open host's larger share of cores and of memory, in thousandths."""
        shares = -(-context.compute_usage()[:, CORES_AND_MEMORY] * FULL_LOAD // self._denominators)
        return np.asarray(shares.max(axis=1) * context.is_open)

    def compute_load(self, context: PackingContext, host: int) -> float:
        """Return the unrounded load of `host`, where 1 is full."""
        load, (threads, memory_mb) = context.state.loads[host], self._denominators[host].tolist()
        return float(
            max(load.shared.cores * load.capacity.width / threads, load.memory_mb / memory_mb)
        )

    def compute_local_penalties(
        self, context: PackingContext, vms: Sequence[VM], *hosts: int
    ) -> tuple[int, int, int]:
        """Return the terms of misses, stranded and scarcity that depend on `vms` and `hosts`."""
        state = context.state
        groups = (state.occupancy.group_members[n] for n in {n for vm in vms for n in vm.groups})
        misses = sum(members.count_misplaced() for members in groups if members.group.soft)
        stranded, scarcity = sum(state.loads[host].stranded_threads for host in hosts), 0
        for vm in vms if self._has_scarce_hosts else ():
            if (host := context.get_host(vm.name)) != UNASSIGNED:
                stranded += self.count_disabled_siblings(vm, state.loads[host].capacity)
                scarcity += self.compute_scarcity(vm, state.loads[host].capacity)
        return misses, stranded, scarcity

    def compute_score(self, context: PackingContext) -> Score:
        occupancy, loads = context.state.occupancy, self.compute_loads(context)
        vms = context.state.vms if self._has_scarce_hosts else ()
        _, disabled_siblings, scarcity = self.compute_local_penalties(context, vms)
        groups = occupancy.group_members.values()
        return {
            "unplaced": sum(vm.vcpus for vm in context.list_unassigned_vms()),
            "misses": sum(members.count_misplaced() for members in groups if members.group.soft),
            "peak": int(loads.max(initial=FULL_LOAD if self.strategy == "balanced" else 0)),
            "excess": int(np.maximum(loads - self.target_load, 0).sum()),
            "hosts": occupancy.hosts_used,
            "stranded": occupancy.stranded_threads + disabled_siblings,
            "scarcity": scarcity,
        }

    def is_better(self, score: Score, incumbent: Score) -> bool:
        return [score[c] for c in self.criteria] < [incumbent[c] for c in self.criteria]
