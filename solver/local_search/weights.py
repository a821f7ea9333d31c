"""Reduces each VM's request to one scalar size, by which the heuristics order VMs."""

from functools import cached_property

import numpy as np

from corepair.placement.cpu_cost import compute_core_cost, get_shared_domain
from corepair.placement.resources import BUILT_IN_CLASSES
from corepair.solver.equivalence_classes import index_keys
from corepair.solver.state import (
    CORES,
    DEDICATED_CORES,
    MEMORY,
    ClusterState,
    Floats,
    Indexes,
    Mask,
)


def list_additive_columns(state: ClusterState) -> list[int]:
    """Memory, then the counted classes: the columns in which a request is equal on all hosts."""
    return [MEMORY, *range(len(BUILT_IN_CLASSES), len(state.resource_classes))]


class VMWeights:
    def __init__(self, state: ClusterState, hosts: Mask) -> None:
        self._state = state
        self.width = width = int(state.width[hosts].max(initial=1))
        self.min_cores: Floats = np.array(
            [
                vm.vcpus / width if get_shared_domain(vm) else compute_core_cost(vm, width)[0]
                for vm in state.vms
            ],
            np.float64,
        )
        """Each VM's lowest core cost on any of `hosts`, if its domain strands no thread."""
        self.uses_shared_cores: Mask = np.array([not vm.dedicated for vm in state.vms], np.bool_)
        self.update_prices(hosts)

    def update_prices(self, hosts: Mask) -> None:
        """Price each resource class by its utilization if `hosts` held all VMs, and set `sizes`."""
        state, columns = self._state, list_additive_columns(self._state)
        totals = state.capacity[hosts].sum(axis=0)
        capacity = np.maximum([totals[CORES] + totals[DEDICATED_CORES], *totals[columns]], 1)
        requests = [self.min_cores, *(state.requests[:, column] for column in columns)]
        utilization = np.array([amounts.sum() for amounts in requests]) / capacity
        scarcity = (utilization / max(utilization.max(), 1e-9)) ** 4
        prices = scarcity * max(hosts.sum(), 1) / capacity
        self.core_price, self.memory_price = float(prices[0]), float(prices[1])
        self.sizes: Floats = np.sum(np.array(requests) * prices[:, None], axis=0)

    @cached_property
    def _domain_indexes(self) -> Indexes:
        return index_keys(map(get_shared_domain, self._state.vms))[1]

    def compute_min_shared_cores(self, vms: Mask) -> float:
        """The shared cores that `vms` need if each trust domain is on a single host."""
        cores = self.min_cores * (vms & self.uses_shared_cores)
        return float(np.ceil(np.bincount(self._domain_indexes, cores) - 1e-6).sum())
