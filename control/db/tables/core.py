"""The fleet, its history, tokens and the audit log.

A `document` is a record of `state.records` as JSON. The other columns duplicate the fields that
queries filter on. History times are integer milliseconds since the Unix epoch, so that durations
sum exactly.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    Table,
    Text,
    UniqueConstraint,
    false,
)

from corepair.control.db.tables import Serial, UtcDateTime, metadata

fleet_state = Table(
    "fleet_state",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("revision", BigInteger, nullable=False),
    # Random for each revision, to detect a revision number that recurs after a restore.
    Column("stamp", BigInteger, nullable=False),
    Column("previous_stamp", BigInteger, nullable=False),
    Column("paused", Text),
)

journal = Table(
    "journal",
    metadata,
    Column("revision", BigInteger, primary_key=True, autoincrement=False),
    Column("previous_stamp", BigInteger, nullable=False),
    Column("changed", Text, nullable=False),
)


def _define_document_table(name: str) -> Table:
    key = Column("name", Text, primary_key=True)
    return Table(name, metadata, key, Column("document", Text, nullable=False))


tiers = _define_document_table("tiers")
tenants = _define_document_table("tenants")
groups = _define_document_table("vm_groups")
hosts = _define_document_table("hosts")

vms = Table(
    "vms",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key", Text, nullable=False, unique=True),
    Column("tenant", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("host", Text, index=True),
    Column("tier", Text, nullable=False),
    Column("boundary", Text, nullable=False),
    Column("isolation", Text),
    Column("document", Text, nullable=False),
    UniqueConstraint("tenant", "name"),
    Index(None, "isolation"),
)

# Each row is all of a VM's billable state from `effective_ms` until its next row. Ids commit in
# order. For one VM, `effective_ms` decreases only at a row with `correction` set, which replaces
# the VM's earlier rows from that time on.
ledger = Table(
    "ledger",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("effective_ms", BigInteger, nullable=False),
    Column("recorded_ms", BigInteger, nullable=False),
    Column("event", Text, nullable=False),
    Column("vm_id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("host", Text),
    Column("vcpus", Integer, nullable=False),
    Column("memory_mb", Integer, nullable=False),
    Column("flavor", Text),
    Column("tier", Text, nullable=False),
    Column("boundary", Text, nullable=False),
    Column("asked_boundary", Text),
    Column("promised", Boolean, nullable=False),
    Column("paired", Boolean, nullable=False),
    Column("dedicated", Boolean, nullable=False),
    Column("emulator_thread", Boolean, nullable=False),
    Column("target_host", Text),
    Column("target_vcpus", Integer),
    Column("target_memory_mb", Integer),
    Column("billed_boundary", Text),
    Column("estimated", Boolean, nullable=False, server_default=false()),
    Column("correction", Boolean, nullable=False, server_default=false()),
    Index(None, "vm_id", "id"),
    Index(None, "tenant", "id"),
)

isolation_history = Table(
    "isolation_history",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("effective_ms", BigInteger, nullable=False),
    Column("vm_id", Text, nullable=False),
    Column("tenant", Text, nullable=False, index=True),
    Column("isolation", Text),
    Index(None, "vm_id", "id"),
)


def _define_history_table(name: str, *extra_columns: Column[bool]) -> Table:
    """Each row is a `Host` or `Tier` from `effective_ms` on. A deletion has no `document`."""
    return Table(
        name,
        metadata,
        Column("id", Serial, primary_key=True),
        Column("effective_ms", BigInteger, nullable=False),
        Column("recorded_ms", BigInteger, nullable=False),
        Column("name", Text, nullable=False, index=True),
        Column("document", Text),
        *extra_columns,
    )


host_history = _define_history_table("host_history", Column("adopted", Boolean, nullable=False))
tier_history = _define_history_table(
    "tier_history", Column("lower_vms", Boolean, nullable=False, server_default=false())
)

# A NULL `tier` assigns the default tier. A row with a NULL `tenant` names the default tier.
tier_assignments = Table(
    "tier_assignments",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("effective_ms", BigInteger, nullable=False),
    Column("tenant", Text, index=True),
    Column("tier", Text),
    Column("lower_vms", Boolean, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("tenant", Text),
    Column("host", Text, index=True),
    Column("created_at", UtcDateTime, nullable=False),
    Column("expires_at", UtcDateTime),
    Column("revoked_at", UtcDateTime),
    Column("suspended_at", UtcDateTime),
)

audit_log = Table(
    "audit_log",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("at", UtcDateTime, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("subject", Text, nullable=False, index=True),
    Column("details", Text, nullable=False),
    Column("request_id", Text),
)
