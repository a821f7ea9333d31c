"""Finds every constraint violation in a fleet. Independent of the solver."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from corepair.placement.capacity import uses_resource
from corepair.placement.constraints import get_ineligibility_cause
from corepair.placement.groups import GroupMembers
from corepair.placement.model import VM, Fleet, Host
from corepair.placement.occupancy import Occupancy
from corepair.placement.rejections import Cause, describe_cause
from corepair.placement.resources import CORE_CLASS_BY_THREAD_CLASS, get_unit_name


@dataclass(frozen=True, slots=True)
class Violation:
    rule: Cause
    message: str
    vms: tuple[str, ...]
    """The VMs involved. Migrating some of them resolves the violation."""
    host: str | None = None
    group: str | None = None
    excess: int = 1
    """The amount above the limit, in the unit of `rule`, such as cores, MB or VMs."""


class InvalidSolutionError(RuntimeError):
    """A solver's result violates a constraint. This is a bug in corepair, never an input error."""


def check_fleet(fleet: Fleet) -> list[Violation]:
    """Every violation of a hard constraint. A VM without a host violates none."""
    return find_violations(Occupancy(fleet))


def find_violations(occupancy: Occupancy) -> list[Violation]:
    violations: list[Violation] = []
    for host_name in occupancy.hosts:
        violations.extend(find_host_violations(occupancy, host_name))
    for members in occupancy.group_members.values():
        if not members.group.soft:
            violations.extend(find_group_violations(members))
    return violations


def find_soft_group_violations(occupancy: Occupancy) -> list[Violation]:
    """The violations that the soft groups would have if they were hard."""
    soft_groups = (members for members in occupancy.group_members.values() if members.group.soft)
    return [violation for members in soft_groups for violation in find_group_violations(members)]


def find_host_violations(occupancy: Occupancy, name: str) -> Iterator[Violation]:
    host, load, residents = occupancy.hosts[name], occupancy.loads[name], occupancy.residents[name]
    for vm in residents.values():
        if cause := get_ineligibility_cause(host, vm, load.capacity):
            reason = _describe_ineligibility(cause, host, vm)
            yield Violation(
                cause, f"{name} does not serve {vm.name}: it {reason}", (vm.name,), name
            )
    shortages = {shortage.resource_class: shortage for shortage in load.list_exceeded_limits()}
    for resource_class, shortage in shortages.items():
        if CORE_CLASS_BY_THREAD_CLASS.get(resource_class) in shortages:
            continue  # The same shortage in another unit.
        vms = tuple(vm.name for vm in residents.values() if uses_resource(vm, resource_class))
        usage = f"{shortage.used} {get_unit_name(resource_class)}"
        message = f"{name} is overfull: its VMs need {usage} and it offers {shortage.capacity}"
        yield Violation(resource_class, message, vms, host=name, excess=shortage.excess)


def _describe_ineligibility(cause: Cause, host: Host, vm: VM) -> str:
    if cause == "inactive":
        return "is in maintenance" if host.state == "maintenance" else "is down"
    if cause == "isolation":
        return f"cannot keep the {vm.boundary} boundary"
    if cause == "traits":
        return f"lacks the traits {', '.join(sorted(vm.traits - host.traits))}"
    if cause == "zone":
        return f"is not in zone {vm.zone}"
    return describe_cause(cause)


def find_group_violations(members: GroupMembers) -> Iterator[Violation]:
    group = members.group
    if group.policy == "affinity":
        if misplaced_count := members.count_misplaced():
            vms = tuple(dict.fromkeys(vm for names in members.scopes.values() for vm in names))
            message = (
                f"affinity group {group.name} is split over {len(members.scopes)} {group.scope}s"
            )
            yield Violation("affinity", message, vms, group=group.name, excess=misplaced_count)
        return
    for scope, vm_names in members.scopes.items():
        if (excess := len(vm_names) - group.max_per_scope) > 0:
            message = (
                f"anti-affinity group {group.name} has {len(vm_names)} VMs on {scope} "
                f"and allows {group.max_per_scope}"
            )
            yield Violation("anti_affinity", message, tuple(vm_names), None, group.name, excess)


def verify_placements(fleet: Fleet, placements: Mapping[str, str]) -> Occupancy:
    """Add unplaced VMs to their hosts in `placements`, and raise if a constraint rejects one.

    Violations that `fleet` already has are tolerated, but may not get worse.
    """
    occupancy = Occupancy(fleet)
    for name, host in placements.items():
        vm = fleet.vms[name]
        if vm.host is not None:
            raise InvalidSolutionError(f"{name} is already on {vm.host}")
        if rejection := occupancy.get_rejection(vm, host):
            reason = describe_cause(rejection.cause)
            raise InvalidSolutionError(f"{name} may not go to {host}, which {reason}")
        occupancy.add_vm(vm, host)
    return occupancy
