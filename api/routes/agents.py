"""Operator routes for node agents: enrolment, adoption, policy confirmation and posture."""

from datetime import datetime
from typing import Annotated, Any

import msgspec
from fastapi import Query, Response
from pydantic import BaseModel, Field
from sqlalchemy import Row, select

from corepair.api.auth import RequestAuthenticator
from corepair.api.fields import Name, PathName, RequestBody, StrictBool, build_examples_config
from corepair.api.pagination import Page, Pagination
from corepair.api.routing import Admin, Operator, ServiceDependency, create_router
from corepair.control.agents import acceptances, adoption, enrolment
from corepair.control.agents.policy import confirm_policy
from corepair.control.agents.posture import (
    FleetPosture,
    HostPosture,
    build_fleet_posture,
    build_host_posture,
)
from corepair.control.agents.repository import AgentRecord, decode_agent_row, find_agent_row
from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.agents import agents, enrolments
from corepair.control.errors import build_not_found_error
from corepair.placement.validation import MAX_HOSTS

router = create_router("Agents")

MAX_HOSTS_PER_REQUEST = 1_000
MAX_ENROLMENT_SECONDS = 30 * 86_400


class NewEnrolment(RequestBody):
    model_config = build_examples_config({"hosts": 200, "expires_in_seconds": 3600})
    hosts: int = Field(1, ge=1, le=MAX_HOSTS, strict=True)
    """The number of hosts that may enrol with the token."""
    expires_in_seconds: int = Field(86_400, ge=1, le=MAX_ENROLMENT_SECONDS, strict=True)


class Enrolment(BaseModel):
    id: str
    hosts_left: int
    expires_at: datetime


class IssuedEnrolment(Enrolment):
    token: str


class AdoptionRequest(RequestBody):
    model_config = build_examples_config({"hosts": ["cmp-1"], "dry_run": True})
    hosts: list[Name] = Field(min_length=1, max_length=MAX_HOSTS_PER_REQUEST)
    dry_run: StrictBool = False
    override: StrictBool = False
    """Adopt the hosts even if their previews list refusals."""


class Adoption(BaseModel):
    adopted: bool
    previews: list[adoption.AdoptionPreview]


class ConfirmationRequest(RequestBody):
    model_config = build_examples_config({"hosts": None})
    hosts: list[Name] | None = Field(max_length=MAX_HOSTS)
    """Null selects every agent that awaits confirmation."""


class Confirmation(BaseModel):
    confirmed: list[str]


class FindingSelection(RequestBody):
    model_config = build_examples_config({"finding": "retbleed", "hosts": ["cmp-1"]})
    finding: Name
    """The name of one of the agent's `cpu_findings`."""
    hosts: list[Name] = Field(min_length=1, max_length=MAX_HOSTS_PER_REQUEST)


class AcceptanceRequest(FindingSelection):
    model_config = build_examples_config(
        {"finding": "retbleed", "hosts": ["cmp-1"], "reason": "risk 114"}
    )
    reason: Name


class ChangedHosts(BaseModel):
    changed: list[str]


def _build_enrolment_view(row: Row[Any]) -> Enrolment:
    return Enrolment(id=row.id, hosts_left=row.hosts_left, expires_at=row.expires_at)


@router.post("/v1/enrolments", status_code=201)
def open_enrolment(
    body: NewEnrolment, service: ServiceDependency, caller: Admin
) -> IssuedEnrolment:
    """Issue an enrolment token, which hosts exchange for agent tokens. It is returned only once."""
    with service.database.write() as connection:
        row, secret = enrolment.open_enrolment(
            connection, caller.actor, body.hosts, body.expires_in_seconds
        )
    return IssuedEnrolment(**dict(_build_enrolment_view(row)), token=secret)


@router.get("/v1/enrolments")
def list_enrolments(service: ServiceDependency, page: Pagination, caller: Admin) -> Page[Enrolment]:
    query = select(enrolments).where(enrolments.c.expires_at > get_utc_now())
    with service.database.read() as connection:
        return page.paginate_rows(connection, query, enrolments.c.id, _build_enrolment_view)


