"""Rebinds an agent that enrolled before its host was added under an alias."""

from sqlalchemy import or_, select

from corepair.control.agents.repository import find_agent_row, lock_agent_row
from corepair.control.auth.tokens import Principal
from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.agents import agents
from corepair.control.db.tables.core import tokens
from corepair.control.errors import Problem
from corepair.control.inventory.host_aliases import HostAliases
from corepair.control.service import Service
from corepair.control.state.audit import write_audit_entry


def resolve_agent_host(service: Service, caller: Principal) -> str:
    """The name of the caller's host in the fleet, to which its tokens and its row are moved.

    Raises `already_enrolled` if that host has another agent.
    """
    name = caller.host
    assert name is not None
    if name in service.store.cache.host_revisions:
        return name
    with service.store.open_view() as cache:
        host = (
            name
            if name in cache.hosts
            else HostAliases(cache.hosts.values()).find_host_name(name) or name
        )
    if host == name:
        return name
    with service.database.write() as connection:
        lock_agent_row(connection, host)
        # `caller` may come from a cache that predates the rebinding.
        if connection.scalar(select(tokens.c.host).where(tokens.c.id == caller.token_id)) == host:
            return host
        valid_tokens = select(tokens.c.id).where(
            tokens.c.host == host,
            tokens.c.revoked_at.is_(None),
            or_(tokens.c.expires_at.is_(None), tokens.c.expires_at > get_utc_now()),
        )
        if connection.scalar(valid_tokens.limit(1)) is not None:
            raise Problem(
                "already_enrolled",
                f'"{name}" is another name of host "{host}", which already has an agent; '
                "an admin can run `corepair agents revoke` for one of them",
            )
        if find_agent_row(connection, name) is not None:
            # The row holds the lineage of the policy that the agent has cached.
            connection.execute(agents.delete().where(agents.c.host == host))
            connection.execute(agents.update().where(agents.c.host == name).values(host=host))
        connection.execute(tokens.update().where(tokens.c.host == name).values(host=host))
        write_audit_entry(connection, caller.actor, "agent.rebind", host, enrolled_as=name)
    return host
