"""Batches a legal sequence of steps into waves whose migrations are legal in any order."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from corepair.placement.groups import get_scope
from corepair.solver.migration.ordering import MigrationStep
from corepair.solver.planners.context import RebalanceContext


def build_waves(context: RebalanceContext, steps: list[MigrationStep]) -> list[list[MigrationStep]]:
    """Put each step in the earliest wave that follows its dependencies and is within the limits.

    An arrival depends on every earlier departure from its host, and from its scope in each of its
    anti-affinity groups. A host or scope therefore never holds more than at some point of the
    sequence. The assignment must be the result of `steps`.
    """
    limits, uncontended_hosts = context.request.limits, _find_uncontended_hosts(context, steps)
    waves: list[list[MigrationStep]] = []
    step_counts: Counter[tuple[int, int]] = Counter()
    """By wave and host."""
    earliest_wave: defaultdict[Hashable, int] = defaultdict(int)
    """For a VM, a host or a group's scope: the first wave after its last departure."""
    next_wave: dict[int, int] = {}
    """For each full wave, a later one. The entries form a disjoint-set forest."""
    for step in steps:
        keys = list(_generate_dependency_keys(context, step.vm_index, step.target))
        if step.target not in uncontended_hosts:
            keys.append(step.target)
        wave = _find_open_wave(next_wave, max(earliest_wave[key] for key in keys))
        while (
            max(step_counts[wave, step.source], step_counts[wave, step.target]) >= limits.per_host
        ):
            wave = _find_open_wave(next_wave, wave + 1)
        if wave == len(waves):
            waves.append([])
        waves[wave].append(step)
        step_counts.update([(wave, step.source), (wave, step.target)])
        if len(waves[wave]) == limits.total:
            next_wave[wave] = wave + 1
        for key in (step.source, *_generate_dependency_keys(context, step.vm_index, step.source)):
            earliest_wave[key] = max(earliest_wave[key], wave + 1)
    return waves


def _find_open_wave(next_wave: dict[int, int], wave: int) -> int:
    """The first wave from `wave` on that is not full. Compresses the path to it."""
    full_waves = []
    while wave in next_wave:
        full_waves.append(wave)
        wave = next_wave[wave]
    next_wave.update(dict.fromkeys(full_waves, wave))
    return wave


def _generate_dependency_keys(
    context: RebalanceContext, vm_index: int, host_index: int
) -> Iterator[Hashable]:
    yield context.state.vms[vm_index].name
    for group in (members.group for members in context.list_hard_groups(vm_index)):
        if group.name in context.target_scopes:
            yield (group.name,)  # One member per wave, so that the members it joins do not move.
        elif group.policy == "anti-affinity":
            yield group.name, get_scope(group, context.state.hosts[host_index])


def _find_uncontended_hosts(context: RebalanceContext, steps: list[MigrationStep]) -> set[int]:
    """The targets with capacity for all VMs that are on them at any time during `steps`."""
    state = context.state
    loads = {target: state.loads[target].copy() for target in {step.target for step in steps}}
    for step in steps:
        if step.source in loads:
            loads[step.source].add_vm(state.vms[step.vm_index])
    return {host_index for host_index, load in loads.items() if not load.list_exceeded_limits()}
