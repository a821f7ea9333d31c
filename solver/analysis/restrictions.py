"""The service's restrictions on hosts of the live fleet, which a fleet file does not express."""

from dataclasses import dataclass, replace

from corepair.placement.constraints import AgentAvailability
from corepair.placement.model import Fleet, replace_vm


@dataclass(frozen=True, slots=True)
class HostRestrictions:
    not_adopted: frozenset[str] = frozenset()
    unobserved: frozenset[str] = frozenset()
    """Hosts whose agent timed out."""

    @property
    def availability(self) -> AgentAvailability:
        return AgentAvailability(self.unobserved, self.not_adopted)

    def apply_to_fleet(self, fleet: Fleet) -> Fleet:
        """Encode the restrictions in host fields, for solvers that take only a fleet."""
        hosts = dict(fleet.hosts)
        for name in self.unobserved:
            hosts[name] = replace(hosts[name], mitigated=False, best_effort_boundaries=())
        for name in self.not_adopted:
            hosts[name] = replace(hosts[name], state="maintenance")
        return replace(fleet, hosts=hosts)

    def drop_unenforced_isolation(self, fleet: Fleet) -> Fleet:
        """Give the VMs on `not_adopted` hosts the `host` boundary, as nothing isolates them."""
        if not self.not_adopted:
            return fleet
        vms = {
            name: replace_vm(vm, boundary="host", paired=False)
            if vm.host in self.not_adopted
            else vm
            for name, vm in fleet.vms.items()
        }
        return replace(fleet, vms=vms)
