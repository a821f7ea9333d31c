"""Routes that node agents call. An agent token is bound to one host and acts only for it."""

import time
from typing import Annotated

import msgspec
from fastapi import Body as JsonBody
from fastapi import Depends, Query, Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict
from starlette.concurrency import run_in_threadpool

from corepair.agents.protocol import (
    MAX_BATCHES_PER_DELIVERY,
    AgentReport,
    HostPolicy,
    SampleDelivery,
)
from corepair.api.fields import Name, RequestBody, build_examples_config
from corepair.api.host_change_notifier import HostChangeNotifier
from corepair.api.routing import PUBLIC, ServiceDependency, allow_roles, create_router
from corepair.control.agents import enrolment
from corepair.control.agents.host_binding import resolve_agent_host
from corepair.control.agents.policy import PolicyResponse, PolicyVersion, issue_policy
from corepair.control.agents.reports import record_report
from corepair.control.auth.tokens import Principal
from corepair.control.billing.ingest import ingest_samples
from corepair.control.db.tables import to_ms
from corepair.placement.errors import InputError

router = create_router("Node agent")

MAX_WAIT_SECONDS = 60
UNCONFIRMED_WAIT_SECONDS = 10
"""A policy confirmation changes no host record, so an agent that awaits one must poll again."""

Agent = Annotated[Principal, allow_roles("agent")]

_EXAMPLE_REPORT = {
    "sent_at": 1798761600,
    "host": {
        "cores": 32,
        "threads_per_core": 2,
        "single_cores": 0,
        "memory_mb": 262144,
        "boundary": "vm",
        "smt_leaks": False,
        "mitigated": True,
        "core_scheduling": "available",
    },
    "vms": [{"name": "web", "isolation": "unprotected", "since": 1798761000, "vcpus": 2}],
}
_EXAMPLE_SAMPLE = {"vm": "web", "start": 1798761300, "end": 1798761600, "isolation": "unprotected"}
_EXAMPLE_DELIVERY = {
    "sent_at": 1798761600,
    "batches": [{"stream": "5f2c9a1e", "sequence": 1, "samples": [_EXAMPLE_SAMPLE]}],
}


def _build_strict_validator(payload_type: type) -> BeforeValidator:
    """Validate with msgspec: for a plain dataclass, pydantic coerces 0 to false and false to a
    time.
    """

    def convert_body(body: object) -> object:
        try:
            return msgspec.convert(body, payload_type)
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(convert_body)


class EnrolmentRequest(RequestBody):
    model_config = ConfigDict(extra="ignore") | build_examples_config({"host": "cmp-1"})
    host: Name


class HostToken(BaseModel):
    host: str
    token: str


class Stored(BaseModel):
    samples: int


def _authenticate_enrolment_token(request: Request, service: ServiceDependency) -> str:
    secret = request.headers.get("authorization", "").partition(" ")[2].strip()
    enrolment.check_enrolment(service, secret)
    return secret


@router.post("/v1/agent/enrolment", status_code=201, dependencies=[PUBLIC])
def enrol_agent(
    body: EnrolmentRequest,
    service: ServiceDependency,
    secret: Annotated[str, Depends(_authenticate_enrolment_token)],
) -> HostToken:
    """Exchange an enrolment token, sent as the bearer token, for an agent token bound to `host`."""
    host, token = enrolment.enrol_agent(service, secret, body.host)
    return HostToken(host=host, token=token)


@router.post("/v1/agent/tokens", status_code=201)
def issue_next_agent_token(service: ServiceDependency, caller: Agent) -> HostToken:
    """Step 1 of a token rotation: issue a new token. The current token stays valid."""
    host = resolve_agent_host(service, caller)
    return HostToken(host=host, token=enrolment.issue_next_token(service, caller, host))


@router.delete("/v1/agent/tokens", status_code=204)
def retire_other_agent_tokens(service: ServiceDependency, caller: Agent) -> None:
    """Step 2, with the new token: the host's other tokens expire after the overlap period."""
    enrolment.expire_other_tokens(service, caller, resolve_agent_host(service, caller))


@router.get(
    "/v1/agent/policy", response_model=HostPolicy, responses={204: {"description": "No change"}}
)
async def read_agent_policy(
    service: ServiceDependency,
    caller: Agent,
    lineage: Annotated[Name | None, Query()] = None,
    serial: Annotated[int, Query(ge=0, le=2**53)] = 0,
    tag: Annotated[str, Query(max_length=100)] = "",
    wait_s: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)] = 0,
) -> HostPolicy | Response:
    """Long-poll for the host's policy: return it once its tag differs from `tag`."""
    cached_version = PolicyVersion(lineage, serial) if lineage else None

    def get_offer(waited: bool) -> tuple[str, PolicyResponse]:
        host = resolve_agent_host(service, caller)
        return host, issue_policy(service, host, cached_version, waited=waited)

    deadline, waited = time.monotonic() + wait_s, False
    while True:
        host, offer = await run_in_threadpool(get_offer, waited)
        if offer.policy.tag != tag:
            return offer.policy
        timeout_seconds, waited = deadline - time.monotonic(), True
        if offer.unconfirmed:
            timeout_seconds = min(timeout_seconds, UNCONFIRMED_WAIT_SECONDS)
        if timeout_seconds <= 0 or not await service.get_singleton(
            HostChangeNotifier
        ).wait_for_change(host, offer.host_revision, timeout_seconds):
            return Response(status_code=204)


@router.post("/v1/agent/report", status_code=204)
def send_agent_report(
    report: Annotated[
        AgentReport, _build_strict_validator(AgentReport), JsonBody(examples=[_EXAMPLE_REPORT])
    ],
    service: ServiceDependency,
    caller: Agent,
) -> None:
    """Record the host's measured topology and the isolation status of each of its VMs."""
    record_report(service, resolve_agent_host(service, caller), report)


@router.post("/v1/agent/samples")
def send_agent_samples(
    delivery: Annotated[
        SampleDelivery,
        _build_strict_validator(SampleDelivery),
        JsonBody(examples=[_EXAMPLE_DELIVERY]),
    ],
    service: ServiceDependency,
    caller: Agent,
) -> Stored:
    """Store usage samples. A duplicate batch is acknowledged and not stored again."""
    if len(delivery.batches) > MAX_BATCHES_PER_DELIVERY:
        raise InputError(f"a delivery holds at most {MAX_BATCHES_PER_DELIVERY} batches")
    host, now_ms = resolve_agent_host(service, caller), to_ms(service.store.clock())
    with service.database.write() as connection:
        return Stored(samples=ingest_samples(connection, host, delivery, now_ms))
