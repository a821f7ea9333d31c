"""Moves that Nova refused for causes outside corepair's model. Later plans exclude them."""

from collections import defaultdict
from datetime import timedelta

from sqlalchemy import Connection, select

from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.openstack import refusals


def record_refusal(connection: Connection, vm: str, host: str, reason: str, hours: float) -> None:
    """Exclude `host` as a destination of `vm` for `hours`, and delete expired refusals."""
    now = get_utc_now()
    is_same_move = (refusals.c.vm == vm) & (refusals.c.host == host)
    connection.execute(refusals.delete().where(is_same_move | (refusals.c.expires_at <= now)))
    row = {"vm": vm, "host": host, "reason": reason, "expires_at": now + timedelta(hours=hours)}
    connection.execute(refusals.insert(), row)


def read_refused_moves(connection: Connection) -> dict[str, set[str]]:
    """The excluded destination hosts, by VM key."""
    query = select(refusals.c.vm, refusals.c.host).where(refusals.c.expires_at > get_utc_now())
    hosts_by_vm = defaultdict(set)
    for vm, host in connection.execute(query):
        hosts_by_vm[vm].add(host)
    return dict(hosts_by_vm)
