"""Jobs, the state of periodic tasks, and stored plans. Parameters and results are JSON."""

from sqlalchemy import BigInteger, Column, Float, ForeignKey, Index, Integer, Table, Text

from corepair.control.db.tables import Serial, UtcDateTime, metadata

jobs = Table(
    "jobs",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("parent_id", BigInteger, ForeignKey("jobs.id", ondelete="CASCADE"), index=True),
    Column("kind", Text, nullable=False),
    Column("actor", Text, nullable=False),
    # The API shows `waiting`, a job whose parts are not all finished, as `running`.
    Column("state", Text, nullable=False, index=True),
    # Random for each acquisition of the job. Only the holder may write the outcome.
    Column("lease", Text),
    Column("losses", Integer, nullable=False),
    Column("parts", Integer, nullable=False),
    Column("progress", Float),
    Column("message", Text),
    Column("error", Text),
    Column("created_at", UtcDateTime, nullable=False),
    Column("queued_at", UtcDateTime, nullable=False),
    Column("sent_at", UtcDateTime),
    Column("started_at", UtcDateTime),
    Column("leased_until", UtcDateTime),
    Column("finished_at", UtcDateTime, index=True),
    Column("parameters", Text, nullable=False),
    Column("result", Text),
    # The parameter `input`, which may be large: never shown, and cleared when the job finishes.
    Column("input", Text),
    sqlite_autoincrement=True,
)

scheduler_lease = Table(
    "scheduler_lease",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("holder", Text),
    Column("leased_until", UtcDateTime),
)

periodic_work = Table(
    "periodic_work",
    metadata,
    Column("name", Text, primary_key=True),
    Column("seconds", Float, nullable=False),
    Column("due_at", UtcDateTime, nullable=False),
    Column("succeeded_at", UtcDateTime),
    Column("failures", Integer, nullable=False),
    Column("error", Text),
)

plans = Table(
    "plans",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("state", Text, nullable=False, index=True),
    Column("detail", Text),
    Column("goal", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("executor", Text),
    Column("approved_by", Text),
    Column("created_at", UtcDateTime, nullable=False),
    Column("approved_at", UtcDateTime),
    Column("finished_at", UtcDateTime),
    Column("request", Text, nullable=False),
    # The plan's JSON form without its waves, which are the rows of `plan_moves`.
    Column("summary", Text, nullable=False),
    sqlite_autoincrement=True,
)

plan_moves = Table(
    "plan_moves",
    metadata,
    Column("plan", BigInteger, ForeignKey("plans.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("wave", Integer, nullable=False),
    Column("vm", Text, nullable=False),
    Column("vm_id", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("detail", Text),
    Column("reference", Text),
    Column("started_at", UtcDateTime),
    Column("ended_at", UtcDateTime),
    Index(None, "state", "plan", "position"),
)
