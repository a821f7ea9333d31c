"""Relocates batch VMs from the most loaded hosts to the least loaded ones."""

import numpy as np

from corepair.placement.model import VM
from corepair.solver.construction.context import PackingContext
from corepair.solver.local_search.driver import LocalSearch, Outcome, stop_after_failures
from corepair.solver.planners.pack.objective import PackingObjective

_TARGET_SAMPLE_SIZE = 4
_MAX_SIZES = 12
_MAX_CONSECUTIVE_FAILURES = 50


def level_loads(context: PackingContext, objective: PackingObjective, driver: LocalSearch) -> None:
    """Never worsens a criterion that outranks the load."""
    state, is_source = context.state, context.is_open.copy()
    loads = np.array([objective.compute_load(context, host) for host in range(len(state.hosts))])
    # Under `spread` all three local penalties outrank the load, and otherwise only the first.
    penalty_count, min_load = (3, 0.0) if objective.strategy == "spread" else (1, 1.0)

    def try_relocate(vm: VM, source: int, target: int) -> bool:
        previous = objective.compute_local_penalties(context, [vm], source, target)[:penalty_count]
        checkpoint = state.create_checkpoint()
        context.unassign_vms([vm])
        source_load = objective.compute_load(context, source)
        if source_load < loads[source] and context.try_assign((vm,), target):
            target_load = objective.compute_load(context, target)
            decrease, increase = loads[source] - source_load, target_load - loads[target]
            if target_load <= source_load or (target_load < loads[source] and increase <= decrease):
                penalties = objective.compute_local_penalties(context, [vm], source, target)
                if penalties[:penalty_count] <= previous:
                    loads[source], loads[target] = source_load, target_load
                    return True
        state.restore_checkpoint(checkpoint)
        return False

    def unload_peak_host() -> Outcome:
        is_source[loads <= min_load] = False
        if not is_source.any():
            return Outcome.EXHAUSTED
        source = int(np.where(is_source, loads, -1).argmax())
        vm_by_size = {(v.vcpus, v.memory_mb, v.boundary): v for v in context.list_batch_vms(source)}
        sizes = sorted(vm_by_size, reverse=True)[:: len(vm_by_size) // _MAX_SIZES + 1]
        hosts = np.flatnonzero(context.is_open & (loads < loads[source]))
        hosts = hosts[np.argsort(loads[hosts], kind="stable")]
        # The least loaded hosts may be ineligible for most VMs, so others are sampled too.
        targets = [
            *hosts[:_TARGET_SAMPLE_SIZE],
            *hosts[:: len(hosts) // _TARGET_SAMPLE_SIZE + 1][1:],
        ]
        if any(
            try_relocate(vm_by_size[s], source, int(target)) for target in targets for s in sizes
        ):
            return Outcome.IMPROVED
        is_source[source] = False
        return Outcome.REJECTED

    driver.run({"load_leveling": unload_peak_host}, stop_after_failures(_MAX_CONSECUTIVE_FAILURES))
