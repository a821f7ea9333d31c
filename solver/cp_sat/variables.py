"""The decision variables: how many VMs of each equivalence class go to each host."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from ortools.sat.python.cp_model import CpModel, IntVar, LinearExpr, LinearExprT

from corepair.placement.cpu_cost import get_shared_domain
from corepair.placement.equivalence import get_vm_key
from corepair.placement.groups import get_scope
from corepair.placement.model import VM
from corepair.placement.occupancy import Occupancy
from corepair.solver.equivalence_classes import group_by_key

HostPredicate = Callable[[VM, str], bool]


def sum_terms(terms: Iterable[LinearExprT]) -> LinearExpr:
    return LinearExpr.sum(list(terms))


VMClass = tuple[list[VM], dict[str, IntVar]]
"""Equivalent VMs, and how many of them go to each host that can accept one."""


@dataclass(frozen=True, slots=True)
class GroupVariables:
    vm_count: int
    """The members of the group among the model's VMs."""
    has_new_vm: bool
    """Whether one of them has no `host`."""
    arrivals: dict[str, LinearExpr]
    """By scope, how many of them go there."""


class PlacementVariables:
    def __init__(self, occupancy: Occupancy, vms: Iterable[VM], hosts: Iterable[str]) -> None:
        self.model = CpModel()
        self.occupancy = occupancy
        widths = {occupancy.loads[host].capacity.width for host in hosts}

        def get_class_key(vm: VM) -> Hashable:
            # A VM that fills whole cores costs the same in any trust domain.
            domain = get_shared_domain(vm) if any(vm.vcpus % width for width in widths) else None
            return get_vm_key(vm), domain, vm.groups, vm.host, vm.movable

        classes = group_by_key(vms, get_class_key).values()
        self.classes: list[VMClass] = [(members, {}) for members in classes]
        self.used: dict[str, LinearExprT] = {}
        """For each host, 1 if it has a VM."""

    def add_host(self, host: str, is_allowed: HostPredicate | None) -> list[tuple[VM, IntVar]]:
        """Returns one VM of each class that the host can accept, with the class's count there."""
        model, load = self.model, self.occupancy.loads[host]
        arrivals, max_counts = [], []
        for vms, counts in self.classes:
            vm = vms[0]
            if self.occupancy.get_rejection(vm, host) or (is_allowed and not is_allowed(vm, host)):
                continue
            max_count = min(len(vms), (load.capacity.memory_mb - load.memory_mb) // vm.memory_mb)
            counts[host] = model.new_int_var(0, max_count, "")
            arrivals.append((vm, counts[host]))
            max_counts.append(max_count)
        self.used[host] = int(bool(self.occupancy.residents[host]))
        if arrivals and not self.occupancy.residents[host]:
            self.used[host] = used = model.new_bool_var("")
            model.add(used <= sum_terms(count for _, count in arrivals))
            for (_, count), max_count in zip(arrivals, max_counts, strict=True):
                model.add(count <= max_count * used)
        return arrivals

    def collect_group_variables(self) -> dict[str, GroupVariables]:
        classes_by_group: dict[str, list[VMClass]] = {}
        for vms, counts in self.classes:
            for name in vms[0].groups:
                classes_by_group.setdefault(name, []).append((vms, counts))
        groups = {}
        for name, classes in classes_by_group.items():
            group = self.occupancy.group_members[name].group
            by_scope: dict[str, list[IntVar]] = {}
            for _, counts in classes:
                for host, count in counts.items():
                    scope = get_scope(group, self.occupancy.hosts[host])
                    by_scope.setdefault(scope, []).append(count)
            groups[name] = GroupVariables(
                vm_count=sum(len(vms) for vms, _ in classes),
                has_new_vm=any(vms[0].host is None for vms, _ in classes),
                arrivals={scope: sum_terms(terms) for scope, terms in by_scope.items()},
            )
        return groups
