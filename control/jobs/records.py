"""Reads jobs in the form that the API shows."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

import msgspec
from sqlalchemy import Connection, Row, case, func, select

from corepair.control.db.tables.jobs import jobs
from corepair.control.errors import build_not_found_error

JobKind = Literal["openstack_sync", "pack", "plan", "whatif"]
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED_STATES = ("queued", "running", "waiting")

PUBLIC_STATE = case(
    (jobs.c.state.in_(UNFINISHED_STATES) & (jobs.c.parts > 0), "running"), else_=jobs.c.state
)
"""A split job is shown as running until it finishes, even while it is queued for the merge."""

_PUBLIC_COLUMNS = ("id", "kind", "actor", "parts", "losses", "progress", "message", "error")
_TIME_COLUMNS = ("created_at", "started_at", "finished_at")
SELECT_JOBS = select(
    *jobs.c[_PUBLIC_COLUMNS + _TIME_COLUMNS], PUBLIC_STATE.label("state"), jobs.c.parameters
).where(jobs.c.parent_id.is_(None))


@dataclass(frozen=True, slots=True)
class JobRecord:
    id: int
    kind: str
    actor: str
    state: JobState
    parts: int
    losses: int
    progress: float | None
    message: str | None
    error: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    parameters: dict[str, Any]
    result: dict[str, Any] | None = None

    @property
    def finished(self) -> bool:
        return self.state not in UNFINISHED_STATES


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def build_job_record(row: Row[Any]) -> JobRecord:
    values = row._asdict()
    for key in ("parameters", "result"):
        values[key] = values.get(key) and msgspec.json.decode(values[key])
    return JobRecord(**values)


def read_job(connection: Connection, job_id: int) -> JobRecord:
    """Includes the result. A job that waits for its parts has their mean progress."""
    row = connection.execute(
        SELECT_JOBS.add_columns(jobs.c.result).where(jobs.c.id == job_id)
    ).first()
    if row is None:
        raise build_not_found_error("job", str(job_id))
    record = build_job_record(row)
    if record.parts and not record.finished:
        succeeded_count = func.count().filter(jobs.c.state == "succeeded")
        query = select(succeeded_count, func.sum(jobs.c.progress)).where(jobs.c.parent_id == job_id)
        finished_count, progress = connection.execute(query).one()
        if finished_count < record.parts:
            message = f"{finished_count} of {record.parts} parts are solved"
            mean_progress = (progress or 0) / record.parts
            return replace(record, progress=mean_progress, message=message)
    return record
