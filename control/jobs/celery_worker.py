"""A Celery worker. Its one task runs the job that a message names."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from celery import bootsteps, signals

from corepair.control.errors import Problem
from corepair.control.jobs.broker import TASK_NAME, Broker, create_celery_app
from corepair.control.jobs.handler import JobHandlers
from corepair.control.jobs.runner import run_job
from corepair.control.jobs.settings import JobSettings
from corepair.control.service import Service
from corepair.control.settings import Settings

HEARTBEAT_SECONDS = 5


def run_celery_worker(
    settings: Settings,
    job_settings: JobSettings,
    handlers: JobHandlers,
    concurrency: int,
    on_heartbeat: Callable[[], object],
) -> int:
    """Run until SIGTERM, then finish the running jobs. Returns the exit status."""
    assert job_settings.broker is not None
    app = create_celery_app(job_settings.broker.get_secret_value())

    @cache
    def get_process_service() -> Service:
        return Service(settings, job_settings)

    @app.task(name=TASK_NAME)
    def run_job_task(job_id: int) -> None:
        service = get_process_service()
        with suppress(Problem):  # On a database outage, the scheduler republishes the job.
            if part_ids := run_job(service, handlers, job_id, owns_process=True):
                service.get_singleton(Broker).publish_job(job_id, part_ids)

    @signals.setup_logging.connect
    def configure_celery_logging(**_: Any) -> None:
        for redundant_logger in ("celery.app.trace", "celery.worker.strategy"):
            logging.getLogger(redundant_logger).setLevel(logging.WARNING)

    class HeartbeatStep(bootsteps.StartStopStep):
        """Started on each connection to the broker, and stopped when the connection is lost."""

        requires = ("celery.worker.consumer.tasks:Tasks",)
        timer: Any = None

        def start(self, parent: Any) -> None:
            on_heartbeat()
            self.timer = parent.timer.call_repeatedly(HEARTBEAT_SECONDS, on_heartbeat)

        def stop(self, parent: Any) -> None:
            if self.timer is not None:
                self.timer.cancel()

    app.steps["consumer"].add(HeartbeatStep)
    worker = app.Worker(
        concurrency=concurrency,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    worker.start()
    return int(worker.exitcode or 0)
