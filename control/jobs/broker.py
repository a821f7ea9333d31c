"""Publishes jobs to Celery over Redis. A message is only a job id, and may be lost or repeated."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from celery import Celery, chord
from celery.backends.redis import RedisBackend
from kombu.exceptions import OperationalError
from redis import RedisError
from sqlalchemy import select

from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.jobs import jobs
from corepair.control.errors import Problem
from corepair.control.jobs.settings import JobSettings
from corepair.control.service import Service

log = logging.getLogger(__name__)

TASK_NAME = "corepair.run_job"
QUEUE_NAME = "corepair"
TIMEOUT_SECONDS = 2
PICKUP_TIMEOUT_SECONDS = 2
"""A worker leases a job within this time of dequeuing its message, or never does."""
RESEND_SECONDS = 600
"""A job that is still queued is published again after this time, whatever the queue length."""

_BROKER_ERRORS = (OperationalError, RedisError, OSError)


class ChordCounter(RedisBackend):
    """Only counts the completed parts of chords, since results are stored in the database.

    Celery's own backend also subscribes to each part, and requires a restart after an outage.
    """

    def add_pending_result(self, result: Any, *_: Any, **__: Any) -> Any:
        return result


def create_celery_app(url: str) -> Celery:
    app = Celery("corepair", set_as_current=False)
    timeouts = {"socket_connect_timeout": TIMEOUT_SECONDS, "socket_timeout": TIMEOUT_SECONDS}
    app.conf.update(
        broker_url=url,
        broker_transport_options={**timeouts, "socket_keepalive": True, "max_retries": 0},
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        task_default_queue=QUEUE_NAME,
        task_publish_retry=False,
        result_backend=f"{__name__}:ChordCounter+{url}",
        result_backend_transport_options={"retry_policy": {"max_retries": 0}},
        redis_socket_connect_timeout=TIMEOUT_SECONDS,
        redis_socket_timeout=TIMEOUT_SECONDS,
        task_ignore_result=True,
        # With both, a busy worker reserves no message that an idle one could take. Redis would
        # redeliver a dead worker's messages only after an hour, so leases do that instead.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_enable_remote_control=False,
    )
    if url.startswith("rediss://") and "ssl_cert_reqs=" not in url:
        # Celery would otherwise accept any certificate.
        app.conf.broker_use_ssl = {"ssl_cert_reqs": "required", "ssl_check_hostname": True}
        app.conf.redis_backend_use_ssl = app.conf.broker_use_ssl
    return app


class Broker:
    """One instance per process: `service.get_singleton(Broker)`."""

    def __init__(self, service: Service) -> None:
        url = service.get_settings(JobSettings).broker
        assert url is not None
        self._service = service
        self._app = create_celery_app(url.get_secret_value())
        self._down_until = 0.0

    def publish_job(self, job_id: int, part_ids: Sequence[int] = ()) -> None:
        """Publish a job, or its parts as a chord whose body merges them. Never raises.

        After a broker error, `republish_jobs` publishes the job later.
        """
        if time.monotonic() < self._down_until:
            return
        try:
            if part_ids:
                chord(
                    [self._build_signature(part) for part in part_ids],
                    self._build_signature(job_id),
                    app=self._app,
                )()
            else:
                self._build_signature(job_id).apply_async()
        except _BROKER_ERRORS as error:
            self._down_until = time.monotonic() + 5 * TIMEOUT_SECONDS
            log.warning("job %d waits for the broker: %s", job_id, error)
            return
        with suppress(Problem):
            self._mark_sent(part_ids or [job_id])

    def republish_jobs(self) -> None:
        """Publish the queued jobs that have no message. Raises Problem if the broker is down."""
        try:
            self._republish_jobs()
        except _BROKER_ERRORS as error:
            raise Problem("broker_unavailable", f"Redis did not answer: {error}") from error

    def _republish_jobs(self) -> None:
        now = get_utc_now()
        with self._app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            channel: Any = connection.default_channel
            queue_length = channel.client.llen(QUEUE_NAME)
            sent_before = now - timedelta(
                seconds=RESEND_SECONDS if queue_length else PICKUP_TIMEOUT_SECONDS
            )
            unsent = select(jobs.c.id).where(
                jobs.c.state == "queued", jobs.c.sent_at.is_(None) | (jobs.c.sent_at < sent_before)
            )
            with self._service.database.read() as database:
                job_ids = database.scalars(unsent.order_by(jobs.c.id).limit(1000)).all()
            for job_id in job_ids:
                self._build_signature(job_id).apply_async(connection=connection)
        if job_ids:
            self._mark_sent(job_ids)

    def _build_signature(self, job_id: int) -> Any:
        return self._app.signature(TASK_NAME, (job_id,), immutable=True, ignore_result=True)

    def _mark_sent(self, job_ids: Sequence[int]) -> None:
        """Skips locked rows: those jobs are being leased or cancelled."""
        queued = select(jobs.c.id).where(jobs.c.id.in_(job_ids), jobs.c.state == "queued")
        update = jobs.update().where(jobs.c.id.in_(queued.with_for_update(skip_locked=True)))
        with self._service.database.write() as connection:
            connection.execute(update, {"sent_at": get_utc_now()})
