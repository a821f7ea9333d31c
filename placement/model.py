"""Hosts, VMs, groups and fleets, as plain data. `validation` defines the valid values."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, make_dataclass, replace
from decimal import Decimal
from operator import attrgetter
from typing import Any, Literal

from corepair.placement.resources import Inventories, ResourceRequests

Boundary = Literal["host", "tenant", "vm", "process"]
HostBoundary = Literal["host", "vm", "process"]
HostState = Literal["active", "maintenance", "down"]
PowerState = Literal["running", "paused", "suspended", "stopped", "error"]
Scheduler = Literal["linux", "esxi", "hyperv", "xen"]
Policy = Literal["affinity", "anti-affinity"]
Scope = Literal["host", "rack"]

BOUNDARIES: tuple[Boundary, ...] = ("host", "tenant", "vm", "process")
BOUNDARY_STRENGTH: Mapping[Boundary, int] = {
    boundary: rank for rank, boundary in enumerate(BOUNDARIES)
}
DEFAULT_TIER = "vm"


def get_strongest_boundary(*boundaries: Boundary) -> Boundary:
    return max(boundaries, key=BOUNDARY_STRENGTH.__getitem__)


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    cores: int
    memory_mb: int
    boundary: HostBoundary
    threads_per_core: int = 2
    single_cores: int = 0
    reserved_cores: int = 0
    dedicated_cores: int = 0
    reserved_memory_mb: int = 0
    cpu_ratio: Decimal = Decimal(1)
    memory_ratio: Decimal = Decimal(1)
    smt_leaks: bool = True
    mitigated: bool = True
    scheduler: Scheduler = "linux"
    state: HostState = "active"
    rack: str | None = None
    zone: str | None = None
    traits: frozenset[str] = frozenset()
    migration_domain: str | None = None
    resources: Inventories = ()
    """Counted resource classes. A host is not eligible for a VM that requests any other."""
    # The service derives the next two. They are not part of a fleet file, or of equality.
    awaits_measurement: bool = field(default=False, compare=False)
    """The host belongs to a cloud and no agent has measured it, so it accepts no promised VM."""
    best_effort_boundaries: tuple[Boundary, ...] = field(default=(), compare=False)
    """Boundaries that a CPU finding disables, but that VMs which are not promised may still use."""


@dataclass(frozen=True, slots=True)
class VM:
    """A VM with its tenant's tier already applied: the constraints read only these fields."""

    name: str
    tenant: str
    vcpus: int
    memory_mb: int
    boundary: Boundary
    host: str | None = None
    groups: tuple[str, ...] = ()
    zone: str | None = None
    traits: frozenset[str] = frozenset()
    movable: bool = True
    dedicated: bool = False
    paired: bool = False
    utilization: float | None = None
    emulator_thread: bool = False
    """A dedicated VM's emulator is pinned to one more hardware thread."""
    migrating_to: str | None = None
    """The VM uses capacity there and on `host` until the migration completes."""
    state: PowerState = "running"
    live_migratable: bool = True
    evacuable: bool = True
    """`mobility` combines `movable`, `state`, `live_migratable` and `evacuable`."""
    resources: ResourceRequests = ()
    """The amount of each counted resource class that the VM requests."""
    promised: bool = field(default=True, compare=False)
    """False if the service assigned the default tier and the request named no boundary."""


# The `__init__` of a frozen dataclass calls `object.__setattr__` for each field, which dominates
# the time to load a fleet. Plain assignments are several times faster, and Python allows
# `__class__` assignment between classes with equal `__slots__`.
_MutableVM = make_dataclass(
    "_MutableVM",
    [(vm_field.name, vm_field.type, field(default=vm_field.default)) for vm_field in fields(VM)],
    slots=True,
    repr=False,
    eq=False,
)
_get_vm_values = attrgetter(*(vm_field.name for vm_field in fields(VM)))


def build_vm(attributes: Mapping[str, Any]) -> VM:
    """`VM(**attributes)`, for loops over a whole fleet."""
    vm: VM = _MutableVM(**attributes)
    vm.__class__ = VM
    return vm


def replace_vm(vm: VM, **changes: Any) -> VM:
    """`dataclasses.replace(vm, **changes)`, for loops over a whole fleet."""
    copy: VM = _MutableVM(*_get_vm_values(vm))
    for attribute, value in changes.items():
        setattr(copy, attribute, value)
    copy.__class__ = VM
    return copy


@dataclass(frozen=True, slots=True)
class Group:
    name: str
    policy: Policy
    scope: Scope = "host"
    max_per_scope: int = 1
    soft: bool = False


@dataclass(frozen=True, slots=True)
class Tier:
    name: str
    boundary: Boundary
    traits: frozenset[str] = frozenset()
    paired: bool = False
    price: Decimal | None = None
    """Per vCPU-hour."""


BUILT_IN_TIERS: Mapping[str, Tier] = {name: Tier(name, name) for name in BOUNDARIES}


def apply_tier(vm: VM, tier: Tier) -> VM:
    """Add the guarantees of `tier` to `vm`. Never weakens it; `process` supersedes `paired`."""
    boundary = get_strongest_boundary(vm.boundary, tier.boundary)
    paired = (vm.paired or tier.paired) and boundary != "process"
    if boundary == vm.boundary and paired == vm.paired and tier.traits <= vm.traits:
        return vm
    return replace_vm(vm, boundary=boundary, paired=paired, traits=vm.traits | tier.traits)


@dataclass(frozen=True, slots=True)
class Fleet:
    """Every mapping is keyed by name, in input order."""

    hosts: Mapping[str, Host] = field(default_factory=dict)
    vms: Mapping[str, VM] = field(default_factory=dict)
    groups: Mapping[str, Group] = field(default_factory=dict)
    tiers: Mapping[str, Tier] = field(default_factory=dict)
    """Tiers that extend or override `BUILT_IN_TIERS`."""
    tenants: Mapping[str, str] = field(default_factory=dict)
    """The tier name of each tenant that has an assigned tier."""

    def get_tier(self, name: str) -> Tier:
        return self.tiers.get(name) or BUILT_IN_TIERS[name]

    def with_placements(self, placements: Mapping[str, str | None]) -> "Fleet":
        """A copy with each VM of `placements` on its host and not migrating. None unassigns it."""
        vms = dict(self.vms)
        for name, host in placements.items():
            vms[name] = replace_vm(vms[name], host=host, migrating_to=None)
        return replace(self, vms=vms)
