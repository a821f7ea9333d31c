"""Usage spans, samples and closed periods. Times are milliseconds since the Unix epoch."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, LargeBinary, Table, Text, false

from corepair.control.db.tables import metadata

OPEN_END_MS = 2**62
"""The end of an open span. Unlike NULL, it lets one range query find all overlapping spans."""

billing_state = Table(
    "billing_state",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("ledger_id", BigInteger, nullable=False),
    Column("expired_until", BigInteger, nullable=False),
)

# The ledger up to `billing_state.ledger_id`, with each entry's end time. It can be rebuilt.
usage_spans = Table(
    "usage_spans",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("vm_id", Text, nullable=False),
    Column("vm", Text, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("host", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("tier", Text, nullable=False),
    Column("flavor", Text),
    Column("vcpus", Integer, nullable=False),
    Column("room_vcpus", Integer, nullable=False),
    Column("memory_mb", Integer, nullable=False),
    Column("boundary", Text, nullable=False),
    Column("promised", Boolean, nullable=False),
    Column("paired", Boolean, nullable=False),
    Column("dedicated", Boolean, nullable=False),
    Column("emulator_thread", Boolean, nullable=False),
    Column("started_at", BigInteger, nullable=False),
    Column("ended_at", BigInteger, nullable=False),
    Column("billed_boundary", Text),
    Column("estimated", Boolean, nullable=False, server_default=false()),
    Index(None, "ended_at", "vm_id"),
    Index(None, "tenant", "ended_at"),
    Index(None, "vm_id"),
    Index(None, "host", "boundary", "ended_at"),
)

# A writer of a host's samples, in this table or the two below, first locks the host's row here.
recent_samples = Table(
    "recent_samples",
    metadata,
    Column("host", Text, primary_key=True),
    Column("streams", LargeBinary, nullable=False),
    Column("records", LargeBinary, nullable=False),
    Column("oldest", BigInteger, nullable=False),
)


def _define_rollup_table(name: str) -> Table:
    return Table(
        name,
        metadata,
        Column("start", BigInteger, primary_key=True, autoincrement=False),
        Column("host", Text, primary_key=True),
        Column("vm_id", Text, primary_key=True),
        Column("records", LargeBinary, nullable=False),
    )


sample_days = _define_rollup_table("sample_days")
"""A VM's hourly records for one UTC day. Most expire."""
sample_months = _define_rollup_table("sample_months")
"""The same records for one UTC month, aggregated by day."""

closed_periods = Table(
    "closed_periods",
    metadata,
    Column("start", BigInteger, primary_key=True, autoincrement=False),
    Column("end", BigInteger, nullable=False),
    Column("closed_at", BigInteger, nullable=False),
    Column("terms", Text, nullable=False),
)

closed_lines = Table(
    "closed_lines",
    metadata,
    Column("start", BigInteger, primary_key=True, autoincrement=False),
    Column("tenant", Text, primary_key=True),
    Column("lines", LargeBinary, nullable=False),
)

# Adjustments to the period at `start`, as of the closing of the period at `carried_to`.
carried_lines = Table(
    "carried_lines",
    metadata,
    Column("start", BigInteger, primary_key=True, autoincrement=False),
    Column("carried_to", BigInteger, primary_key=True, autoincrement=False),
    Column("tenant", Text, primary_key=True),
    Column("lines", LargeBinary, nullable=False),
)
