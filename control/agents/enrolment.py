"""Agent enrolment, token rotation and revocation."""

import secrets
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection, Row, or_, select

from corepair.control.agents.repository import find_agent_row, lock_agent_row, update_agent_row
from corepair.control.agents.settings import AgentSettings
from corepair.control.auth.tokens import Principal, compute_digest, issue_token, revoke_token
from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.agents import agents, enrolments
from corepair.control.db.tables.core import tokens
from corepair.control.errors import Problem, build_not_found_error
from corepair.control.inventory.host_aliases import HostAliases
from corepair.control.service import Service
from corepair.control.state.audit import write_audit_entry
from corepair.control.state.records import replace

ENROLMENT_PREFIX = "cpe_"
MAX_TOKENS_PER_HOST = 10


def open_enrolment(
    connection: Connection, actor: str, host_count: int, ttl_seconds: float
) -> tuple[Row[Any], str]:
    """Create a secret that `host_count` hosts can each exchange for their own token."""
    secret, created_at = ENROLMENT_PREFIX + secrets.token_urlsafe(32), get_utc_now()
    limits = {"hosts_left": host_count, "expires_at": created_at + timedelta(seconds=ttl_seconds)}
    identity = {
        "id": secrets.token_hex(8),
        "digest": compute_digest(secret),
        "created_at": created_at,
    }
    connection.execute(enrolments.delete().where(enrolments.c.expires_at < created_at))
    row = connection.execute(enrolments.insert().returning(enrolments), limits | identity).one()
    write_audit_entry(connection, actor, "enrolment.open", row.id, **limits)
    return row, secret


def close_enrolment(connection: Connection, actor: str, enrolment_id: str) -> None:
    """Hosts that have enrolled with it keep their tokens."""
    if not connection.execute(enrolments.delete().where(enrolments.c.id == enrolment_id)).rowcount:
        raise build_not_found_error("enrolment", enrolment_id)
    write_audit_entry(connection, actor, "enrolment.close", enrolment_id)


def _get_valid_enrolment(connection: Connection, secret: str, *, lock: bool = False) -> Row[Any]:
    query = select(enrolments).where(
        enrolments.c.digest == compute_digest(secret),
        enrolments.c.expires_at > get_utc_now(),
        enrolments.c.hosts_left > 0,
    )
    row = connection.execute(query.with_for_update() if lock else query).first()
    if row is None:
        raise Problem("unauthenticated", "the enrolment token is unknown, expired or used up")
    return row


def check_enrolment(service: Service, secret: str) -> None:
    with service.database.read() as connection:
        _get_valid_enrolment(connection, secret)


def _list_valid_token_ids(connection: Connection, host: str) -> list[str]:
    """Newest first."""
    query = select(tokens.c.id).where(
        tokens.c.host == host,
        tokens.c.revoked_at.is_(None),
        or_(tokens.c.expires_at.is_(None), tokens.c.expires_at > get_utc_now()),
    )
    return list(connection.scalars(query.order_by(tokens.c.created_at.desc())))


def enrol_agent(service: Service, secret: str, name: str) -> tuple[str, str]:
    """Returns the host's name in the fleet, and its token.

    An enrolment token cannot take over a host whose agent has used its own token.
    """
    with service.store.open_view() as cache:
        host = (
            name
            if name in cache.hosts
            else HostAliases(cache.hosts.values()).find_host_name(name) or name
        )
    with service.database.write() as connection:
        enrolment = _get_valid_enrolment(connection, secret, lock=True)
        actor = f"enrolment ({enrolment.id})"
        row, existing_token_ids = (
            lock_agent_row(connection, host),
            _list_valid_token_ids(connection, host),
        )
        unused = row.enrolled_at is not None and (row.seen_at or row.enrolled_at) <= row.enrolled_at
        if existing_token_ids and not unused:
            raise Problem(
                "already_enrolled",
                f'"{host}" already has an agent; an admin can run `corepair agents revoke` for it',
            )
        for token_id in existing_token_ids:
            revoke_token(connection, actor, token_id)
        statement = enrolments.update().where(enrolments.c.id == enrolment.id)
        connection.execute(statement.values(hosts_left=enrolment.hosts_left - 1))
        update_agent_row(connection, host, enrolled_at=service.store.clock())
        return host, issue_token(connection, actor, "agent", "agent", host=host)[1]


def issue_next_token(service: Service, caller: Principal, host: str) -> str:
    """The caller's token stays valid until `expire_other_tokens`, and its expiry carries over."""
    with service.database.write() as connection:
        lock_agent_row(connection, host)
        other_token_ids = [
            token for token in _list_valid_token_ids(connection, host) if token != caller.token_id
        ]
        for token_id in other_token_ids[MAX_TOKENS_PER_HOST - 2 :]:
            revoke_token(connection, caller.actor, token_id)
        return issue_token(
            connection, caller.actor, "agent", "agent", host=host, expires_at=caller.expires_at
        )[1]


def expire_other_tokens(service: Service, caller: Principal, host: str) -> None:
    """The other tokens stay valid for the overlap, so that in-flight requests succeed."""
    overlap_seconds = service.get_settings(AgentSettings).agent_token_overlap_seconds
    expires_at = get_utc_now() + timedelta(seconds=overlap_seconds)
    with service.database.write() as connection:
        connection.execute(
            tokens.update()
            .where(tokens.c.host == host, tokens.c.id != caller.token_id)
            .where(or_(tokens.c.expires_at.is_(None), tokens.c.expires_at > expires_at))
            .values(expires_at=expires_at)
        )
        write_audit_entry(
            connection, caller.actor, "agent.rotate", host, others_expire_at=expires_at
        )


def revoke_agent(service: Service, actor: str, host: str, *, forget: bool) -> list[str]:
    """Returns the ids of the tokens that it revoked. The host may then enrol again.

    The host's agent state becomes `silent`. With `forget`, it becomes `none` and the agent's row
    and measurements are deleted.
    """
    with service.store.open_transaction(actor) as transaction:
        connection = transaction.connection
        if find_agent_row(connection, host) is None:
            raise build_not_found_error("agent", host)
        lock_agent_row(connection, host)
        revoked = _list_valid_token_ids(connection, host)
        for token_id in revoked:
            revoke_token(connection, actor, token_id)
        if forget:
            connection.execute(agents.delete().where(agents.c.host == host))
        record = transaction.cache.hosts.get(host)
        if record is not None and forget:
            transaction.put_host(replace(record, agent="none", measured=None))
        elif record is not None and record.agent == "live":
            transaction.put_host(replace(record, agent="silent"))
        transaction.add_audit_entry("agent.revoke", host, forget=forget)
    return revoked
