"""Runs periodic tasks. Of any number of schedulers, only the holder of the lease runs them.

It depends only on the database, so neither a broker outage nor busy workers delay it.
"""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from threading import Event, Thread

from sqlalchemy import Connection, select

from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.jobs import periodic_work, scheduler_lease
from corepair.control.errors import Problem
from corepair.control.jobs.leases import sanitize_text
from corepair.control.jobs.settings import JobSettings
from corepair.control.runtime.logs import request_id
from corepair.control.service import Service
from corepair.placement.errors import InputError

log = logging.getLogger(__name__)

RETRY_SECONDS = 60
"""The delay before a failed task is retried, unless its interval is shorter."""
STOP_SECONDS = 5


@dataclass(frozen=True, slots=True)
class PeriodicTask:
    """Each runs in its own thread. The functions must be picklable."""

    name: str
    """The key of its row in `periodic_work`."""
    run: Callable[[Service], object]
    """Must tolerate a late start, and a concurrent run during a change of leader."""
    interval_seconds: float | Callable[[Service], float | None]
    """From one start to the next. A function returns None to disable the task."""

    def get_interval(self, service: Service) -> float | None:
        interval = self.interval_seconds
        return interval(service) if callable(interval) else interval


@dataclass(slots=True)
class _TaskState:
    """Every field but `run` is a column of `periodic_work`."""

    name: str
    seconds: float
    run: Callable[[Service], object]
    due_at: datetime
    succeeded_at: datetime | None = None
    failures: int = 0
    """Consecutive failures."""
    error: str | None = None


class Scheduler:
    def __init__(self, service: Service, tasks: Sequence[PeriodicTask]) -> None:
        self._service = service
        self._tasks = [
            _TaskState(task.name, interval_seconds, task.run, get_utc_now())
            for task in tasks
            if (interval_seconds := task.get_interval(service))
        ]
        self._lease_seconds = service.get_settings(JobSettings).scheduler_lease_seconds
        self._holder_id = secrets.token_hex(8)
        self._leader_until = 0.0

    @property
    def is_leader(self) -> bool:
        return time.monotonic() < self._leader_until

    def run_until_stopped(
        self, stop: Event, on_heartbeat: Callable[[], object] = lambda: None
    ) -> None:
        """Releases the lease once `stop` is set, so that another scheduler can acquire it."""
        threads = [
            Thread(target=self._run_task_loop, args=(task, stop), name=task.name, daemon=True)
            for task in self._tasks
        ]
        for thread in threads:
            thread.start()
        while not stop.is_set():
            with suppress(Problem):
                self._renew_lease(self._lease_seconds)
            on_heartbeat()
            stop.wait(self._lease_seconds / 5)
        deadline = time.monotonic() + STOP_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if self.is_leader:
            with suppress(Problem):
                self._renew_lease(0)

    def _renew_lease(self, lease_seconds: float) -> None:
        """Acquire or extend the lease unless another scheduler holds it, and store task state."""
        requested_at, now = time.monotonic(), get_utc_now()
        with self._service.database.write() as connection:
            lease = connection.execute(select(scheduler_lease).with_for_update()).one()
            if lease.holder != self._holder_id:
                if lease.holder is not None and lease.leased_until > now:
                    return
                log.info("this scheduler is now the leader")
                self._load_task_state(connection)
            connection.execute(periodic_work.delete())
            for task in self._tasks:
                row = {column.name: getattr(task, column.name) for column in periodic_work.columns}
                connection.execute(periodic_work.insert(), row)
            leased_until = now + timedelta(seconds=lease_seconds)
            connection.execute(
                scheduler_lease.update(), {"holder": self._holder_id, "leased_until": leased_until}
            )
        self._leader_until = requested_at + lease_seconds

    def _load_task_state(self, connection: Connection) -> None:
        rows_by_name = {row.name: row for row in connection.execute(select(periodic_work))}
        for task in self._tasks:
            if row := rows_by_name.get(task.name):
                task.due_at = min(row.due_at, get_utc_now() + timedelta(seconds=task.seconds))
                task.succeeded_at, task.failures = row.succeeded_at, row.failures
                task.error = row.error

    def _run_task_loop(self, task: _TaskState, stop: Event) -> None:
        request_id.set(task.name)
        while not stop.is_set():
            remaining_seconds = (task.due_at - get_utc_now()).total_seconds()
            if remaining_seconds > task.seconds:  # The system clock was set back.
                task.due_at = get_utc_now()
            elif self.is_leader and remaining_seconds <= 0:
                self._run_task(task)
            else:
                stop.wait(min(remaining_seconds, 1) if remaining_seconds > 0 else 0.2)

    def _run_task(self, task: _TaskState) -> None:
        started_at = get_utc_now()
        try:
            task.run(self._service)
        except Exception as error:
            message = sanitize_text(str(error) or type(error).__name__)
            if message != task.error:
                is_expected = isinstance(error, InputError | Problem)
                log.error("%s failed: %s", task.name, message, exc_info=not is_expected)
            task.failures, task.error = task.failures + 1, message
            task.due_at = get_utc_now() + timedelta(seconds=min(task.seconds, RETRY_SECONDS))
        else:
            task.failures, task.error, task.succeeded_at = 0, None, get_utc_now()
            task.due_at = max(started_at + timedelta(seconds=task.seconds), get_utc_now())
