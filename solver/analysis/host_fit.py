"""Counts the copies of one VM that each host accepts. Without groups, hosts are independent.

It uses the scalar constraints on copies of the host loads, so the command imports no numpy, and
the service holds its lock only while the loads are copied.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from corepair.placement.capacity import HostLoad
from corepair.placement.checker import InvalidSolutionError
from corepair.placement.constraints import get_ineligibility_cause
from corepair.placement.model import VM, Host
from corepair.placement.occupancy import Occupancy
from corepair.placement.rejections import Cause, HostRejection, Rejection
from corepair.solver.analysis.restrictions import HostRestrictions

FitLimit = Cause
"""A rejection cause, or `nothing` if the host accepts every VM of a mix but no whole set fits."""


@dataclass(frozen=True, slots=True)
class HostFit:
    vm_count: int
    rejection: Rejection | None
    """Why the host rejects one more VM."""
    free_cores: int
    """After `vm_count` VMs are added, like `free_memory_mb`."""
    free_memory_mb: int
    overfull: bool

    @property
    def limit(self) -> FitLimit:
        return "nothing" if self.rejection is None else self.rejection.cause


def copy_host_loads(occupancy: Occupancy) -> list[tuple[Host, HostLoad]]:
    return [(occupancy.hosts[name], load.copy()) for name, load in occupancy.loads.items()]


def compute_host_fits(
    loads: Iterable[tuple[Host, HostLoad]], vm: VM, restrictions: HostRestrictions
) -> dict[str, HostFit]:
    """Adds the copies to `loads`, and verifies that the last one fits and the next does not."""
    host_fits, availability = {}, restrictions.availability
    for host, load in loads:
        vm_count, rejection = 0, availability.get_rejection(vm, host.name)
        if rejection is None and (cause := get_ineligibility_cause(host, vm, load.capacity)):
            rejection = HostRejection(cause)
        if (rejection := rejection or load.find_shortage(vm)) is None:
            vm_count = load.count_fitting_copies(vm)
            load.add_copies(vm, vm_count - 1)
            last_fits = load.find_shortage(vm) is None
            load.add_vm(vm)
            rejection = load.find_shortage(vm)
            if not last_fits or rejection is None:
                raise InvalidSolutionError(f"{host.name} does not fit exactly {vm_count} more VMs")
        host_fits[host.name] = build_host_fit(load, vm_count, rejection)
    return host_fits


def build_host_fit(load: HostLoad, vm_count: int, rejection: Rejection | None) -> HostFit:
    free_cores = max(load.capacity.shared.cores - load.shared.cores, 0)
    free_memory_mb = max(load.capacity.memory_mb - load.memory_mb, 0)
    overfull = not vm_count and bool(load.list_exceeded_limits())
    return HostFit(vm_count, rejection, free_cores, free_memory_mb, overfull)
