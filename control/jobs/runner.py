"""Runs one job in this process, for the Celery task and for the embedded workers."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Event, Thread

import msgspec

from corepair.control.errors import Problem
from corepair.control.jobs import leases
from corepair.control.jobs.context import JobContext, JobInterrupted
from corepair.control.jobs.handler import JobHandler, JobHandlers
from corepair.control.jobs.leases import Lease
from corepair.control.jobs.settings import JobSettings
from corepair.control.runtime.logs import request_id
from corepair.control.service import Service
from corepair.placement.errors import InputError

log = logging.getLogger(__name__)

LEASE_POLL_SECONDS = 0.5
GRACE_SECONDS = 5
"""The time that an interrupted job has to return before its process exits."""


def run_job(
    service: Service, handlers: JobHandlers, job_id: int, *, owns_process: bool = False
) -> Sequence[int]:
    """Does nothing unless the job is queued. Returns the ids of its parts, if it was split.

    Raises only if the database is unreachable; the job is then retried when its lease expires.
    """
    lease = leases.acquire_lease(service, job_id)
    if lease is None:
        return []
    job = JobContext(lease.id, msgspec.json.decode(lease.parameters), service, lease.actor)
    if lease.input is not None:
        job.parameters["input"] = msgspec.json.decode(lease.input)
    context_token, started_at = request_id.set(f"job-{lease.id}"), time.monotonic()
    try:
        with _monitor_lease(job, lease, owns_process):
            return _execute_job(handlers[lease.kind], job, lease)
    except JobInterrupted:
        pass
    except (InputError, Problem) as error:
        if isinstance(error, Problem) and error.code in ("database_unavailable", "busy"):
            leases.requeue_job(service, lease, str(error))
        else:
            leases.fail_job(service, lease, str(error))
    except Exception as error:
        log.exception("job %d failed", lease.id)
        cause = (
            f"corepair failed with {type(error).__name__}; see job-{lease.id} in the worker's log"
        )
        leases.fail_job(service, lease, cause)
    finally:
        log.info("job %d (%s) ran for %.2f s", lease.id, lease.kind, time.monotonic() - started_at)
        request_id.reset(context_token)
    return []


def _execute_job(handler: JobHandler, job: JobContext, lease: Lease) -> Sequence[int]:
    service, is_part = job.service, lease.parent_id is not None
    partitioner, commit = (None, None) if is_part else (handler.partitioner, handler.commit)
    if partitioner and lease.parts:
        result = partitioner.merge(job, leases.read_part_results(service, lease))
    elif partitioner and len(parts := partitioner.split(job)) > 1:
        return leases.split_job(service, lease, parts)
    else:
        result = handler.run(job)
    leases.complete_job(
        service, lease, lambda connection: commit(job, connection, result) if commit else result
    )
    return []


@contextmanager
def _monitor_lease(job: JobContext, lease: Lease, owns_process: bool) -> Iterator[None]:
    """Renew `lease` and store the progress in a thread. Interrupt `job` if the lease is lost."""
    finished = Event()
    renew_seconds = job.service.get_settings(JobSettings).job_lease_seconds / 4

    def poll_lease() -> None:
        stored_status, renewed_at = job.status, time.monotonic()
        while not finished.wait(LEASE_POLL_SECONDS):
            with suppress(Problem):
                if not leases.is_lease_held(job.service, lease):
                    break
                status = job.status
                if status != stored_status or time.monotonic() - renewed_at > renew_seconds:
                    leases.renew_lease(job.service, lease, *status)
                    stored_status, renewed_at = status, time.monotonic()
        job.interrupted.set()
        if owns_process and not finished.wait(GRACE_SECONDS):
            log.warning(
                "job %d did not stop within %g s of losing its lease; exiting",
                job.id,
                GRACE_SECONDS,
            )
            os._exit(1)

    monitor = Thread(target=poll_lease, name=f"lease-job-{job.id}", daemon=True)
    monitor.start()
    try:
        yield
    finally:
        finished.set()
        monitor.join()


def run_queued_jobs(service: Service, handlers: JobHandlers, *, owns_process: bool = False) -> int:
    """Run jobs until the queue is empty, and return the number of attempts."""
    attempt_count = 0
    while job_ids := leases.list_queued_job_ids(service, 1):
        run_job(service, handlers, job_ids[0], owns_process=owns_process)
        attempt_count += 1
    return attempt_count
