"""Vectorized scores of all hosts for one VM. Lower is better."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import numpy as np

from corepair.placement.cpu_cost import count_threads
from corepair.placement.model import VM
from corepair.solver.filters import FlavorProfile, iterate_groups
from corepair.solver.state import CORES, DEDICATED_CORES, MEMORY, ClusterState, Floats, Mask
from corepair.solver.strategy import Strategy

_MAX_COUNTED_MEMBERS = 2**12


@dataclass(slots=True)
class ScoringContext:
    state: ClusterState
    vm: VM
    strategy: Strategy
    avoided: Mask | None
    profile: FlavorProfile
    cores: Floats
    idle_threads: Floats
    """This and `cores` are the result of `compute_added_cost`."""


def score_avoided_hosts(context: ScoringContext) -> Floats | None:
    return None if context.avoided is None else context.avoided.astype(np.float64)


def score_soft_groups(context: ScoringContext) -> Floats | None:
    state, vm = context.state, context.vm
    if not vm.groups:
        return None
    penalty = np.zeros(len(state.hosts))
    for members in iterate_groups(state, vm, soft=True):
        group, scopes = members.group, state.get_scope_hosts(members.group)
        for scope, vm_names in members.scopes.items():
            other_count = len(vm_names) - (vm.name in vm_names)
            excess = max(other_count + 1 - group.max_per_scope, 0)
            penalty[scopes[scope]] += -other_count if group.policy == "affinity" else excess
    return penalty.clip(-_MAX_COUNTED_MEMBERS, _MAX_COUNTED_MEMBERS)


def compute_stranded_threads(state: ClusterState, vm: VM, idle_threads: Floats) -> Floats:
    """The stranded threads that `vm` adds on each host, given the `idle_threads` that it adds."""
    if not state.has_single_cores:
        return idle_threads
    single_cores = state.get_free_single_cores(vm.dedicated)
    return np.maximum(idle_threads - single_cores, 0) - np.maximum(-single_cores, 0)


def score_stranded_threads(context: ScoringContext) -> Floats:
    state, vm, profile = context.state, context.vm, context.profile
    stranded = compute_stranded_threads(state, vm, context.idle_threads)
    if profile.has_scarce_hosts and count_threads(vm) % 2 and vm.boundary != "process":
        # With SMT off a single thread strands nothing, but only because its sibling is disabled.
        # Count that sibling, so that the hosts which `process` VMs need are not filled first.
        stranded = stranded + ((state.width == 1) & (profile.scarcity > 0))
    return stranded


def score_scarce_hosts(context: ScoringContext) -> Floats | None:
    """Reserves hosts that enforce more boundaries for the VMs that need those."""
    return context.profile.scarcity if context.profile.has_scarce_hosts else None


def score_strategy(context: ScoringContext) -> Floats:
    state, vm, strategy = context.state, context.vm, context.strategy
    for name in vm.groups:
        members = state.occupancy.group_members[name]
        if members.group.policy == "affinity" and not members.scopes:
            strategy = "spread"  # The group's later members need free capacity beside the first.
    if strategy == "pack" or (strategy == "balanced" and not state.overcommits):
        return state.emptiness
    column = DEDICATED_CORES if vm.dedicated else CORES
    cores = state.capacity[:, column] - state.get_free_column(column) + context.cores
    memory_mb = state.capacity[:, MEMORY] - state.free_memory_mb + vm.memory_mb
    limits = state.capacity if strategy == "spread" else state.max_request
    core_share: Floats = cores / np.maximum(limits[:, column], 1)
    memory_share: Floats = memory_mb / np.maximum(limits[:, MEMORY], 1)
    if strategy == "spread":
        return core_share + memory_share
    load = np.maximum(core_share, memory_share)
    return np.where(load > 1, 8 - 1 / np.maximum(load, 1), state.emptiness)


SCORERS: tuple[tuple[Callable[[ScoringContext], Floats | None], float], ...] = (
    (score_avoided_hosts, 2),
    (score_soft_groups, 2**14),
    (score_stranded_threads, 2**17),
    (score_scarce_hosts, 2**3),
    (score_strategy, 2**4),
)
"""In order of priority, each with a bound on the range of its scores. None means no preference.

All but the last return integers, so that a scorer only breaks the ties of those before it.
"""
_WEIGHTS = [*accumulate((span for _, span in SCORERS[:0:-1]), mul, initial=1.0)][::-1]
_WEIGHTED_SCORERS = [
    (scorer, weight) for (scorer, _), weight in zip(SCORERS, _WEIGHTS, strict=True)
]


def score_hosts(context: ScoringContext) -> Floats:
    """The lexicographic order of `SCORERS` as one number per host."""
    total = None
    for scorer, weight in _WEIGHTED_SCORERS:
        if (scores := scorer(context)) is None:
            continue
        if total is None:
            total = scores * weight
        else:
            total += scores if weight == 1 else scores * weight
    assert total is not None
    return total
