"""The position of the sync with Nova, and the moves that Nova refused."""

from sqlalchemy import BigInteger, Column, Integer, Table, Text

from corepair.control.db.tables import UtcDateTime, metadata

sync_state = Table(
    "openstack_sync",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("cloud", Text, nullable=False),
    # The start of the last listing, by Nova's clock.
    Column("cursor_ms", BigInteger, nullable=False),
    Column("synced_at", UtcDateTime, nullable=False),
    Column("full_sync_at", UtcDateTime, nullable=False),
    Column("report", Text, nullable=False),
    Column("filter_seen_at", UtcDateTime),
)

refusals = Table(
    "openstack_refusals",
    metadata,
    Column("vm", Text, primary_key=True),
    Column("host", Text, primary_key=True),
    Column("reason", Text, nullable=False),
    Column("expires_at", UtcDateTime, nullable=False),
)
