"""Submits and cancels jobs. The database row is authoritative; a broker only notifies workers."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection, func, select

from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.jobs import jobs
from corepair.control.errors import Problem
from corepair.control.jobs.records import UNFINISHED_STATES, JobKind, JobRecord, read_job, to_json
from corepair.control.jobs.settings import JobSettings
from corepair.control.service import Service
from corepair.control.state.audit import write_audit_entry


def build_job_row(kind: JobKind, parameters: Mapping[str, Any], actor: str) -> dict[str, Any]:
    now = get_utc_now()
    return {
        "kind": kind,
        "actor": actor,
        "parameters": to_json({key: value for key, value in parameters.items() if key != "input"}),
        "input": to_json(parameters["input"]) if "input" in parameters else None,
        "state": "queued",
        "losses": 0,
        "parts": 0,
        "created_at": now,
        "queued_at": now,
    }


def enqueue_once(
    connection: Connection, kind: JobKind, parameters: Mapping[str, Any], actor: str
) -> int:
    """The id of a queued job that will see this transaction's writes: an equal one, or a new one.

    An equal job stays locked until the commit, so that no worker starts it too early.
    """
    row = build_job_row(kind, parameters, actor)
    equal_query = select(jobs.c.id).filter_by(
        state="queued", parts=0, kind=kind, parameters=row["parameters"], input=row["input"]
    )
    existing_id: int | None = connection.scalar(equal_query.limit(1).with_for_update())
    return existing_id or connection.execute(jobs.insert().returning(jobs.c.id), row).scalar_one()


def submit_job(
    service: Service, kind: JobKind, parameters: Mapping[str, Any], actor: str
) -> JobRecord:
    """Store a job durably. During a broker outage it succeeds, and is published later.

    The optional parameter `input` is for large data: the API never shows it, and it is cleared when
    the job finishes.
    """
    settings = service.get_settings(JobSettings)
    with service.database.write() as connection:
        queued_count = connection.scalar(select(func.count()).where(jobs.c.state == "queued")) or 0
        if queued_count >= settings.max_queued_jobs:
            raise Problem(
                "rate_limited", f"the queue is full with {queued_count} jobs; try again later"
            )
        row = build_job_row(kind, parameters, actor)
        job_id = connection.execute(jobs.insert().returning(jobs.c.id), row).scalar_one()
        record = read_job(connection, job_id)
    if settings.broker is not None:
        from corepair.control.jobs.broker import Broker

        service.get_singleton(Broker).publish_job(job_id)
    return record


def terminate_job(connection: Connection, job_id: int, state: str, error: str | None) -> bool:
    """Set an unfinished job to `state` and cancel its parts. Their workers detect it and stop."""
    unfinished = jobs.update().where(jobs.c.state.in_(UNFINISHED_STATES))
    update = unfinished.values(finished_at=get_utc_now(), lease=None, message=None, input=None)
    result = connection.execute(update.where(jobs.c.id == job_id), {"state": state, "error": error})
    connection.execute(update.where(jobs.c.parent_id == job_id), {"state": "cancelled"})
    return bool(result.rowcount)


def cancel_job(service: Service, job_id: int, actor: str) -> JobRecord:
    """Idempotent, and effective immediately: no result is stored afterwards."""
    with service.database.write() as connection:
        kind = read_job(connection, job_id).kind
        if terminate_job(connection, job_id, "cancelled", None):
            write_audit_entry(connection, actor, "job.cancel", str(job_id), kind=kind)
        record = read_job(connection, job_id)
    if record.state != "cancelled":
        raise Problem("job_finished", f"job {job_id} has already {record.state}")
    return record


def prune_jobs(service: Service) -> None:
    cutoff = get_utc_now() - timedelta(days=service.get_settings(JobSettings).keep_jobs_days)
    with service.database.write() as connection:
        connection.execute(
            jobs.delete().where(jobs.c.finished_at < cutoff, jobs.c.parent_id.is_(None))
        )
