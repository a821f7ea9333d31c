"""Builds slow reports in background threads, so that their pages respond immediately."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from corepair.control.errors import Problem
from corepair.control.service import Service
from corepair.reports.report import Report

WAIT_TIMEOUT_SECONDS = 0.25
RESULT_TTL_SECONDS = 60
"""A finished report that was not fetched is discarded this long after its submission."""
MAX_PENDING_REPORTS = 32


class BackgroundReports:
    """There is one instance per process."""

    def __init__(self, _: Service) -> None:
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(2, "reports")
        self._submitted: dict[Hashable, tuple[float, Future[Report]]] = {}

    def poll_report(self, key: Hashable, build_report: Callable[[], Report]) -> Report | None:
        """Return the report for `key`, or None if it is still being built.

        Poll with the same `key`. It must include the scope of the callers that may read the report.
        """
        with self._lock:
            now = time.monotonic()
            self._submitted = {
                report_key: (submitted_at, future)
                for report_key, (submitted_at, future) in self._submitted.items()
                if not future.done() or now - submitted_at < RESULT_TTL_SECONDS
            }
            if key not in self._submitted:
                if (
                    sum(not future.done() for _, future in self._submitted.values())
                    >= MAX_PENDING_REPORTS
                ):
                    raise Problem("busy", f"{MAX_PENDING_REPORTS} reports are pending; retry later")
                self._submitted[key] = now, self._executor.submit(build_report)
            future = self._submitted[key][1]
        if not wait([future], WAIT_TIMEOUT_SECONDS).done:
            return None
        with self._lock:
            self._submitted.pop(key, None)
        return future.result()
