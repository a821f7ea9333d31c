"""Routes for the Nova filter, and for operators to inspect and trigger the sync."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from corepair.agents.nova.protocol import (
    DECISIONS_PATH,
    POLICY_PATH,
    GroupPolicy,
    SchedulingRequest,
    SchedulingResponse,
    ServerGroup,
    encode_policy,
)
from corepair.api.fields import Name, RequestBody, StrictBool, build_examples_config
from corepair.api.pagination import Page, Pagination
from corepair.api.routes.jobs import JobOut, build_job_view
from corepair.api.routing import (
    Admin,
    GuardedRoute,
    Operator,
    ServiceDependency,
    commit_transaction,
    create_router,
)
from corepair.api.tenancy import Scheduler
from corepair.api.vm_schemas import MemoryMb, Vcpus
from corepair.control.errors import Problem
from corepair.control.jobs.queue import submit_job
from corepair.control.openstack.connection import get_cloud_name
from corepair.control.openstack.diagnostics.status import (
    AggregateHosts,
    CloudStatus,
    FilterHeartbeatRecorder,
    get_cloud_status,
    group_hosts_by_aggregate,
)
from corepair.control.openstack.scheduling.completed_moves import (
    LOOKUP_TIMEOUT_SECONDS,
    read_moving_server,
)
from corepair.control.openstack.scheduling.decisions import schedule_server
from corepair.control.openstack.scheduling.filter_auth import FilterAuthRecorder
from corepair.control.openstack.scheduling.filter_policy import build_filter_policy
from corepair.placement.model import Boundary
from corepair.placement.validation import MAX_HOSTS, MAX_NAME_LENGTH, MAX_VMS


class OpenStackRoute(GuardedRoute):
    """Records a rejected token on the two routes that the Nova filter calls.

    A filter with an invalid token has no identity, so its `User-Agent` distinguishes it from
    scanners and probes.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_filter_request(request: Request) -> Response:
            try:
                return await handle(request)
            except Problem as problem:
                is_filter = request.headers.get("user-agent", "").startswith("corepair/")
                if is_filter and problem.code in ("unauthenticated", "forbidden"):
                    recorder = request.app.state.service.get_singleton(FilterAuthRecorder)
                    address = request.client.host if request.client else ""
                    await run_in_threadpool(recorder.record_failure, address, problem.detail)
                raise

        return handle_filter_request if self.path in (DECISIONS_PATH, POLICY_PATH) else handle


router = create_router("OpenStack")
router.route_class = OpenStackRoute

MAX_CELLS = 1_000
PositiveCount = Annotated[int, Field(ge=1, le=MAX_VMS, strict=True)]
# These are only looked up and never stored, so per-name validation is skipped for speed.
NovaHosts = Annotated[
    list[Annotated[str, Field(max_length=MAX_NAME_LENGTH)]], Field(max_length=MAX_HOSTS)
]


class ServerGroupIn(RequestBody):
    model_config = ConfigDict(extra="ignore")

    id: Name
    policy: GroupPolicy
    max_per_host: PositiveCount = 1


class SchedulingRequestIn(RequestBody):
    """Unknown keys are ignored, so that the plugin may be newer than the service."""

    model_config = ConfigDict(extra="ignore") | build_examples_config(
        {
            "server": "0b5f6a1e-6c1d-4f4e-9a53-3d2f1c7e8a90",
            "project": "acme",
            "vcpus": 2,
            "memory_mb": 4096,
            "candidates": {"cell1": ["cmp-1", "cmp-2"]},
        }
    )

    server: Name
    project: Name
    vcpus: Vcpus
    memory_mb: MemoryMb
    candidates: Annotated[dict[Name, NovaHosts], Field(max_length=MAX_CELLS)]
    """The hosts of each cell that passed Nova's own filters."""
    flavor: Name | None = None
    boundary: Boundary | None = None
    dedicated: StrictBool = False
    emulator_thread: StrictBool = False
    group: ServerGroupIn | None = None
    exists: StrictBool = False
    avoid: NovaHosts = Field([])
    servers: PositiveCount = 1
    limit: PositiveCount = 1
    live_migratable: StrictBool = True
    evacuable: StrictBool = True


class SyncIn(RequestBody):
    model_config = build_examples_config({"full": True})

    full: StrictBool = True
    """False requests an incremental sync."""


@router.post(DECISIONS_PATH)
async def decide_for_nova(
    body: SchedulingRequestIn, service: ServiceDependency, caller: Scheduler
) -> SchedulingResponse:
    """Select one of Nova's candidates and reserve it. A rejection has a reason and no hosts."""
    request_fields: dict[str, Any] = dict(body)
    request_fields["group"] = body.group and ServerGroup(**dict(body.group))
    request = SchedulingRequest(**request_fields)
    server = None
    if request.exists:
        with suppress(TimeoutError):
            lookup = asyncio.to_thread(read_moving_server, service, request)
            server = await asyncio.wait_for(lookup, LOOKUP_TIMEOUT_SECONDS)

    return await commit_transaction(
        service, caller, lambda transaction: schedule_server(transaction, request, server)
    )


@router.get(POLICY_PATH)
def read_nova_policy(service: ServiceDependency, caller: Operator) -> dict[str, Any]:
    """The policy that the filter caches for its fallback. Unavailable directly after a restore."""
    with service.store.open_view() as cache:
        policy = build_filter_policy(cache)
    if caller.role != "reader":
        service.get_singleton(FilterHeartbeatRecorder).record_heartbeat()
    return encode_policy(policy)


@router.get("/v1/openstack/status")
def read_cloud_status(service: ServiceDependency, caller: Operator) -> CloudStatus:
    return get_cloud_status(service)


@router.get("/v1/openstack/aggregates")
def list_aggregates(
    service: ServiceDependency, caller: Operator, page: Pagination
) -> Page[AggregateHosts]:
    """List Nova's aggregates, with host names in the form that POST /v1/adoptions accepts."""
    with service.store.open_view() as cache:
        aggregates = group_hosts_by_aggregate(cache)
    return page.paginate_names(aggregates, aggregates.__getitem__)


@router.post("/v1/openstack/syncs", status_code=202)
def submit_cloud_sync(
    service: ServiceDependency, caller: Admin, body: SyncIn | None = None
) -> JobOut:
    """Queue a sync with Nova. The job's result lists the changes."""
    get_cloud_name(service)
    parameters = (body or SyncIn()).model_dump()
    return build_job_view(submit_job(service, "openstack_sync", parameters, caller.actor))
