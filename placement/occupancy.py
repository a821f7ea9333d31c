"""The constraints over a whole fleet that changes one VM at a time."""

from collections import Counter
from collections.abc import Iterable

from corepair.placement.capacity import HostLoad, get_host_capacity
from corepair.placement.constraints import Constraint, GroupPolicy, HostEligibility, ResourceFit
from corepair.placement.groups import GroupMembers
from corepair.placement.model import VM, Fleet, Host
from corepair.placement.rejections import Cause, Rejection, RejectionSummary


class Occupancy:
    """Which VMs use capacity on which hosts. `add_vm` does not check the constraints.

    A migration is `add_vm` on the target when it starts and `remove_vm` on the source when it ends.
    """

    def __init__(self, fleet: Fleet) -> None:
        self.hosts: dict[str, Host] = dict(fleet.hosts)
        self.loads = {name: HostLoad(get_host_capacity(host)) for name, host in fleet.hosts.items()}
        self.residents: dict[str, dict[str, VM]] = {name: {} for name in fleet.hosts}
        self.group_members = {name: GroupMembers(group) for name, group in fleet.groups.items()}
        self._constraints: tuple[Constraint, ...] = (
            HostEligibility(self.hosts, self.loads),
            ResourceFit(self.loads),
            GroupPolicy(self.hosts, self.group_members),
        )
        for vm in fleet.vms.values():
            if vm.host is not None:
                self.add_vm(vm, vm.host)
            if vm.migrating_to is not None and vm.migrating_to != vm.host:
                self.add_vm(vm, vm.migrating_to)

    def add_vm(self, vm: VM, host: str) -> None:
        self.loads[host].add_copies(vm, 1)
        self.residents[host][vm.name] = vm
        for group in vm.groups:
            self.group_members[group].add_vm(vm.name, self.hosts[host])

    def remove_vm(self, vm: VM, host: str) -> None:
        self.loads[host].add_copies(self.residents[host].pop(vm.name), -1)
        for group in vm.groups:
            self.group_members[group].remove_vm(vm.name, self.hosts[host])

    def get_rejection(self, vm: VM, host: str) -> Rejection | None:
        """Why `host`, which does not hold `vm`, may not accept it. None if it may.

        Migration domains and `movable` restrict migrations, not placements, and are not checked.
        """
        for constraint in self._constraints:
            if (rejection := constraint.get_rejection(vm, host)) is not None:
                return rejection
        return None

    def get_rejection_cause(self, vm: VM, host: str) -> Cause | None:
        rejection = self.get_rejection(vm, host)
        return None if rejection is None else rejection.cause

    def summarize_rejections(self, vm: VM, hosts: Iterable[str] | None = None) -> RejectionSummary:
        """Count the causes for which `hosts`, by default all hosts, reject `vm`."""
        names = self.hosts if hosts is None else hosts
        causes = (self.get_rejection_cause(vm, name) for name in names)
        return RejectionSummary(Counter(cause for cause in causes if cause is not None))

    @property
    def hosts_used(self) -> int:
        return sum(1 for residents in self.residents.values() if residents)

    @property
    def stranded_threads(self) -> int:
        return sum(load.stranded_threads for load in self.loads.values())
