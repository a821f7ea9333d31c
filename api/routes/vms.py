"""Routes to read, confirm, resize, migrate, stop and delete placed VMs."""

from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Response
from sqlalchemy import select

from corepair.api.etags import IfMatch, require_etag_match, set_etag
from corepair.api.fields import Name, PathName, RequestBody, StrictBool, build_examples_config
from corepair.api.pagination import Page, Pagination, apply_filters
from corepair.api.routing import Admin, ServiceDependency, commit_transaction, create_router
from corepair.api.tenancy import (
    Placer,
    Scheduler,
    TenantQuery,
    Viewer,
    find_vm,
    require_write_access,
    resolve_tenant,
)
from corepair.api.vm_schemas import (
    HoldIn,
    HostSelectionIn,
    MemoryMb,
    SettableState,
    Vcpus,
    VMOut,
    build_vm_view,
)
from corepair.control.auth.tokens import Principal
from corepair.control.db.tables.core import vms
from corepair.control.errors import Problem
from corepair.control.jobs.repair_requests import request_repair_if_needed
from corepair.control.scheduling import claims, migrations
from corepair.control.state.records import Isolation, VMRecord, VMState, replace
from corepair.control.state.repository import REPOSITORIES
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers import updates
from corepair.placement.model import Boundary

router = create_router("VMs")


@router.get("/v1/vms", response_model_exclude_unset=True)
def list_vms(
    service: ServiceDependency,
    caller: Viewer,
    page: Pagination,
    tenant: TenantQuery = None,
    host: Name | None = None,
    state: VMState | None = None,
    tier: Name | None = None,
    boundary: Boundary | None = None,
    isolation: Isolation | None = None,
) -> Page[VMOut]:
    """List VMs, ordered by name."""
    tenant = resolve_tenant(caller, tenant)
    if caller.tenant is not None and host is not None:
        raise Problem("forbidden", "a tenant's token may not search by host")
    # A key's suffix would reveal to a tenant that another tenant uses the same name.
    sort_column = vms.c.key if tenant is None else vms.c.name
    query = apply_filters(
        select(sort_column, vms.c.document),
        tenant=tenant,
        host=host,
        state=state,
        tier=tier,
        boundary=boundary,
        isolation=isolation,
    )
    decode = REPOSITORIES["vms"].decode
    with service.database.read() as connection:
        return page.paginate_rows(
            connection, query, sort_column, lambda row: build_vm_view(decode(row.document), caller)
        )


@router.get("/v1/vms/{name}", response_model_exclude_unset=True)
def read_vm(
    name: PathName,
    response: Response,
    service: ServiceDependency,
    caller: Viewer,
    tenant: TenantQuery = None,
) -> VMOut:
    """`name` may also be the VM's id, here and on the routes below."""
    with service.store.open_view() as cache:
        record = find_vm(cache, caller, name, tenant)
    set_etag(response, record.version)
    return build_vm_view(record, caller)


class _TargetVM:
    """The VM that a write request addresses, with its ETag precondition."""

    def __init__(
        self,
        name: str,
        tenant: str | None,
        if_match: str | None,
        response: Response,
        service: ServiceDependency,
    ) -> None:
        self._name, self._tenant, self._if_match = name, tenant, if_match
        self._response, self._service = response, service

    def find_record(self, transaction: FleetTransaction, caller: Principal) -> VMRecord:
        record = require_write_access(
            caller, find_vm(transaction.cache, caller, self._name, self._tenant)
        )
        require_etag_match(self._if_match, record.version)
        return record

    async def update_record(
        self, caller: Principal, apply_update: Callable[[FleetTransaction, VMRecord], VMRecord]
    ) -> VMOut:
        record = await commit_transaction(
            self._service,
            caller,
            lambda transaction: apply_update(transaction, self.find_record(transaction, caller)),
        )
        set_etag(self._response, record.version)
        return build_vm_view(record, caller)


async def _get_target_vm(
    name: PathName,
    response: Response,
    service: ServiceDependency,
    tenant: TenantQuery = None,
    if_match: IfMatch = None,
) -> _TargetVM:
    return _TargetVM(name, tenant, if_match, response, service)


TargetVM = Annotated[_TargetVM, Depends(_get_target_vm)]


@router.delete("/v1/vms/{name}", status_code=204)
async def delete_vm(target: TargetVM, service: ServiceDependency, caller: Placer) -> None:
    """Release the VM's allocation, on both hosts if it is migrating."""
    await commit_transaction(
        service,
        caller,
        lambda transaction: claims.delete_vm(transaction, target.find_record(transaction, caller)),
    )