@router.delete("/v1/enrolments/{enrolment_id}", status_code=204)
def close_enrolment(enrolment_id: PathName, service: ServiceDependency, caller: Admin) -> None:
    with service.database.write() as connection:
        enrolment.close_enrolment(connection, caller.actor, enrolment_id)


@router.get("/v1/agents")
def list_agents(
    service: ServiceDependency, page: Pagination, caller: Operator
) -> Page[HostPosture]:
    with service.database.read() as connection:
        agent_page: Page[AgentRecord] = page.paginate_rows(
            connection, select(agents), agents.c.host, decode_agent_row
        )
    with service.store.open_view() as cache:
        items = [build_host_posture(cache, agent.host, agent) for agent in agent_page.items]
    return Page(items=items, next=agent_page.next)


@router.get("/v1/agents/{host}")
def read_agent(host: PathName, service: ServiceDependency, caller: Operator) -> HostPosture:
    with service.database.read() as connection:
        row = find_agent_row(connection, host)
    if row is None:
        raise build_not_found_error("agent", host)
    with service.store.open_view() as cache:
        return build_host_posture(cache, host, decode_agent_row(row))


@router.delete("/v1/agents/{host}", status_code=204)
def revoke_agent(
    host: PathName, service: ServiceDependency, caller: Admin, forget: bool = False
) -> None:
    """Revoke a host's tokens. With `forget`, also delete its agent's measurements."""
    for token_id in enrolment.revoke_agent(service, caller.actor, host, forget=forget):
        service.get_singleton(RequestAuthenticator).evict_token(token_id)


@router.post("/v1/policy-confirmations")
def confirm_older_policy(
    body: ConfirmationRequest, service: ServiceDependency, caller: Admin
) -> Confirmation:
    """After a restore, allow agents to apply this database's policy even where it is weaker."""
    with service.database.write() as connection:
        return Confirmation(confirmed=confirm_policy(connection, caller.actor, body.hosts))


@router.post("/v1/finding-acceptances")
def accept_finding(
    body: AcceptanceRequest, service: ServiceDependency, caller: Admin
) -> ChangedHosts:
    """Atomically accept a CPU finding on these hosts, for as long as its status is unchanged."""
    with service.store.open_transaction(caller.actor) as transaction:
        changed = acceptances.accept_finding(transaction, body.finding, body.hosts, body.reason)
    return ChangedHosts(changed=changed)


@router.post("/v1/finding-withdrawals")
def withdraw_acceptance(
    body: FindingSelection, service: ServiceDependency, caller: Admin
) -> ChangedHosts:
    """Atomically withdraw the acceptance of a CPU finding on these hosts. No VM is stopped."""
    with service.store.open_transaction(caller.actor) as transaction:
        changed = acceptances.withdraw_acceptance(transaction, body.finding, body.hosts)
    return ChangedHosts(changed=changed)


@router.post("/v1/adoptions")
def adopt_hosts(body: AdoptionRequest, service: ServiceDependency, caller: Admin) -> Adoption:
    """Atomically enable enforcement on these hosts. A rejection also contains the previews."""
    if body.dry_run:
        with service.database.read() as connection, service.store.open_view() as cache:
            return Adoption(
                adopted=False, previews=adoption.preview_adoption(connection, cache, body.hosts)
            )
    with service.store.open_transaction(caller.actor) as transaction:
        previews = adoption.adopt_hosts(transaction, body.hosts, override=body.override)
    return Adoption(adopted=True, previews=previews)


@router.delete("/v1/hosts/{name}/adoption", status_code=204)
def disown_host(name: PathName, service: ServiceDependency, caller: Admin) -> None:
    """Return the host's agent to observe-only mode. The host's VMs become `unprotected`."""
    with service.store.open_transaction(caller.actor) as transaction:
        adoption.disown_hosts(transaction, [name])


@router.get("/v1/reports/posture", response_model=FleetPosture)
def read_posture(
    service: ServiceDependency,
    caller: Operator,
    max_exposed_vms: Annotated[int, Query(ge=0, le=100_000)] = 100,
) -> Response:
    """Report enforced and exposed VMs, with the start time of each exposure."""
    posture = build_fleet_posture(service, max_exposed_vms)
    return Response(msgspec.json.encode(posture), media_type="application/json")
