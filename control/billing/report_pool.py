"""Builds large reports in child processes, so that they do not delay placements."""

import gc
import multiprocessing
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial
from threading import Lock
from typing import TypeVar

from corepair.control.billing.settings import BillingSettings
from corepair.control.billing.spans import exceeds_span_count
from corepair.control.billing.times import Period
from corepair.control.errors import Problem
from corepair.control.runtime.process import initialize_child_process
from corepair.control.service import Service
from corepair.control.settings import Settings

T = TypeVar("T")

MAX_INLINE_SPANS = 1_000
"""Up to this many spans, a report costs the API process no more than one list page."""
PROCESS_COUNT = 2
MAX_CONCURRENT_REPORTS, MAX_REPORTS_PER_TENANT = 24, 4
"""Each pending report occupies one of the 40 threads that serve the API's routes."""


class ReportPool:
    """One for each API process: `service.part(ReportPool)`. Children start lazily."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._lock = Lock()
        self._pool: ProcessPoolExecutor | None = None
        self._pending_by_requester: Counter[str | None] = Counter()

    def run_report(
        self,
        task: Callable[[Service], T],
        period: Period,
        tenant: str | None = None,
        *,
        requester: str | None = None,
        large: bool = False,
    ) -> T:
        """`task` must be picklable, and covers `period` and `tenant`. `requester` is a tenant."""
        with self._service.database.read() as connection:
            large = large or exceeds_span_count(connection, MAX_INLINE_SPANS, period, tenant)
        if not large:
            return task(self._service)
        with self._lock:
            over_tenant_limit = (
                requester is not None
                and self._pending_by_requester[requester] >= MAX_REPORTS_PER_TENANT
            )
            if over_tenant_limit or self._pending_by_requester.total() >= MAX_CONCURRENT_REPORTS:
                raise Problem("busy", "too many large reports are being made; try again soon")
            self._pending_by_requester[requester] += 1
        try:
            return self._submit_task(task).result()
        except BrokenProcessPool:
            detail = "the process that made the report was killed, perhaps for lack of memory"
            raise Problem("busy", detail) from None
        finally:
            with self._lock:
                self._pending_by_requester -= Counter([requester])

    def _submit_task(self, task: Callable[[Service], T]) -> Future[T]:
        service = self._service
        job = partial(_run_in_worker, task, service.store.clock())
        with self._lock:
            if self._pool is not None:
                with suppress(BrokenProcessPool):
                    return self._pool.submit(job)
            settings = service.settings, service.get_settings(BillingSettings)
            spawn = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(PROCESS_COUNT, spawn, _initialize_worker, settings)
            return self._pool.submit(job)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)


_worker_service: Service


def _initialize_worker(settings: Settings, billing: BillingSettings) -> None:
    global _worker_service
    _worker_service = Service(settings, billing)
    initialize_child_process(settings)
    gc.set_threshold(200_000)  # A report makes millions of rows, and no cycles.


def _run_in_worker(task: Callable[[Service], T], now: datetime) -> T:
    """Fix the clock at `now`, the submission time, so that queueing does not change the report."""
    _worker_service.store.clock = lambda: now
    return task(_worker_service)
