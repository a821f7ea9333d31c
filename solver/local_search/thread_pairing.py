"""Relocates and swaps batch VMs among the used hosts to reduce stranded threads."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from corepair.placement.cpu_cost import compute_core_cost, get_shared_domain
from corepair.placement.equivalence import get_vm_key
from corepair.placement.model import VM
from corepair.placement.rejections import InsufficientResource
from corepair.solver.construction.context import CORES_AND_MEMORY, PackingContext
from corepair.solver.local_search.driver import LocalSearch, Outcome, stop_after_failures
from corepair.solver.planners.pack.objective import PackingObjective

_MAX_TARGETS = 6
_MAX_SWAPS = 8
_MAX_CONSECUTIVE_FAILURES = 400


def pair_stranded_threads(
    context: PackingContext, objective: PackingObjective, driver: LocalSearch
) -> None:
    """Opens no host, adds no soft-group miss, and under `balanced` never raises the peak load."""

    def attempt_moves() -> Iterator[Outcome]:
        has_improved = True
        while has_improved:
            has_improved = False
            for vm, targets in _generate_candidates(context):
                is_moved = any(_try_move(context, objective, vm, target) for target in targets)
                has_improved |= is_moved
                yield Outcome.IMPROVED if is_moved else Outcome.REJECTED

    operator = partial(next, attempt_moves(), Outcome.EXHAUSTED)
    driver.run({"thread_pairing": operator}, stop_after_failures(_MAX_CONSECUTIVE_FAILURES))


def _generate_candidates(context: PackingContext) -> Iterator[tuple[VM, list[int]]]:
    """Yield VMs with the used hosts where they strand fewer threads, most free capacity first."""
    loads, idle_threads = context.state.loads, context.find_idle_threads()
    hosts = np.flatnonzero(context.is_open & context.state.used)
    models = {m: context.cost_models[m] for m in set(context.cost_model[hosts].tolist())}
    scale = 1 / np.maximum(context.capacity[:, CORES_AND_MEMORY], 1)
    for source in hosts.tolist():
        visited_keys = set()
        for vm in context.list_batch_vms(source) if loads[source].stranded_threads else ():
            domain = get_shared_domain(vm) or ""
            targets = [host for host in idle_threads.get(domain, ()) if host != source]
            if not targets and len(models) == 1:
                continue
            if (key := (get_vm_key(vm), domain, vm.groups)) in visited_keys:
                continue
            visited_keys.add(key)
            if context.get_host(vm.name) != source:
                continue  # An earlier swap moved it.
            load_without_vm = loads[source].copy()
            load_without_vm.remove_vm(vm)
            stranded = load_without_vm.compute_added_cost(vm)[1]
            targets = [host for host in targets if loads[host].compute_added_cost(vm)[1] < stranded]
            if cheaper := [
                m for m in models if compute_core_cost(vm, models[m].width)[1] < stranded
            ]:
                targets += hosts[np.isin(context.cost_model[hosts], cheaper)].tolist()
            if targets:
                shares = context.get_free_capacity(targets)[:, CORES_AND_MEMORY] * scale[targets]
                order = np.argsort(-shares.sum(axis=1), kind="stable")
                yield vm, [targets[index] for index in order[:_MAX_TARGETS]]


def _try_move(context: PackingContext, objective: PackingObjective, vm: VM, target: int) -> bool:
    """Relocate `vm` to `target`, or else swap it for one of the smallest batch VMs there."""
    state, source = context.state, context.get_host(vm.name)
    target_name = state.host_names[target]
    if source == target or not state.occupancy.residents[target_name]:
        return False
    rejection = state.occupancy.get_rejection(vm, target_name)
    if rejection is not None and not isinstance(rejection, InsufficientResource):
        return False
    target_free_mb, source_free_mb = state.free_memory_mb[[target, source]].tolist()
    partners = {
        (other.memory_mb, other.vcpus, other.boundary): other
        for other in context.list_batch_vms(target)
        if -target_free_mb <= other.memory_mb - vm.memory_mb <= source_free_mb
    }
    swaps = [[partners[size]] for size in sorted(partners)[:_MAX_SWAPS]]

    def compute_peak_load() -> float:
        return max(objective.compute_load(context, host) for host in (source, target))

    max_load = max(compute_peak_load(), 1) if objective.strategy == "balanced" else math.inf
    for swapped_vms in [[], *swaps] if rejection is None else swaps:
        vms, checkpoint = [vm, *swapped_vms], state.create_checkpoint()
        previous_penalties = objective.compute_local_penalties(context, vms, source, target)
        context.unassign_vms(vms)
        if (
            context.try_assign([vm], target)
            and context.try_assign(swapped_vms, source)
            and compute_peak_load() <= max_load
            and objective.compute_local_penalties(context, vms, source, target) < previous_penalties
        ):
            return True
        state.restore_checkpoint(checkpoint)
    return False
