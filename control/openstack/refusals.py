"""Tells the refusals of corepair's filter from Nova's own."""

from datetime import datetime

from sqlalchemy import Connection, select

from corepair.control.db.tables.core import audit_log

REFUSAL_ACTION = "openstack.refuse"
"""The audit action of a scheduling request for which no host is returned."""


def was_refused_by_filter(connection: Connection, server: str, since: datetime) -> bool:
    """Nova reports the filter's refusals as its own. They are transient, so are not recorded."""
    entries = select(audit_log.c.id).filter_by(subject=server, action=REFUSAL_ACTION)
    return connection.execute(entries.where(audit_log.c.at >= since).limit(1)).first() is not None
