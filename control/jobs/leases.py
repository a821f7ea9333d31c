"""Job state transitions. A worker holds a lease, and a job whose lease expires is retried.

Only the lease holder can store an outcome, so a job that runs twice completes once. A part's row is
always locked after its parent's.
"""

import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, func, literal, select

from corepair.control.db.tables import UtcDateTime, get_utc_now
from corepair.control.db.tables.jobs import jobs
from corepair.control.jobs.queue import build_job_row, terminate_job
from corepair.control.jobs.records import JobKind, to_json
from corepair.control.jobs.settings import JobSettings
from corepair.control.service import Service

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
MAX_TEXT_LENGTH = 2000


@dataclass(frozen=True, slots=True)
class Lease:
    id: int
    lease: str
    parent_id: int | None
    kind: JobKind
    actor: str
    parts: int
    losses: int
    parameters: str
    input: str | None


_LEASE = jobs.c[Lease.__slots__]


def _compute_lease_expiry(service: Service) -> datetime:
    return get_utc_now() + timedelta(seconds=service.get_settings(JobSettings).job_lease_seconds)


def _format_holder_prefix(pid: int) -> str:
    return f"{socket.gethostname()}:{pid}:"


def sanitize_text(text: str) -> str:
    """Truncate, and replace unprintable characters: the databases reject NUL or surrogates."""
    return "".join(item if item.isprintable() else " " for item in text[:MAX_TEXT_LENGTH])


def list_queued_job_ids(service: Service, limit: int) -> Sequence[int]:
    """Oldest first."""
    query = select(jobs.c.id).filter_by(state="queued").order_by(jobs.c.id).limit(limit)
    with service.database.read() as connection:
        return connection.scalars(query).all()


def acquire_lease(service: Service, job_id: int) -> Lease | None:
    """None if the job is not queued: another worker holds it, or it has finished."""
    update = (
        jobs.update()
        .where(jobs.c.id == job_id, jobs.c.state == "queued")
        .values(state="running", lease=_format_holder_prefix(os.getpid()) + secrets.token_hex(8))
        .values(leased_until=_compute_lease_expiry(service))
        .values(started_at=func.coalesce(jobs.c.started_at, literal(get_utc_now(), UtcDateTime)))
    )
    with service.database.write() as connection:
        row = connection.execute(update.returning(*_LEASE)).first()
    return Lease(*row) if row else None


def is_lease_held(service: Service, lease: Lease) -> bool:
    with service.database.read() as connection:
        return bool(connection.scalar(select(jobs.c.id).filter_by(id=lease.id, lease=lease.lease)))


def renew_lease(
    service: Service, lease: Lease, progress: float | None, message: str | None
) -> None:
    values = {
        "leased_until": _compute_lease_expiry(service),
        "progress": None if progress is None else min(max(0.0, progress), 1.0),
        "message": message and sanitize_text(message),
    }
    with service.database.write() as connection:
        connection.execute(jobs.update().filter_by(id=lease.id, lease=lease.lease), values)


@contextmanager
def _lock_leased_job(service: Service, lease: Lease) -> Iterator[Connection | None]:
    """A transaction with the job locked, or None if the lease was lost."""
    with service.database.write() as connection:
        lock_query = select(jobs.c.lease).with_for_update()
        if lease.parent_id is not None:
            connection.execute(lock_query.filter_by(id=lease.parent_id))
        is_held = connection.scalar(lock_query.filter_by(id=lease.id)) == lease.lease
        yield connection if is_held else None


def _release_lease(connection: Connection, job_id: int, state: str, **values: Any) -> None:
    if state == "queued":
        values |= {"queued_at": get_utc_now(), "sent_at": None, "progress": None}
    cleared = {"state": state, "lease": None, "leased_until": None, "message": None}
    connection.execute(jobs.update().filter_by(id=job_id), cleared | values)


def complete_job(service: Service, lease: Lease, result: Callable[[Connection], object]) -> None:
    """`build_result` runs in the same transaction. The last part to succeed queues its parent."""
    with _lock_leased_job(service, lease) as connection:
        if connection is None:
            return
        outcome = {"result": to_json(result(connection)), "progress": 1, "input": None}
        _release_lease(connection, lease.id, "succeeded", finished_at=get_utc_now(), **outcome)
        if lease.parts:
            connection.execute(jobs.delete().filter_by(parent_id=lease.id))
        if lease.parent_id is not None:
            remaining_query = select(func.count()).where(
                jobs.c.parent_id == lease.parent_id, jobs.c.state != "succeeded"
            )
            if not connection.scalar(remaining_query):
                _release_lease(connection, lease.parent_id, "queued")


def _mark_failed(connection: Connection, lease: Lease, error: str) -> None:
    terminate_job(connection, lease.id, "failed", sanitize_text(error))
    if lease.parent_id is not None:
        terminate_job(connection, lease.parent_id, "failed", sanitize_text(error))


def fail_job(service: Service, lease: Lease, error: str) -> None:
    """A failed part also fails its parent."""
    with _lock_leased_job(service, lease) as connection:
        if connection is not None:
            _mark_failed(connection, lease, error)


def requeue_job(service: Service, lease: Lease, reason: str) -> None:
    """Requeue the job, or fail it after `MAX_ATTEMPTS`, since it may be crashing its workers."""
    with _lock_leased_job(service, lease) as connection:
        if connection is None:
            return
        log.warning("job %d was interrupted: %s", lease.id, reason)
        _release_lease(connection, lease.id, "queued", losses=lease.losses + 1)
        if lease.losses + 1 >= MAX_ATTEMPTS:
            _mark_failed(connection, lease, f"job failed after {MAX_ATTEMPTS} attempts: {reason}")


def _requeue_matching_jobs(service: Service, condition: ColumnElement[bool], reason: str) -> None:
    with service.database.read() as connection:
        rows = connection.execute(select(*_LEASE).where(jobs.c.state == "running", condition)).all()
    for row in rows:
        requeue_job(service, Lease(*row), reason)


def requeue_expired_leases(service: Service) -> None:
    reason = "its lease expired; the worker may have run out of memory"
    _requeue_matching_jobs(service, jobs.c.leased_until < get_utc_now(), reason)


def requeue_jobs_of_process(service: Service, pid: int) -> None:
    """`pid` is a process on this machine that is known to have exited."""
    is_held = jobs.c.lease.startswith(_format_holder_prefix(pid), autoescape=True)
    _requeue_matching_jobs(
        service, is_held, "its worker exited; the worker may have run out of memory"
    )


def split_job(service: Service, lease: Lease, parts: Sequence[Mapping[str, Any]]) -> Sequence[int]:
    """Queue `parts`, and return their ids. The waiting parent occupies no worker."""
    with _lock_leased_job(service, lease) as connection:
        if connection is None:
            return []
        rows = [
            build_job_row(lease.kind, item, lease.actor) | {"parent_id": lease.id} for item in parts
        ]
        _release_lease(connection, lease.id, "waiting", parts=len(rows))
        return connection.scalars(jobs.insert().returning(jobs.c.id), rows).all()


def read_part_results(service: Service, lease: Lease) -> list[Any]:
    query = select(jobs.c.result).filter_by(parent_id=lease.id).order_by(jobs.c.id)
    with service.database.read() as connection:
        return [msgspec.json.decode(result) for result in connection.scalars(query)]
