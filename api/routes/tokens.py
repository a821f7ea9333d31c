"""Issuing and revoking tokens."""

from datetime import datetime, timedelta
from typing import Annotated

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import select

from corepair.api.auth import RequestAuthenticator
from corepair.api.fields import Name, PathName, RequestBody, Time, build_examples_config
from corepair.api.pagination import Page, Pagination, apply_filters
from corepair.api.routing import ROLES, Admin, ServiceDependency, allow_roles, create_router
from corepair.control.auth.tokens import Principal, confirm_tokens, issue_token, revoke_token
from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.core import tokens
from corepair.control.settings import Role
from corepair.placement.errors import InputError

router = create_router("Tokens")

MAX_CONFIRMED_IDS = 10_000


class TokenIn(RequestBody):
    model_config = build_examples_config(
        {"name": "portal", "role": "tenant", "tenant": "acme", "expires_in_seconds": 86400}
    )

    role: Role
    name: Name | None = None
    """A label. Defaults to the token's tenant, host or role."""
    tenant: Name | None = None
    """Required for the role `tenant`."""
    host: Name | None = None
    """Required for the role `agent`."""
    expires_at: Time | None = None
    expires_in_seconds: Annotated[float, Field(strict=True, gt=0, le=10**10)] | None = None


class TokenOut(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    name: str
    role: Role
    tenant: str | None
    host: str | None
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    suspended_at: datetime | None


class IssuedToken(TokenOut):
    token: str


@router.post("/v1/tokens", status_code=201)
def create_token(
    body: TokenIn, response: Response, service: ServiceDependency, caller: Admin
) -> IssuedToken:
    """Issue a token. Its secret appears only in this response."""
    expires_at = body.expires_at
    if body.expires_in_seconds is not None:
        if expires_at is not None:
            raise InputError("give expires_at or expires_in_seconds, not both")
        expires_at = get_utc_now() + timedelta(seconds=body.expires_in_seconds)
    elif expires_at is not None and expires_at <= get_utc_now():
        raise InputError("expires_at is in the past")
    with service.database.write() as connection:
        row, secret = issue_token(
            connection,
            caller.actor,
            body.name or body.tenant or body.host or body.role,
            body.role,
            tenant=body.tenant,
            host=body.host,
            expires_at=expires_at,
        )
    response.headers["Cache-Control"] = "no-store"
    return IssuedToken(**dict(TokenOut.model_validate(row)), token=secret)


@router.get("/v1/tokens")
def list_tokens(
    service: ServiceDependency,
    caller: Admin,
    page: Pagination,
    role: Role | None = None,
    tenant: Name | None = None,
    host: Name | None = None,
) -> Page[TokenOut]:
    query = apply_filters(select(tokens), role=role, tenant=tenant, host=host)
    with service.database.read() as connection:
        return page.paginate_rows(connection, query, tokens.c.id, TokenOut.model_validate)


@router.delete("/v1/tokens/{id}", status_code=204)
def delete_token(id: PathName, service: ServiceDependency, caller: Admin) -> None:
    """Revoke the token. Other processes reject it within a second."""
    with service.database.write() as connection:
        revoke_token(connection, caller.actor, id)
    service.get_singleton(RequestAuthenticator).evict_token(id)


class TokenConfirmationIn(RequestBody):
    model_config = build_examples_config({"ids": None, "role": "agent"})

    ids: Annotated[list[Name], Field(max_length=MAX_CONFIRMED_IDS)] | None
    """Null means every suspended token."""
    role: Role | None = None
    """Only tokens with this role."""


class TokenConfirmationOut(BaseModel):
    confirmed: list[str]


@router.post("/v1/token-confirmations")
def confirm_suspended_tokens(
    body: TokenConfirmationIn, service: ServiceDependency, caller: Admin
) -> TokenConfirmationOut:
    """Reactivate tokens that a restore suspended. Idempotent."""
    with service.database.write() as connection:
        confirmed = confirm_tokens(connection, caller.actor, body.ids, body.role)
    return TokenConfirmationOut(confirmed=confirmed)


@router.get("/v1/whoami")
async def read_caller(caller: Annotated[Principal, allow_roles(*ROLES)]) -> Principal:
    return caller
