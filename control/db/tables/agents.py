"""Node agents, and the tokens with which they enrol."""

from sqlalchemy import BigInteger, Column, Integer, Table, Text

from corepair.control.db.tables import UtcDateTime, metadata

agents = Table(
    "agents",
    metadata,
    Column("host", Text, primary_key=True),
    Column("lineage", Text, nullable=False),
    Column("serial", BigInteger, nullable=False),
    Column("policy_digest", Text, nullable=False),
    Column("supersedes", Text),
    # Set while the agent has a policy that this database never issued.
    Column("held_lineage", Text),
    Column("held_serial", BigInteger),
    Column("enrolled_at", UtcDateTime),
    Column("seen_at", UtcDateTime),
    # JSON: the last report, and the time at which each of its findings first appeared.
    Column("report", Text),
    Column("findings_since", Text),
)

enrolments = Table(
    "enrolments",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("created_at", UtcDateTime, nullable=False),
    Column("expires_at", UtcDateTime, nullable=False),
    Column("hosts_left", Integer, nullable=False),
)

# One row, which distinguishes an outage of the service from heartbeat timeouts of the agents.
agent_watch = Table(
    "agent_watch",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("checked_at", UtcDateTime, nullable=False),
    Column("listening_since", UtcDateTime, nullable=False),
    Column("mass_silence_since", UtcDateTime),
)
