"""Request and response schemas for VMs."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from corepair.api.entry_fields import EntryFields, build_range_constraint
from corepair.api.fields import Name, RequestBody, StrictBool, build_examples_config
from corepair.control.auth.tokens import Principal
from corepair.control.scheduling.host_selection import SelectionOptions
from corepair.control.settings import Settings
from corepair.control.state.records import Isolation, Origin, VMRecord, VMSpec, VMState
from corepair.placement.model import Boundary, PowerState
from corepair.placement.validation import MAX_HOSTS, VM_SCHEMA
from corepair.solver.strategy import Strategy

MAX_ALTERNATES = 50

SettableState = Literal[PowerState, "shelved"]
Vcpus = Annotated[int, build_range_constraint(VM_SCHEMA.fields["vcpus"])]
MemoryMb = Annotated[int, build_range_constraint(VM_SCHEMA.fields["memory_mb"])]
# These are only compared with stored host names, so they need no name validation.
HostNames = Annotated[list[str], Field(max_length=MAX_HOSTS)]


_VM_FIELDS = EntryFields(
    VM_SCHEMA, {"host", "migrating_to", "state", "live_migratable", "evacuable"}
)


@_VM_FIELDS.extend_model
class SpecIn(RequestBody):
    # These two are declared here as well, for the type checker.
    name: Name
    tenant: Name
    flavor: Name | None = None

    def to_spec(self) -> VMSpec:
        return VMSpec(**_VM_FIELDS.get_attributes(self), flavor=self.flavor)


class HostSelectionIn(RequestBody):
    candidates: HostNames | None = None
    """Choose only among these hosts."""
    avoid: HostNames = Field(default_factory=list)
    """Choose these only when no other host fits."""
    alternates: Annotated[int, Field(strict=True, ge=0, le=MAX_ALTERNATES)] = 0
    """The number of other feasible hosts to return. No capacity is reserved on them."""
    strategy: Strategy | None = None
    allow_unprotected: StrictBool = False
    """Allow unadopted hosts as a fallback for a VM that was promised no isolation."""

    def to_selection_options(self) -> SelectionOptions:
        return SelectionOptions(
            self.candidates, self.avoid, self.alternates, self.strategy, self.allow_unprotected
        )


class HoldIn(RequestBody):
    hold: StrictBool = False
    """Only reserve capacity. The hold expires unless it is confirmed."""
    hold_seconds: Annotated[float, Field(strict=True, gt=0, le=86_400)] | None = None
    """Implies `hold`. Defaults to COREPAIR_HOLD_SECONDS."""

    def get_hold_seconds(self, settings: Settings) -> float | None:
        return self.hold_seconds or (settings.hold_seconds if self.hold else None)


EXAMPLE_VM = {"name": "web-1", "tenant": "acme", "vcpus": 2, "memory_mb": 4096}


class VMIn(HoldIn, HostSelectionIn, SpecIn):
    model_config = build_examples_config(
        EXAMPLE_VM, EXAMPLE_VM | {"name": "web-2", "boundary": "vm", "hold": True}
    )

    id: Name | None = None
    """Defaults to a new UUID."""


class MoveOut(BaseModel):
    vcpus: int
    memory_mb: int
    expires_at: datetime | None
    host: str | None = None


class VMOut(BaseModel):
    """The optional fields are omitted for a tenant token."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    name: str
    tenant: str
    vcpus: int
    memory_mb: int
    flavor: str | None
    state: VMState
    tier: str
    boundary: Boundary
    asked_boundary: Boundary | None
    promised: bool
    isolation: Isolation | None
    isolation_since: datetime | None
    paired: bool
    dedicated: bool
    movable: bool
    live_migratable: bool
    evacuable: bool
    """`state` restricts moves further."""
    zone: str | None
    traits: list[str]
    created_at: datetime
    expires_at: datetime | None
    move: MoveOut | None
    """The capacity reserved for a migration or a resize."""
    host: str | None = None
    key: str | None = None
    """The VM's unique name in fleet exports and plans."""
    groups: list[str] | None = None
    origin: Origin | None = None
    why: str | None = None
    details: dict[str, Any] | None = None
    alternates: list[str] | None = None


def build_vm_view(
    record: VMRecord, caller: Principal, alternates: tuple[str, ...] | None = None
) -> VMOut:
    """Routes must set `response_model_exclude_unset`, which omits the operator-only fields."""
    spec, policy, move = record.spec, record.policy, record.move
    operator_fields: dict[str, Any] = {}
    if caller.tenant is None:
        operator_fields = {
            "host": record.host,
            "key": record.key,
            "groups": list(spec.groups),
            "origin": record.origin,
            "why": record.placement_reason,
            "details": record.details,
        }
        if alternates is not None:
            operator_fields["alternates"] = list(alternates)
    move_view = None
    if move is not None:
        move_view = MoveOut(
            vcpus=move.spec.vcpus, memory_mb=move.spec.memory_mb, expires_at=move.expires_at
        )
        if caller.tenant is None:
            move_view.host = move.host
    return VMOut(
        id=record.id,
        name=spec.name,
        tenant=spec.tenant,
        vcpus=spec.vcpus,
        memory_mb=spec.memory_mb,
        flavor=spec.flavor,
        state=record.state,
        tier=policy.tier,
        boundary=policy.boundary,
        asked_boundary=spec.boundary,
        promised=policy.promised,
        isolation=record.isolation,
        isolation_since=record.isolation_since,
        paired=policy.paired,
        dedicated=spec.dedicated,
        movable=spec.movable,
        live_migratable=spec.live_migratable,
        evacuable=spec.evacuable,
        zone=spec.zone,
        traits=sorted(policy.traits),
        created_at=record.created_at,
        expires_at=record.expires_at,
        move=move_view,
        **operator_fields,
    )
