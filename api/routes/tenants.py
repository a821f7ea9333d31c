"""Routes for tenants and their tier assignments."""

from typing import Annotated

from fastapi import Response
from pydantic import BaseModel, ConfigDict

from corepair.api.auth import RequestAuthenticator
from corepair.api.etags import IfMatch, require_etag_match, set_etag
from corepair.api.fields import (
    Labels,
    Name,
    PathName,
    RequestBody,
    StrictBool,
    build_examples_config,
)
from corepair.api.pagination import Page, Pagination
from corepair.api.routing import Operator, ServiceDependency, allow_roles, create_router
from corepair.api.tenancy import Viewer, resolve_tenant
from corepair.control.auth.tokens import Principal
from corepair.control.errors import Problem
from corepair.control.jobs.repair_requests import request_repair_if_needed
from corepair.control.service import Service
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import TenantRecord
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.impact import BoundaryImpact, compute_boundary_impact
from corepair.control.tiers.updates import (
    list_selectable_tiers,
    preview_tenant_update,
    require_boundaries_offered,
    save_tenant,
)
from corepair.placement.model import Boundary

router = create_router("Tiers and tenants")


class TenantIn(RequestBody):
    model_config = build_examples_config(
        {"tier": "tenant"}, {"tier": "vm", "offered": ["vm", "process"]}
    )

    tier: Name | None
    """Null clears the assignment, so that the default tier applies."""
    offered: Labels | None = None
    """Non-public tiers that the tenant may select. Unchanged if omitted."""
    lower_vms: StrictBool = False
    """Also lower existing VMs to a weaker boundary, except those with an explicit boundary."""

    def to_record(self, previous_record: TenantRecord) -> TenantRecord:
        offered = (
            previous_record.offered if self.offered is None else tuple(sorted(set(self.offered)))
        )
        return TenantRecord(previous_record.name, self.tier, offered)


class TenantOut(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    name: str
    tier: str
    on_default_tier: bool
    """True if no tier is assigned."""
    boundary: Boundary
    upgrades: list[Boundary]
    choices: list[str]
    """The tiers that the tenant may select."""
    offered: list[str]
    vms: int
    vcpus: int


class SavedTenant(TenantOut):
    effect: BoundaryImpact | None
    """Null for a tenant token."""
    repair_job: int | None


def _get_tenant_record(cache: FleetCache, name: str) -> TenantRecord:
    return cache.tenants.get(name) or TenantRecord(name)


def build_tenant_view(cache: FleetCache, name: str) -> TenantOut:
    record, tier, vms = (
        _get_tenant_record(cache, name),
        cache.get_tenant_tier(name),
        cache.vms_by_tenant.get(name, {}),
    )
    return TenantOut(
        name=name,
        tier=tier.name,
        on_default_tier=record.tier is None,
        boundary=tier.tier.boundary,
        upgrades=list(tier.stronger_boundaries),
        choices=sorted(choice.name for choice in list_selectable_tiers(cache, name)),
        offered=list(record.offered),
        vms=len(vms),
        vcpus=sum(vm.spec.vcpus for vm in vms.values()),
    )


@router.get("/v1/tenants")
def list_tenants(
    service: ServiceDependency, caller: Viewer, page: Pagination, tier: Name | None = None
) -> Page[TenantOut]:
    """List tenants that have a VM or an assigned tier. A tenant token gets only its own."""
    with service.store.open_view() as cache:
        names = (
            {caller.tenant} if caller.tenant else cache.tenants.keys() | cache.vms_by_tenant.keys()
        )
        matching_names = (
            name for name in names if tier in (None, cache.get_tenant_tier(name).name)
        )
        return page.paginate_names(matching_names, lambda name: build_tenant_view(cache, name))


@router.get("/v1/tenants/{name}")
def read_tenant(
    name: PathName, response: Response, service: ServiceDependency, caller: Viewer
) -> TenantOut:
    """Every name is a valid tenant: an unknown one has the default tier."""
    resolve_tenant(caller, name)
    with service.store.open_view() as cache:
        set_etag(response, _get_tenant_record(cache, name).version)
        return build_tenant_view(cache, name)


@router.put("/v1/tenants/{name}")
def put_tenant(
    name: PathName,
    body: TenantIn,
    response: Response,
    service: ServiceDependency,
    caller: Annotated[Principal, allow_roles("admin", "tenant")],
    if_match: IfMatch = None,
) -> SavedTenant:
    """Assign a tier to a tenant, and raise its VMs to that tier immediately.

    If VMs must migrate as a result, `repair_job` plans that. A tenant token may select only among
    its `choices`.
    """
    with service.store.open_transaction(caller.actor) as transaction:
        saved = update_tenant(transaction, name, body, service, caller, if_match)
        set_etag(response, transaction.cache.tenants[name].version)
        return saved


def update_tenant(
    transaction: FleetTransaction,
    name: str,
    body: TenantIn,
    service: Service,
    caller: Principal,
    if_match: str | None,
) -> SavedTenant:
    resolve_tenant(caller, name)
    cache, previous_record = transaction.cache, _get_tenant_record(transaction.cache, name)
    if caller.tenant is not None:
        allowed = {
            previous_record.tier,
            *(choice.name for choice in list_selectable_tiers(cache, name)),
        }
        if body.offered is not None or body.tier not in allowed:
            raise Problem("forbidden", "a tenant may only pick one of the tiers offered to it")
    require_etag_match(if_match, previous_record.version)
    service.get_singleton(RequestAuthenticator).charge_vms_to_rate_limit(
        caller, len(cache.vms_by_tenant.get(name, ()))
    )
    impact = save_tenant(transaction, body.to_record(previous_record), lower=body.lower_vms)
    if caller.tenant is not None and body.tier != previous_record.tier:
        require_boundaries_offered(cache, name)
    repair_job = request_repair_if_needed(transaction, impact)
    if caller.tenant is not None:
        return SavedTenant(**dict(build_tenant_view(cache, name)), effect=None, repair_job=None)
    return SavedTenant(**dict(build_tenant_view(cache, name)), effect=impact, repair_job=repair_job)


@router.post("/v1/tenants/{name}/preview")
def preview_tenant(
    name: PathName, body: TenantIn, service: ServiceDependency, caller: Operator
) -> BoundaryImpact:
    """Preview the same `PUT`: added cores, overfull hosts and VMs that must migrate."""
    with service.store.open_view() as cache:
        record = body.to_record(_get_tenant_record(cache, name))
        return compute_boundary_impact(cache, preview_tenant_update(cache, record, body.lower_vms))
