"""The child processes of `corepair serve`: a scheduler, and workers if there is no broker.

Workers start when jobs are queued and exit when idle, so an idle service runs none.
"""

import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from threading import Event, Thread

from sqlalchemy import func, select

from corepair.control.db.tables.jobs import jobs
from corepair.control.errors import Problem
from corepair.control.jobs import leases
from corepair.control.jobs.handler import JobHandlers
from corepair.control.jobs.runner import run_queued_jobs
from corepair.control.jobs.scheduler import STOP_SECONDS, PeriodicTask, Scheduler
from corepair.control.jobs.settings import JobSettings
from corepair.control.runtime.process import initialize_child_process
from corepair.control.service import Service
from corepair.control.settings import Settings

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
IDLE_SECONDS = 600
RESTART_SECONDS = 2
NICENESS = 5
"""Workers share the machine with the API, whose latency has priority."""

_COUNT_ACTIVE_JOBS = select(func.count()).where(jobs.c.state.in_(("queued", "running")))

_EntryPoint = Callable[[Service], None]


def _run_worker(handlers: JobHandlers, service: Service) -> None:
    os.nice(NICENESS)
    last_job_at = time.monotonic()
    while time.monotonic() < last_job_at + IDLE_SECONDS:
        with suppress(Problem):
            if run_queued_jobs(service, handlers, owns_process=True):
                last_job_at = time.monotonic()
        time.sleep(POLL_SECONDS / 2)


def _run_scheduler(tasks: Sequence[PeriodicTask], service: Service) -> None:
    stop = Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    Scheduler(service, tasks).run_until_stopped(stop)


def _run_child_process(
    entry_point: _EntryPoint, settings: Settings, job_settings: JobSettings
) -> None:
    initialize_child_process(settings)
    entry_point(Service(settings, job_settings))


class _ChildSupervisor:
    def __init__(
        self, service: Service, handlers: JobHandlers, tasks: Sequence[PeriodicTask]
    ) -> None:
        self._service = service
        self._settings = service.get_settings(JobSettings)
        self._max_workers = 0 if self._settings.broker else self._settings.embedded_workers
        self._worker: _EntryPoint = partial(_run_worker, handlers)
        self._scheduler: _EntryPoint = partial(_run_scheduler, tasks)
        self._children: dict[BaseProcess, _EntryPoint] = {}

    def supervise_children(self, stop: Event) -> None:
        while not stop.is_set():
            try:
                has_failed = self._reap_children()
                if not has_failed:
                    self._spawn_children(self._scheduler, int(self._settings.embedded_scheduler))
                    self._spawn_children(self._worker, self._count_required_workers())
            except (Problem, OSError) as error:
                log.warning("cannot supervise the child processes: %s", error)
                has_failed = True
            stop.wait(RESTART_SECONDS if has_failed else POLL_SECONDS)
        for process in self._children:
            process.terminate()
        for process in self._children:
            process.join(STOP_SECONDS + 2)
            process.kill()
            process.join()
        with suppress(Problem):
            self._reap_children()

    def _count_required_workers(self) -> int:
        if not self._max_workers:
            return 0
        with self._service.database.read() as connection:
            return min(connection.scalar(_COUNT_ACTIVE_JOBS) or 0, self._max_workers)

    def _spawn_children(self, entry_point: _EntryPoint, required_count: int) -> None:
        """Start processes until `required_count` of them run `entry_point`."""
        context = multiprocessing.get_context("spawn")
        for _ in range(required_count - list(self._children.values()).count(entry_point)):
            arguments = (entry_point, self._service.settings, self._settings)
            process = context.Process(target=_run_child_process, args=arguments)
            process.start()
            self._children[process] = entry_point

    def _reap_children(self) -> bool:
        """Requeue the jobs of exited workers. Returns whether any child exited with an error."""
        exited = [process for process in self._children if not process.is_alive()]
        for process in exited:
            if self._children.pop(process) is self._worker and process.pid is not None:
                leases.requeue_jobs_of_process(self._service, process.pid)
        return any(process.exitcode for process in exited)


@contextmanager
def supervise_child_processes(
    service: Service, handlers: JobHandlers, tasks: Sequence[PeriodicTask]
) -> Iterator[None]:
    stop, supervisor = Event(), _ChildSupervisor(service, handlers, tasks)
    thread = Thread(
        target=supervisor.supervise_children, args=(stop,), name="children", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
