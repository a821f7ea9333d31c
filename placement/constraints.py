"""The placement constraints in scalar form. This form is the reference for the other two.

The numpy form is in `solver/filters.py` and the CP-SAT form in `solver/cp_sat/constraints.py`.
Both evaluate `get_ineligibility_cause` itself, so a constraint on a host and a VM alone needs only
a check there and its fields in `equivalence`.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Protocol

from corepair.placement.capacity import HostCapacity, HostLoad, get_host_capacity
from corepair.placement.cpu_cost import compute_core_cost, count_threads
from corepair.placement.groups import GroupMembers
from corepair.placement.model import VM, Boundary, Host
from corepair.placement.rejections import Cause, GroupConflict, HostRejection, Rejection


class Constraint(Protocol):
    def get_rejection(self, vm: VM, host_name: str) -> Rejection | None:
        """Why the host, which does not hold `vm`, may not accept it. None if it may."""


def is_best_effort(host: Host, boundary: Boundary, promised: bool) -> bool:
    """Whether `host` runs such a VM although it cannot enforce `boundary`."""
    return not promised and boundary in host.best_effort_boundaries


def get_ineligibility_cause(
    host: Host, vm: VM, capacity: HostCapacity | None = None
) -> Cause | None:
    """Why `host` may not run `vm` even when it is empty, or None if it is eligible."""
    if host.state != "active":
        return "inactive"
    if vm.zone is not None and vm.zone != host.zone:
        return "zone"
    if not vm.traits <= host.traits:
        return "traits"
    if host.awaits_measurement and vm.promised:
        return "unmeasured"
    capacity = capacity or get_host_capacity(host)
    if vm.boundary not in capacity.boundaries and not is_best_effort(
        host, vm.boundary, vm.promised
    ):
        return "isolation"
    pool = capacity.dedicated if vm.dedicated else capacity.physical
    if compute_core_cost(vm, capacity.width)[0] > pool.cores or count_threads(vm) > pool.threads:
        return "too_few_dedicated_cores" if vm.dedicated else "too_few_cores"
    for resource_class, amount in vm.resources:
        if amount > capacity.get_inventory(resource_class).max_request:
            return resource_class
    # Last, because the numpy form caches all earlier checks per flavor and adds this one per VM.
    if vm.memory_mb > capacity.physical_memory_mb:
        return "too_little_memory"
    return None


def requires_live_agent(vm: VM) -> bool:
    """Whether `AgentAvailability` excludes hosts whose agent timed out for `vm`."""
    return vm.boundary != "host"


@dataclass(frozen=True, slots=True)
class HostEligibility:
    """The host's state, zone, traits, isolation and size allow the VM."""

    hosts: Mapping[str, Host]
    loads: Mapping[str, HostLoad]

    def get_rejection(self, vm: VM, host_name: str) -> Rejection | None:
        cause = get_ineligibility_cause(self.hosts[host_name], vm, self.loads[host_name].capacity)
        return None if cause is None else HostRejection(cause)


@dataclass(frozen=True, slots=True)
class ResourceFit:
    """With the VM added, the host's usage is within its capacity in every resource class."""

    loads: Mapping[str, HostLoad]

    def get_rejection(self, vm: VM, host_name: str) -> Rejection | None:
        return self.loads[host_name].find_shortage(vm)


@dataclass(frozen=True, slots=True)
class GroupPolicy:
    """The placement respects the VM's hard affinity and anti-affinity groups."""

    hosts: Mapping[str, Host]
    group_members: Mapping[str, GroupMembers]

    def get_rejection(self, vm: VM, host_name: str) -> Rejection | None:
        for name in vm.groups:
            members, host = self.group_members[name], self.hosts[host_name]
            if not members.group.soft and (cause := members.get_rejection_cause(vm, host)):
                return GroupConflict(cause, name)
        return None


@dataclass(frozen=True, slots=True)
class MigrationDomain:
    """A migration or an evacuation stays within `domain`, the domain of its source host."""

    hosts: Mapping[str, Host]
    domain: str | None

    def includes_host(self, host_name: str) -> bool:
        return self.hosts[host_name].migration_domain == self.domain

    def get_rejection(self, vm: VM, host_name: str) -> Rejection | None:
        return None if self.includes_host(host_name) else HostRejection("migration_domain")


@dataclass(frozen=True, slots=True)
class AgentAvailability:
    """The host is adopted and, if the VM needs isolation, its agent has not timed out."""

    unobserved_hosts: Container[str] = ()
    unadopted_hosts: Container[str] = ()

    def get_rejection(self, vm: VM, host_name: str) -> Rejection | None:
        if host_name in self.unadopted_hosts:
            return HostRejection("not_adopted")
        if host_name in self.unobserved_hosts and requires_live_agent(vm):
            return HostRejection("unobserved")
        return None
