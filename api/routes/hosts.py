"""Routes to declare hosts, read their usage and set maintenance."""

from typing import Annotated, Any

import msgspec
from fastapi import Query, Response
from pydantic import BaseModel, ConfigDict

from corepair.api.entry_fields import EntryFields
from corepair.api.etags import IfMatch, require_etag_match, set_etag
from corepair.api.fields import (
    Name,
    PathName,
    RequestBody,
    build_examples_config,
)
from corepair.api.pagination import Page, Pagination
from corepair.api.routing import Admin, Operator, ServiceDependency, create_router
from corepair.control.inventory import hosts
from corepair.control.inventory.host_aliases import reject_duplicate_hosts
from corepair.control.plans.cordons import activate_host
from corepair.control.service import Service
from corepair.control.settings import OpenStackSettings
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import AgentState, HostRecord, Origin
from corepair.placement.model import BOUNDARIES, Boundary, Host, HostBoundary, HostState
from corepair.placement.validation import (
    HOST_SCHEMA,
)

router = create_router("Hosts and groups")

_HOST_FIELDS = EntryFields(HOST_SCHEMA, {"name"})


@_HOST_FIELDS.extend_model
class HostIn(RequestBody):
    """The keys of a host in a fleet file."""

    model_config = build_examples_config(
        {"cores": 32, "memory_mb": 262144, "boundary": "vm", "rack": "r1"}
    )


class HostUsage(BaseModel):
    vms: int
    cores: int
    cores_offered: int
    vcpus: int
    memory_mb: int
    memory_offered_mb: int
    stranded_threads: int
    overfull: bool


class HostOut(HostIn):
    """Values that the agent measured override declared values."""

    model_config = ConfigDict(extra="ignore", json_schema_extra=None)

    name: str
    origin: Origin
    adopted: bool
    agent: AgentState
    measured: dict[str, Any] | None
    serves: list[Boundary]
    """The boundaries that the host can enforce."""
    cordons: list[int]
    """The ids of the plans that cordon the host."""
    usage: HostUsage
    details: dict[str, Any] | None


def build_host_view(cache: FleetCache, name: str) -> HostOut:
    record, host, load = (
        cache.hosts[name],
        cache.get_host(name),
        cache.cluster_state.occupancy.loads[name],
    )
    capacity = load.capacity
    usage = HostUsage(
        vms=len(cache.vms_by_host[name]),
        cores=load.shared.cores + load.dedicated.cores,
        cores_offered=capacity.shared.cores + capacity.dedicated.cores,
        vcpus=load.shared.threads + load.dedicated.threads,
        memory_mb=load.memory_mb,
        memory_offered_mb=capacity.memory_mb,
        stranded_threads=load.stranded_threads,
        overfull=bool(load.list_exceeded_limits()),
    )
    entry_fields: dict[str, Any] = {key: getattr(host, key) for key in HostIn.model_fields}
    entry_fields["traits"] = sorted(host.traits)
    return HostOut.model_construct(
        **entry_fields,
        name=name,
        origin=record.origin,
        adopted=record.adopted,
        agent=record.agent,
        measured=msgspec.to_builtins(record.measured),
        serves=[boundary for boundary in BOUNDARIES if boundary in capacity.boundaries],
        cordons=list(record.cordons),
        usage=usage,
        details=record.details,
    )


@router.get("/v1/hosts")
def list_hosts(
    service: ServiceDependency,
    caller: Operator,
    page: Pagination,
    state: HostState | None = None,
    boundary: HostBoundary | None = None,
    zone: Name | None = None,
    rack: Name | None = None,
    trait: Name | None = None,
    adopted: bool | None = None,
    agent: AgentState | None = None,
) -> Page[HostOut]:
    def matches_filters(record: HostRecord, host: Host) -> bool:
        return (
            state in (None, host.state)
            and boundary in (None, host.boundary)
            and zone in (None, host.zone)
            and rack in (None, host.rack)
            and (trait is None or trait in host.traits)
            and adopted in (None, record.adopted)
            and agent in (None, record.agent)
        )

    with service.store.open_view() as cache:
        names = (
            name
            for name, record in cache.hosts.items()
            if matches_filters(record, cache.get_host(name))
        )
        return page.paginate_names(names, lambda name: build_host_view(cache, name))


@router.get("/v1/hosts/{name}")
def read_host(
    name: PathName, response: Response, service: ServiceDependency, caller: Operator
) -> HostOut:
    with service.store.open_view() as cache:
        set_etag(response, hosts.get_host_record(cache, name).version)
        return build_host_view(cache, name)


@router.put("/v1/hosts/{name}")
def put_host(
    name: PathName,
    body: HostIn,
    response: Response,
    service: ServiceDependency,
    caller: Admin,
    if_match: IfMatch = None,
) -> HostOut:
    """Create an adopted host, or replace an existing host's declared values."""
    host = Host(name, **_HOST_FIELDS.get_attributes(body))
    with service.store.open_transaction(caller.actor) as transaction:
        previous_record = transaction.cache.hosts.get(name)
        require_etag_match(if_match, previous_record.version if previous_record else None)
        reject_duplicate_hosts(transaction.cache, [name])
        record = hosts.declare_host(transaction, host, "api")
        if record is not previous_record:
            transaction.add_audit_entry("host.save", name, host=host)
        set_etag(response, record.version)
        return build_host_view(transaction.cache, name)


@router.delete("/v1/hosts/{name}", status_code=204)
def delete_host(
    name: PathName,
    service: ServiceDependency,
    caller: Admin,
    with_vms: Annotated[bool, Query(description="Also delete the records of its VMs.")] = False,
    if_match: IfMatch = None,
) -> None:
    """Returns 409 `in_use` while the host has VMs, unless `with_vms` is set."""
    with service.store.open_transaction(caller.actor) as transaction:
        record = hosts.get_host_record(transaction.cache, name)
        require_etag_match(if_match, record.version)
        hosts.delete_host(transaction, record, with_vms=with_vms)


def _set_maintenance(
    service: Service, actor: str, name: str, if_match: str | None, *, is_enabled: bool
) -> HostOut:
    with service.store.open_transaction(actor) as transaction:
        record = hosts.get_host_record(transaction.cache, name)
        require_etag_match(if_match, record.version)
        if is_enabled:
            hosts.set_maintenance(transaction, record, is_enabled)
        else:
            cloud = service.get_settings(OpenStackSettings).openstack_cloud
            activate_host(transaction, record, has_cloud=bool(cloud))
        return build_host_view(transaction.cache, name)


@router.put("/v1/hosts/{name}/maintenance")
def start_maintenance(
    name: PathName, service: ServiceDependency, caller: Admin, if_match: IfMatch = None
) -> HostOut:
    """Exclude the host from placement. Its VMs stay until a drain migrates them."""
    return _set_maintenance(service, caller.actor, name, if_match, is_enabled=True)


@router.delete("/v1/hosts/{name}/maintenance")
def end_maintenance(
    name: PathName, service: ServiceDependency, caller: Admin, if_match: IfMatch = None
) -> HostOut:
    """Also removes the cordons of plans, except those that OpenStack is still executing."""
    return _set_maintenance(service, caller.actor, name, if_match, is_enabled=False)
