"""Routes for isolation tiers."""

from decimal import Decimal
from typing import Annotated

from fastapi import Response
from pydantic import BaseModel, Field

from corepair.api.entry_fields import EntryFields
from corepair.api.etags import IfMatch, require_etag_match, set_etag
from corepair.api.fields import (
    PathName,
    RequestBody,
    StrictBool,
    build_examples_config,
)
from corepair.api.pagination import Page, Pagination
from corepair.api.routing import Admin, Operator, ServiceDependency, create_router
from corepair.api.tenancy import Viewer
from corepair.control.auth.tokens import Principal
from corepair.control.errors import build_not_found_error
from corepair.control.jobs.repair_requests import request_repair_if_needed
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import TierRecord, replace
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.impact import BoundaryImpact, compute_boundary_impact
from corepair.control.tiers.updates import list_selectable_tiers, preview_tier_update, save_tier
from corepair.placement.model import BUILT_IN_TIERS, Boundary, Tier
from corepair.placement.validation import TIER_SCHEMA

router = create_router("Tiers and tenants")

_TIER_FIELDS = EntryFields(TIER_SCHEMA, {"name"})


@_TIER_FIELDS.extend_model
class TierIn(RequestBody):
    model_config = build_examples_config(
        {"boundary": "vm", "price": "0.031", "upgrades": ["process"]}
    )

    upgrades: Annotated[list[Boundary], Field(max_length=3)] | None = None
    """The stronger boundaries that its tenants may request. Defaults to all of them."""
    public: StrictBool = False
    """Whether every tenant may select this tier."""
    retired: StrictBool = False
    description: Annotated[str, Field(max_length=2000, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")] = ""
    lower_vms: StrictBool = False
    """Also lower existing VMs to a weaker boundary, except those with an explicit boundary."""

    def to_record(self, name: str) -> TierRecord:
        tier = Tier(name, **_TIER_FIELDS.get_attributes(self))
        upgrades = None if self.upgrades is None else tuple(self.upgrades)
        return TierRecord(tier, upgrades, self.public, self.retired, self.description)


class TierOut(BaseModel):
    name: str
    boundary: Boundary
    traits: list[str]
    paired: bool
    price: Decimal | None
    upgrades: list[Boundary]
    public: bool
    retired: bool
    description: str
    built_in: bool
    default: bool


class SavedTier(TierOut):
    effect: BoundaryImpact
    repair_job: int | None


def build_tier_view(cache: FleetCache, record: TierRecord) -> TierOut:
    return TierOut(
        name=record.name,
        boundary=record.tier.boundary,
        traits=sorted(record.tier.traits),
        paired=record.tier.paired,
        price=record.tier.price,
        upgrades=list(record.stronger_boundaries),
        public=record.public,
        retired=record.retired,
        description=record.description,
        built_in=record.name in BUILT_IN_TIERS,
        default=record.name == cache.default_tier,
    )


def _get_visible_tiers(cache: FleetCache, caller: Principal) -> dict[str, TierRecord]:
    if caller.tenant is None:
        return cache.tiers
    return {
        record.name: record
        for record in (
            cache.get_tenant_tier(caller.tenant),
            *list_selectable_tiers(cache, caller.tenant),
        )
    }


def _get_visible_tier(cache: FleetCache, caller: Principal, name: str) -> TierRecord:
    if (record := _get_visible_tiers(cache, caller).get(name)) is None:
        raise build_not_found_error("tier", name)
    return record


@router.get("/v1/tiers")
def list_tiers(
    service: ServiceDependency, caller: Viewer, page: Pagination, retired: bool | None = None
) -> Page[TierOut]:
    """A tenant token gets only its own tier and those offered to it."""
    with service.store.open_view() as cache:
        names = [
            record.name
            for record in _get_visible_tiers(cache, caller).values()
            if retired in (None, record.retired)
        ]
        return page.paginate_names(names, lambda name: build_tier_view(cache, cache.tiers[name]))


@router.get("/v1/tiers/{name}")
def read_tier(
    name: PathName, response: Response, service: ServiceDependency, caller: Viewer
) -> TierOut:
    with service.store.open_view() as cache:
        record = _get_visible_tier(cache, caller, name)
        set_etag(response, record.version)
        return build_tier_view(cache, record)


@router.put("/v1/tiers/{name}")
def put_tier(
    name: PathName,
    body: TierIn,
    response: Response,
    service: ServiceDependency,
    caller: Admin,
    if_match: IfMatch = None,
) -> SavedTier:
    """Create or replace a tier, and raise its tenants' VMs to it immediately.

    If VMs must migrate as a result, `repair_job` plans that.
    """
    with service.store.open_transaction(caller.actor) as transaction:
        cache = transaction.cache
        require_etag_match(if_match, cache.tiers[name].version if name in cache.tiers else None)
        saved = update_tier(transaction, name, body)
        set_etag(response, cache.tiers[name].version)
        return saved


def update_tier(transaction: FleetTransaction, name: str, body: TierIn) -> SavedTier:
    impact = save_tier(transaction, body.to_record(name), lower=body.lower_vms)
    view = build_tier_view(transaction.cache, transaction.cache.tiers[name])
    return SavedTier(
        **dict(view), effect=impact, repair_job=request_repair_if_needed(transaction, impact)
    )


@router.post("/v1/tiers/{name}/preview")
def preview_tier(
    name: PathName, body: TierIn, service: ServiceDependency, caller: Operator
) -> BoundaryImpact:
    """Preview the same `PUT`: added cores, overfull hosts and VMs that must migrate."""
    with service.store.open_view() as cache:
        return compute_boundary_impact(
            cache, preview_tier_update(cache, body.to_record(name), body.lower_vms)
        )


@router.delete("/v1/tiers/{name}")
def retire_tier(
    name: PathName, service: ServiceDependency, caller: Admin, if_match: IfMatch = None
) -> TierOut:
    """Block new assignments to the tier. Existing assignments and its history remain."""
    with service.store.open_transaction(caller.actor) as transaction:
        record = _get_visible_tier(transaction.cache, caller, name)
        require_etag_match(if_match, record.version)
        save_tier(transaction, replace(record, retired=True))
        return build_tier_view(transaction.cache, transaction.cache.tiers[name])
