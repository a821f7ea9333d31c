"""The stored records of hosts, VMs, groups, tiers and tenants.

Records are stored as JSON, so a field's stored name never changes and a new field needs a default.
They are immutable: `replace` returns a modified copy. `version` changes with each write.
"""

import dataclasses
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import asdict
from msgspec.structs import replace as replace

from corepair.placement.model import (
    BOUNDARIES,
    BOUNDARY_STRENGTH,
    VM,
    Boundary,
    Group,
    Host,
    HostBoundary,
    PowerState,
    Tier,
    get_strongest_boundary,
)

Origin = Literal["file", "api", "nova", "agent", "tenant"]
"""The source of a record. A tenant token may change only VMs whose origin is `tenant`."""
AgentState = Literal["none", "live", "silent"]
Isolation = Literal["enforced", "pending", "violated", "unobserved", "unprotected"]
Verdict = Literal["enforced", "violated", "unobserved", "unprotected"]
VMState = Literal[
    "unplaced", "held", "running", "paused", "suspended", "stopped", "error", "shelved"
]
"""An `unplaced` or `shelved` VM has no host. Every other state consumes capacity on the host."""

HOSTLESS_STATES: tuple[VMState, ...] = ("unplaced", "shelved")


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class TierRecord(Record, frozen=True):
    tier: Tier
    upgrades: tuple[Boundary, ...] | None = None
    """The stronger boundaries that its tenants may request. None offers all of them."""
    public: bool = False
    """Whether every tenant may select it."""
    retired: bool = False
    description: str = ""
    version: int = 0

    @property
    def name(self) -> str:
        return self.tier.name

    @property
    def stronger_boundaries(self) -> tuple[Boundary, ...]:
        stronger = BOUNDARIES[BOUNDARY_STRENGTH[self.tier.boundary] + 1 :]
        return tuple(b for b in stronger if self.upgrades is None or b in self.upgrades)


class TenantRecord(Record, frozen=True):
    name: str
    tier: str | None = None
    """None if no tier is assigned, in which case the default tier applies."""
    offered: tuple[str, ...] = ()
    """The tiers that the tenant may select in addition to the public ones."""
    version: int = 0


class GroupRecord(Record, frozen=True):
    group: Group
    tenant: str | None = None
    """The only tenant whose tokens may add VMs to the group."""
    origin: Origin = "api"
    version: int = 0

    @property
    def name(self) -> str:
        return self.group.name


class HostMeasurement(Record, frozen=True):
    """Values from a host's agent. Each that is not None overrides the declared value."""

    cores: int | None = None
    threads_per_core: int | None = None
    single_cores: int | None = None
    memory_mb: int | None = None
    boundary: HostBoundary | None = None
    smt_leaks: bool | None = None
    mitigated: bool | None = None
    best_effort_boundaries: tuple[Boundary, ...] | None = None


class AcceptedFinding(Record, frozen=True):
    """A CPU finding that does not count against a host while the kernel reports this status."""

    name: str
    status: str
    reason: str
    actor: str
    accepted_at: datetime


