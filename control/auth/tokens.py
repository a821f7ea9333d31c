"""Bearer tokens. Only their digests are stored."""

import hashlib
import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from corepair.control.db.database import split_into_chunks
from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.core import fleet_state, tokens
from corepair.control.errors import Problem, build_not_found_error
from corepair.control.service import Service
from corepair.control.settings import Role, Settings
from corepair.control.state.audit import write_audit_entry
from corepair.placement.errors import InputError

log = logging.getLogger(__name__)

TOKEN_PREFIX = "cpt_"
FIRST_ADMIN_TOKEN_NAME = "first-admin"

_BY_DIGEST = select(tokens).where(tokens.c.digest == bindparam("digest"))


@dataclass(frozen=True, slots=True)
class Principal:
    """An authenticated caller. An agent is bound to one host, and a tenant to one tenant."""

    actor: str
    """Its name in the audit log."""
    role: Role
    tenant: str | None = None
    host: str | None = None
    token_id: str | None = None
    expires_at: datetime | None = None


def compute_digest(secret: str) -> str:
    """Issued tokens hold 256 random bits, so a fast hash with no salt is enough."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


def issue_token(
    connection: Connection,
    actor: str,
    name: str,
    role: Role,
    *,
    tenant: str | None = None,
    host: str | None = None,
    expires_at: datetime | None = None,
    secret: str | None = None,
) -> tuple[Row[Any], str]:
    """Returns the token's row and its secret, which cannot be retrieved later."""
    for key, value, bound_role in (("tenant", tenant, "tenant"), ("host", host, "agent")):
        if (value is None) == (role == bound_role):
            raise InputError(f"a token names a {key} if, and only if, its role is {bound_role}")
    secret = secret or TOKEN_PREFIX + secrets.token_urlsafe(32)
    attributes = {
        "name": name,
        "role": role,
        "tenant": tenant,
        "host": host,
        "expires_at": expires_at,
    }
    identity = {
        "id": secrets.token_hex(8),
        "digest": compute_digest(secret),
        "created_at": get_utc_now(),
    }
    row = connection.execute(tokens.insert().returning(tokens), attributes | identity).one()
    write_audit_entry(connection, actor, "token.issue", row.id, **attributes)
    return row, secret


def revoke_token(connection: Connection, actor: str, token_id: str) -> None:
    """Idempotent. A process that has the token cached accepts it for `token_cache_seconds` more."""
    row = connection.execute(select(tokens).where(tokens.c.id == token_id)).first()
    if row is None:
        raise build_not_found_error("token", token_id)
    if row.revoked_at is None:
        connection.execute(
            tokens.update().where(tokens.c.id == token_id).values(revoked_at=get_utc_now())
        )
        write_audit_entry(connection, actor, "token.revoke", token_id, name=row.name)


def suspend_tokens(connection: Connection, actor: str) -> None:
    """After a restore, which undoes the revocations that were made since the backup."""
    is_active = tokens.c.revoked_at.is_(None) & tokens.c.suspended_at.is_(None)
    result = connection.execute(tokens.update().where(is_active).values(suspended_at=get_utc_now()))
    if result.rowcount:
        write_audit_entry(connection, actor, "token.suspend", "tokens", token_count=result.rowcount)


def confirm_tokens(
    connection: Connection, actor: str, token_ids: Sequence[str] | None, role: Role | None = None
) -> list[str]:
    """End the suspension of `token_ids`, or with None of all tokens, and return their ids.

    `role` narrows either. A token that is not suspended is skipped; a revoked one is an error.
    """
    update = tokens.update().values(suspended_at=None).returning(tokens.c.id, tokens.c.name)
    update = update.where(tokens.c.suspended_at.is_not(None), tokens.c.revoked_at.is_(None))
    if role is not None:
        update = update.where(tokens.c.role == role)
    rows: list[Row[Any]] = []
    if token_ids is None:
        rows += connection.execute(update)
    for chunk in split_into_chunks(token_ids or ()):
        query = select(tokens).where(tokens.c.id.in_(chunk))
        revoked_at = {row.id: row.revoked_at for row in connection.execute(query)}
        for token_id in chunk:
            if token_id not in revoked_at:
                raise build_not_found_error("token", token_id)
            if revoked_at[token_id] is not None:
                raise Problem("conflict", f'token "{token_id}" is revoked; issue a new one')
        rows += connection.execute(update.where(tokens.c.id.in_(chunk)))
    for row in rows:
        write_audit_entry(connection, actor, "token.confirm", row.id, name=row.name)
    return sorted(row.id for row in rows)


def get_configured_admin_token(settings: Settings) -> str | None:
    return settings.admin_token.get_secret_value().strip() if settings.admin_token else None


def find_principal(
    connection: Connection, digest: str, *, allow_suspended: bool = False
) -> Principal | None:
    """None if the token is unknown, revoked or expired. Raises Problem if it is suspended."""
    row = connection.execute(_BY_DIGEST, {"digest": digest}).first()
    if row is None or row.revoked_at or (row.expires_at and row.expires_at <= get_utc_now()):
        return None
    if row.suspended_at and not allow_suspended:
        raise Problem(
            "unauthenticated",
            "the token is suspended because the database was restored; "
            f"an admin can run `corepair tokens confirm {row.id}`",
        )
    actor = f"{row.name} ({row.id})"
    return Principal(actor, row.role, row.tenant, row.host, row.id, row.expires_at)


def _needs_admin_token(admins: Sequence[Row[Any]]) -> bool:
    """True in a new database, and once after a restore that suspended the admin tokens."""
    unrevoked = [row for row in admins if row.revoked_at is None]
    if not unrevoked or any(row.suspended_at is None for row in unrevoked):
        return not admins
    suspended_at = max(row.suspended_at for row in unrevoked)
    return all(row.created_at <= suspended_at for row in admins)


def ensure_first_admin(service: Service) -> str | None:
    """Store the configured admin token, or generate and return one if `_needs_admin_token`.

    A new configured token replaces the earlier first one. A revoked one stays revoked.
    """
    secret = get_configured_admin_token(service.settings)
    with service.database.write() as connection:
        connection.execute(select(fleet_state.c.id).with_for_update())
        admins = connection.execute(select(tokens).where(tokens.c.role == "admin")).all()
        if not secret:
            if not _needs_admin_token(admins):
                return None
            return issue_token(connection, "system", FIRST_ADMIN_TOKEN_NAME, "admin")[1]
        stored = connection.execute(_BY_DIGEST, {"digest": compute_digest(secret)}).first()
        if stored is not None and stored.revoked_at is not None:
            log.warning(
                "COREPAIR_ADMIN_TOKEN was revoked or replaced, and is refused; set a new one"
            )
        elif stored is not None:
            confirm_tokens(connection, "system", [stored.id])
        else:
            for row in admins:
                if row.name == FIRST_ADMIN_TOKEN_NAME:
                    revoke_token(connection, "system", row.id)
            issue_token(connection, "system", FIRST_ADMIN_TOKEN_NAME, "admin", secret=secret)
    return None
