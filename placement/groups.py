"""The membership of affinity and anti-affinity groups, and their policies."""

from corepair.placement.model import VM, Group, Host
from corepair.placement.rejections import Cause


def get_scope(group: Group, host: Host) -> str:
    """The host or rack in which a member of `group` on `host` is counted.

    A missing rack proves neither that two hosts are separate nor that they are together. So hosts
    without a rack share one scope under anti-affinity, and each is its own scope under affinity.
    """
    if group.scope == "host":
        return "host " + host.name
    if host.rack is not None:
        return "rack " + host.rack
    return "host " + host.name if group.policy == "affinity" else "the hosts that name no rack"


class GroupMembers:
    """The locations of one group's VMs. A migrating VM counts once in each distinct scope."""

    __slots__ = ("group", "scopes")

    def __init__(self, group: Group) -> None:
        self.group = group
        self.scopes: dict[str, dict[str, int]] = {}
        """For each occupied scope, by VM name, the number of its hosts that hold the VM."""

    def add_vm(self, vm_name: str, host: Host) -> None:
        host_counts = self.scopes.setdefault(get_scope(self.group, host), {})
        host_counts[vm_name] = host_counts.get(vm_name, 0) + 1

    def remove_vm(self, vm_name: str, host: Host) -> None:
        scope = get_scope(self.group, host)
        host_counts = self.scopes[scope]
        host_counts[vm_name] -= 1
        if not host_counts[vm_name]:
            del host_counts[vm_name]
            if not host_counts:
                del self.scopes[scope]

    def get_rejection_cause(self, vm: VM, host: Host) -> Cause | None:
        """The policy that `vm` would violate on `host`, if any. Ignores `soft`.

        A new member of an affinity group must join a largest scope, so that a split never grows.
        A migrating member may join any occupied scope, so that a split group can be merged
        wherever there is capacity.
        """
        vm_names = self.scopes.get(get_scope(self.group, host), {})
        if vm.name in vm_names:
            return None
        if self.group.policy == "anti-affinity":
            return "anti_affinity" if len(vm_names) >= self.group.max_per_scope else None
        sizes = (len(names) - (vm.name in names) for names in self.scopes.values())
        max_size = max(sizes, default=0)
        required_size = max_size if vm.host is None else min(max_size, 1)
        return "affinity" if len(vm_names) < required_size else None

    def count_misplaced(self) -> int:
        """The minimum number of members that must migrate to satisfy the policy."""
        sizes = [len(vm_names) for vm_names in self.scopes.values()]
        if self.group.policy == "anti-affinity":
            return sum(max(size - self.group.max_per_scope, 0) for size in sizes)
        members = {name for vm_names in self.scopes.values() for name in vm_names}
        return len(members) - max(sizes, default=0)