class HostRecord(Record, frozen=True):
    declared: Host
    origin: Origin
    adopted: bool
    measured: HostMeasurement | None = None
    agent: AgentState = "none"
    """A host whose agent is `silent` (timed out) accepts no new VM that requires isolation."""
    accepted_findings: tuple[AcceptedFinding, ...] = ()
    maintenance: bool = False
    """Set by an operator. No import or sync resets it."""
    cordons: tuple[int, ...] = ()
    """The ids of the approved plans that keep it in maintenance."""
    details: dict[str, Any] | None = None
    """Metadata specific to `origin`. Shown only to operators."""
    version: int = 0

    @property
    def name(self) -> str:
        return self.declared.name

    @property
    def host(self) -> Host:
        """The placement model's `Host`: the declared values with maintenance and measurements."""
        host = self.declared
        if (self.maintenance or self.cordons) and host.state == "active":
            host = dataclasses.replace(host, state="maintenance")
        if self.measured is None:
            return host
        measurements = {
            key: value for key, value in asdict(self.measured).items() if value is not None
        }
        host = dataclasses.replace(host, **measurements)
        shared_threads, pinned_threads = (self.details or {}).get("threads", (0, 0))
        if pinned_threads:
            # With cpu_power_management, Nova offers dedicated CPUs that are offline, which the
            # agent cannot count. A core with one sibling offline is measured as a single core.
            width = max(host.threads_per_core, self.declared.threads_per_core)
            cores = max(host.cores, -(-(shared_threads + pinned_threads) // width))
            host = dataclasses.replace(host, cores=cores, single_cores=0)
        reserved = min(host.reserved_cores, host.cores)
        return dataclasses.replace(
            host,
            single_cores=min(host.single_cores, host.cores),
            reserved_cores=reserved,
            dedicated_cores=min(host.dedicated_cores, host.cores - reserved),
            reserved_memory_mb=min(host.reserved_memory_mb, host.memory_mb),
        )


class VMSpec(Record, frozen=True):
    """A VM's requested properties, before its tenant's tier is applied."""

    name: str
    """Unique within its tenant."""
    tenant: str
    vcpus: int
    memory_mb: int
    boundary: Boundary | None = None
    groups: tuple[str, ...] = ()
    zone: str | None = None
    traits: frozenset[str] = frozenset()
    movable: bool = True
    dedicated: bool = False
    paired: bool = False
    emulator_thread: bool = False
    utilization: float | None = None
    flavor: str | None = None
    live_migratable: bool = True
    evacuable: bool = True


class EffectivePolicy(Record, frozen=True):
    """A VM's isolation policy, resolved from its spec and its tenant's tier."""

    tier: str
    boundary: Boundary
    paired: bool = False
    traits: frozenset[str] = frozenset()
    promised: bool = False
    """True if the tenant has an assigned tier or the spec a boundary. Requires an adopted host."""
    billed_boundary: Boundary | None = None
    """Set if billed below `boundary`, which the VM had before `promised` became true."""


class PendingMove(Record, frozen=True):
    """Capacity held for a migration or a resize, until it completes or is aborted."""

    host: str
    """The VM's own host for a resize in place."""
    spec: VMSpec
    policy: EffectivePolicy = field(name="given")
    expires_at: datetime | None = None
    """When the move is aborted. None for a migration that is known to be in progress."""
    placement_reason: str | None = field(default=None, name="why")


class VMRecord(Record, frozen=True):
    id: str
    """Opaque, unique and never changed. For an OpenStack server, its UUID."""
    key: str
    """The VM's unique name in a `Fleet`: its name, suffixed on a collision. Hidden from tenants."""
    spec: VMSpec
    policy: EffectivePolicy = field(name="given")
    state: VMState
    origin: Origin
    created_at: datetime
    decided_at: datetime
    """The time of the last claim or observation that changed it. Older observations are ignored."""
    host: str | None = None
    expires_at: datetime | None = None
    """When a `held` VM is released unless confirmed."""
    state_before_hold: VMState | None = field(default=None, name="lapses_to")
    """The state before the hold, which a release restores. None if the hold created the VM."""
    move: PendingMove | None = None
    placement_reason: str | None = field(default=None, name="why")
    """The reason for the choice of `host`. Hidden from tenants."""
    verdict: Verdict | None = None
    """The last result from the host's agent. Cleared when the host or the boundary changes."""
    details: dict[str, Any] | None = None
    """Metadata specific to `origin`. Shown only to operators."""
    # `FleetTransaction.put_vm` sets the remaining fields.
    isolation: Isolation | None = None
    isolation_since: datetime | None = None
    effective_at: datetime | None = None
    """The effective time of the VM's last ledger entry."""
    version: int = 0

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def tenant(self) -> str:
        return self.spec.tenant

    @property
    def hosts(self) -> tuple[str, ...]:
        """The hosts on which the VM consumes capacity."""
        if self.host is None:
            return ()
        if self.move is None or self.move.host == self.host:
            return (self.host,)
        return self.host, self.move.host

    @property
    def groups(self) -> tuple[str, ...]:
        """The groups of the current spec and of the pending move's."""
        return self.spec.groups + (self.move.spec.groups if self.move else ())

    @property
    def deadline(self) -> datetime | None:
        return self.expires_at or (self.move.expires_at if self.move else None)

    @property
    def vm(self) -> VM:
        """The placement model's `VM`. During a resize it has the larger of the two sizes."""
        if self.move is None:
            return build_vm(self.key, self.spec, self.policy, self.host, state=self.state)
        spec, policy = compute_resize_envelope(
            self.spec, self.policy, self.move.spec, self.move.policy
        )
        target = None if self.move.host == self.host else self.move.host
        return build_vm(self.key, spec, policy, self.host, target, self.state)

    def get_vm_on_host(self, host: str) -> VM:
        """The placement model's `VM` with the size and policy that apply on `host`."""
        if self.move is None or self.move.host == self.host:
            return self.vm
        allocation = self if host == self.host else self.move
        return build_vm(
            self.key, allocation.spec, allocation.policy, self.host, self.move.host, self.state
        )


def get_power_state(state: VMState) -> PowerState:
    """A VM that has not started on a host is planned for as a running one."""
    match state:
        case "unplaced" | "held" | "shelved":
            return "running"
        case _:
            return state


def build_vm(
    key: str,
    spec: VMSpec,
    policy: EffectivePolicy,
    host: str | None = None,
    migrating_to: str | None = None,
    state: VMState = "running",
) -> VM:
    return VM(
        name=key,
        tenant=spec.tenant,
        vcpus=spec.vcpus,
        memory_mb=spec.memory_mb,
        boundary=policy.boundary,
        host=host,
        groups=spec.groups,
        zone=spec.zone,
        traits=policy.traits,
        movable=spec.movable,
        dedicated=spec.dedicated,
        paired=policy.paired,
        promised=policy.promised,
        utilization=spec.utilization,
        emulator_thread=spec.emulator_thread,
        migrating_to=migrating_to,
        state=get_power_state(state),
        live_migratable=spec.live_migratable,
        evacuable=spec.evacuable,
    )


def compute_resize_envelope(
    spec: VMSpec, policy: EffectivePolicy, new_spec: VMSpec, new_policy: EffectivePolicy
) -> tuple[VMSpec, EffectivePolicy]:
    """The allocation under which an in-place resize can be either confirmed or reverted."""
    boundary = get_strongest_boundary(policy.boundary, new_policy.boundary)
    paired = (policy.paired or new_policy.paired) and boundary != "process"
    larger = replace(
        new_spec,
        vcpus=max(spec.vcpus, new_spec.vcpus),
        memory_mb=max(spec.memory_mb, new_spec.memory_mb),
        emulator_thread=new_spec.dedicated and (spec.emulator_thread or new_spec.emulator_thread),
    )
    return larger, replace(
        new_policy,
        boundary=boundary,
        paired=paired,
        promised=policy.promised or new_policy.promised,
    )


def propagate_boundary_to_move(record: VMRecord) -> VMRecord:
    """Raise the move's boundary to the VM's, so that completing the move cannot lower it."""
    move, boundary = record.move, record.policy.boundary
    if move is None or BOUNDARY_STRENGTH[move.policy.boundary] >= BOUNDARY_STRENGTH[boundary]:
        return record
    paired = move.policy.paired and boundary != "process"
    policy = replace(move.policy, boundary=boundary, paired=paired)
    return replace(record, move=replace(move, policy=policy))


def remove_isolation(vm: VM) -> VM:
    """`vm` as it runs on an unadopted host, which enforces no isolation."""
    return dataclasses.replace(vm, boundary="host", paired=False)
