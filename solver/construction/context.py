"""A `ClusterState` together with the batch of VMs to pack and the host data that stays constant."""

from collections.abc import Iterable, Sequence

import numpy as np

from corepair.placement.model import VM, Fleet
from corepair.solver.equivalence_classes import index_cost_models
from corepair.solver.state import (
    CORES,
    DEDICATED_CORES,
    MEMORY,
    UNASSIGNED,
    ClusterState,
    Ints,
    Mask,
)

HostSelection = Ints | list[int] | int | slice
ALL = slice(None)
CORES_AND_MEMORY = [CORES, MEMORY]
CORE_COLUMNS = [CORES, DEDICATED_CORES]


class PackingContext:
    """The batch is the VMs of `fleet` that have no host. They are the state's tracked VMs.

    Arrays are `[host, resource]` integers with the state's columns. The core columns count threads
    at the host's full width, so that cores of different widths are comparable.
    """

    def __init__(self, fleet: Fleet) -> None:
        self.state = state = ClusterState(fleet, [v for v in fleet.vms.values() if v.host is None])
        self._scale = np.ones(state.capacity.shape, np.int64)
        self._scale[:, CORE_COLUMNS] = state.width[:, None]
        self.capacity: Ints = state.capacity.astype(np.int64) * self._scale
        self.max_request: Ints = state.max_request.astype(np.int64) * self._scale
        is_active = np.array([host.state == "active" for host in state.hosts], np.bool_)
        self.is_open: Mask = is_active & (state.free >= 0).all(axis=1)
        """The hosts that are active and not overfull."""
        self.cost_models, self.cost_model = index_cost_models(state)

    def get_free_capacity(self, hosts: HostSelection = ALL) -> Ints:
        """The idle threads of occupied cores count as used."""
        return self.state.free[hosts].astype(np.int64) * self._scale[hosts]

    def compute_usage(self) -> Ints:
        return self.capacity - self.get_free_capacity()

    def get_host(self, vm_name: str) -> int:
        return int(self.state.assignment.item(self.state.vm_indexes[vm_name]))

    def list_unassigned_vms(self) -> list[VM]:
        indexes = np.flatnonzero(self.state.assignment == UNASSIGNED).tolist()
        return [self.state.vms[index] for index in indexes]

    def list_batch_vms(self, host: int) -> list[VM]:
        residents = self.state.occupancy.residents[self.state.host_names[host]]
        return [vm for vm in residents.values() if vm.host is None]

    def unassign_vms(self, vms: Iterable[VM]) -> None:
        for vm in vms:
            self.state.move_vm(self.state.vm_indexes[vm.name], UNASSIGNED)

    def try_assign(self, vms: Sequence[VM], host: int) -> bool:
        """Assign all of `vms` to `host` if the constraints allow it, and otherwise none."""
        state, host_name = self.state, self.state.host_names[host]
        checkpoint = state.create_checkpoint()
        for vm in vms:
            if state.occupancy.get_rejection_cause(vm, host_name):
                state.restore_checkpoint(checkpoint)
                return False
            state.assign_vm(vm, host_name)
        return True

    def find_idle_threads(self) -> dict[str, dict[int, int]]:
        """Return the idle threads of each shared domain, by open host."""
        idle_threads: dict[str, dict[int, int]] = {}
        for host in np.flatnonzero(self.is_open & self.state.used).tolist():
            load = self.state.loads[host]
            for domain, vcpus in load.domains.items():
                if threads := -vcpus % load.capacity.width:
                    idle_threads.setdefault(domain, {})[host] = threads
        return idle_threads
