"""Selects the neighborhoods in which CP-SAT is most likely to improve a large packing."""

import random
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from corepair.placement.model import VM
from corepair.solver.construction.context import CORES_AND_MEMORY, PackingContext
from corepair.solver.planners.pack.objective import Criterion

_T = TypeVar("_T")

_MAX_HOSTS = 8
_MAX_VMS = 150
_MAX_UNPLACED_VMS = 8
_MAX_DRAWS = 60


def generate_neighborhoods(
    context: PackingContext, criterion: Criterion
) -> Iterator[tuple[list[int], list[VM]]]:
    """Yield hosts and VMs to reoptimize. Each is a seeded draw from the current state."""
    state, residents, rng = context.state, context.state.occupancy.residents, random.Random(0)
    mean_capacity = np.maximum(context.capacity[:, CORES_AND_MEMORY].mean(axis=0), 1)
    for _ in range(_MAX_DRAWS):
        free, candidates, vms = context.get_free_capacity(), context.is_open, list[VM]()
        if criterion == "hosts":
            candidates = candidates & state.used
            loads = (context.compute_usage()[:, CORES_AND_MEMORY] / mean_capacity).sum(axis=1)
            closable_hosts = [
                host
                for host in np.argsort(loads, kind="stable").tolist()
                if candidates[host]
                and len(context.list_batch_vms(host)) == len(residents[state.host_names[host]])
            ]
            if not (hosts := _sample_top_ranked(closable_hosts, 1, rng)):
                return
        else:
            if criterion == "unplaced":
                vms = _sample_up_to(context.list_unassigned_vms(), _MAX_UNPLACED_VMS, rng)
                group_names = list(vms[0].groups)
            else:
                groups = state.occupancy.group_members.items()
                violated = [name for name, m in groups if m.group.soft and m.count_misplaced()]
                group_names = _sample_up_to(violated, 1, rng)
            member_hosts = [
                context.get_host(vm_name)
                for name in group_names
                for vm_names in state.occupancy.group_members[name].scopes.values()
                for vm_name in vm_names
                if vm_name in state.vm_indexes
            ]
            hosts = list(dict.fromkeys(_sample_up_to(member_hosts, _MAX_HOSTS // 2, rng)))
        # Swaps can combine the free cores of one host with the free memory of another.
        shares, core_weight = free[:, CORES_AND_MEMORY] / mean_capacity, rng.random()
        slack = (shares**0.5 if (shares >= 0).all() else shares) @ [core_weight, 1 - core_weight]
        by_slack = np.argsort(-slack, kind="stable").tolist()
        other_hosts = [host for host in by_slack if candidates[host] and host not in hosts]
        vms += [vm for host in hosts for vm in context.list_batch_vms(host)]
        for host in _sample_top_ranked(other_hosts, _MAX_HOSTS, rng):
            if len(hosts) < 3 or (len(hosts) < _MAX_HOSTS and len(vms) < _MAX_VMS):
                hosts.append(host)
                vms += context.list_batch_vms(host)
        if criterion != "hosts" or (free[hosts].sum(axis=0) >= context.capacity[hosts[0]]).all():
            yield hosts, vms


def _sample_up_to(population: list[_T], count: int, rng: random.Random) -> list[_T]:
    return rng.sample(population, min(len(population), count))


def _sample_top_ranked(hosts: list[int], count: int, rng: random.Random) -> list[int]:
    """Sample without replacement from the first `4 * count` hosts, biased to the first."""
    hosts = hosts[: 4 * count]
    return [hosts.pop(int(rng.random() ** 2 * len(hosts))) for _ in hosts[:count]]