@router.post("/v1/vms/{name}/confirm", response_model_exclude_unset=True)
async def confirm_vm(target: TargetVM, caller: Placer) -> VMOut:
    """Confirm that a held VM has started, or that its move or resize succeeded. Idempotent."""

    def apply_confirmation(transaction: FleetTransaction, record: VMRecord) -> VMRecord:
        if record.move is None or caller.tenant is not None:
            return claims.confirm_hold(transaction, record)
        return migrations.finish_move(transaction, record)

    return await target.update_record(caller, apply_confirmation)


class MoveIn(HostSelectionIn):
    model_config = build_examples_config({}, {"candidates": ["cmp-2"]})

    cold: StrictBool = False
    """A cold migration restarts the VM, so `movable` and migration domains do not apply."""


@router.post("/v1/vms/{name}/move", response_model_exclude_unset=True)
async def move_vm(target: TargetVM, caller: Scheduler, body: MoveIn | None = None) -> VMOut:
    """Reserve capacity on another host until `confirm` or `abort`. The caller migrates the VM."""
    body = body or MoveIn()
    return await target.update_record(
        caller,
        lambda transaction, record: (
            migrations.start_move(
                transaction, record, body.to_selection_options(), cold=body.cold
            ).vm
        ),
    )


class ResizeIn(HoldIn, HostSelectionIn):
    model_config = build_examples_config({"vcpus": 4, "memory_mb": 8192})

    vcpus: Vcpus | None = None
    memory_mb: MemoryMb | None = None
    flavor: Name | None = None


@router.post("/v1/vms/{name}/resize", response_model_exclude_unset=True)
async def resize_vm(
    body: ResizeIn, target: TargetVM, service: ServiceDependency, caller: Scheduler
) -> VMOut:
    """Resize the VM on its current host if it fits there, immediately unless `hold` is set.

    Otherwise reserve capacity on another host, shown as `move`, until `confirm` or `abort`.
    """
    hold_seconds = body.get_hold_seconds(service.settings)
    new_values = body.model_dump(include={"vcpus", "memory_mb", "flavor"}, exclude_none=True)

    def apply_resize(transaction: FleetTransaction, record: VMRecord) -> VMRecord:
        spec = replace(record.spec, **new_values)
        if spec == record.spec and record.move is None:
            return record
        reserved_record = migrations.start_move(
            transaction, record, body.to_selection_options(), spec=spec, hold_seconds=hold_seconds
        ).vm
        is_in_place = (
            reserved_record.move is not None and reserved_record.move.host == reserved_record.host
        )
        return (
            migrations.finish_move(transaction, reserved_record)
            if is_in_place and hold_seconds is None
            else reserved_record
        )

    return await target.update_record(caller, apply_resize)


@router.post("/v1/vms/{name}/abort", response_model_exclude_unset=True)
async def abort_move(target: TargetVM, caller: Scheduler) -> VMOut:
    """Release the capacity reserved for a move or a resize. Idempotent."""
    return await target.update_record(caller, migrations.abort_move)


class StateIn(RequestBody):
    model_config = build_examples_config({"state": "stopped"})

    state: SettableState


@router.put("/v1/vms/{name}/state", response_model_exclude_unset=True)
async def set_vm_state(body: StateIn, target: TargetVM, caller: Scheduler) -> VMOut:
    """Only shelving releases the allocation. To unshelve a VM, place it with `POST /v1/vms`."""
    return await target.update_record(
        caller, lambda transaction, record: claims.set_vm_state(transaction, record, body.state)
    )


class BoundaryIn(RequestBody):
    model_config = build_examples_config({"boundary": "process"})

    boundary: Boundary | None
    """Null clears the explicit boundary, so that the tier's applies."""
    lower: StrictBool = False
    """Required if the change lowers the boundary."""


@router.put("/v1/vms/{name}/boundary", response_model_exclude_unset=True)
def set_vm_boundary(
    body: BoundaryIn, target: TargetVM, service: ServiceDependency, caller: Admin
) -> VMOut:
    """Apply the boundary on the current host. If that host cannot enforce it, plan a repair."""
    with service.store.open_transaction(caller.actor) as transaction:
        record = target.find_record(transaction, caller)
        request_repair_if_needed(
            transaction, updates.set_boundary(transaction, record, body.boundary, lower=body.lower)
        )
        return build_vm_view(transaction.cache.vms[record.id], caller)
