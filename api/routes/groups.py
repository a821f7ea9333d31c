"""Affinity and anti-affinity groups."""

from dataclasses import asdict

from fastapi import Response
from pydantic import BaseModel

from corepair.api.entry_fields import EntryFields
from corepair.api.etags import IfMatch, require_etag_match, set_etag
from corepair.api.fields import Name, PathName, RequestBody, build_examples_config
from corepair.api.pagination import Page, Pagination
from corepair.api.routing import ServiceDependency, create_router
from corepair.api.tenancy import Scheduler, TenantQuery, Viewer, resolve_tenant
from corepair.control.auth.tokens import Principal
from corepair.control.errors import build_not_found_error
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import GroupRecord
from corepair.placement.model import Group, Policy, Scope
from corepair.placement.validation import GROUP_SCHEMA, validate_group

router = create_router("Hosts and groups")

_GROUP_FIELDS = EntryFields(GROUP_SCHEMA, {"name"})


@_GROUP_FIELDS.extend_model
class GroupIn(RequestBody):
    model_config = build_examples_config({"policy": "anti-affinity", "scope": "rack"})

    tenant: Name | None = None
    """The tenant whose tokens may read the group and add VMs to it."""


class GroupOut(BaseModel):
    name: str
    policy: Policy
    scope: Scope
    max_per_scope: int
    soft: bool
    tenant: str | None


def _build_group_view(record: GroupRecord) -> GroupOut:
    return GroupOut(**asdict(record.group), tenant=record.tenant)


def _get_visible_group(cache: FleetCache, caller: Principal, name: str) -> GroupRecord:
    record = cache.groups.get(name)
    if record is None or caller.tenant not in (None, record.tenant):
        raise build_not_found_error("group", name)
    return record


@router.get("/v1/groups")
def list_groups(
    service: ServiceDependency, caller: Viewer, page: Pagination, tenant: TenantQuery = None
) -> Page[GroupOut]:
    tenant = resolve_tenant(caller, tenant)
    with service.store.open_view() as cache:
        names = (name for name, record in cache.groups.items() if tenant in (None, record.tenant))
        return page.paginate_names(names, lambda name: _build_group_view(cache.groups[name]))


@router.get("/v1/groups/{name}")
def read_group(
    name: PathName, response: Response, service: ServiceDependency, caller: Viewer
) -> GroupOut:
    with service.store.open_view() as cache:
        record = _get_visible_group(cache, caller, name)
    set_etag(response, record.version)
    return _build_group_view(record)


@router.put("/v1/groups/{name}")
def put_group(
    name: PathName,
    body: GroupIn,
    response: Response,
    service: ServiceDependency,
    caller: Scheduler,
    if_match: IfMatch = None,
) -> GroupOut:
    """Create or replace a group. Members that violate a new policy appear in `/v1/violations`.

    They are not migrated.
    """
    group = Group(name, **_GROUP_FIELDS.get_attributes(body))
    validate_group(group)
    with service.store.open_transaction(caller.actor) as transaction:
        previous_record = transaction.cache.groups.get(name)
        require_etag_match(if_match, previous_record.version if previous_record else None)
        record = transaction.put_group(
            GroupRecord(group, body.tenant, previous_record.origin if previous_record else "api")
        )
        if record is not previous_record:
            transaction.add_audit_entry("group.save", name, group=group, tenant=body.tenant)
    set_etag(response, record.version)
    return _build_group_view(record)


@router.delete("/v1/groups/{name}", status_code=204)
def delete_group(
    name: PathName, service: ServiceDependency, caller: Scheduler, if_match: IfMatch = None
) -> None:
    """Returns 409 `in_use` while the group has members."""
    with service.store.open_transaction(caller.actor) as transaction:
        require_etag_match(if_match, _get_visible_group(transaction.cache, caller, name).version)
        transaction.remove_group(name)
        transaction.add_audit_entry("group.delete", name)
