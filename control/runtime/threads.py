"""Runs a task at a fixed interval in a background thread."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from corepair.control.errors import Problem

log = logging.getLogger(__name__)

JOIN_TIMEOUT_SECONDS = 5


@contextmanager
def run_in_background(
    name: str, task: Callable[[], object], interval_seconds: float, backoff_seconds: float = 0
) -> Iterator[None]:
    """Call `task` after each interval until the context exits. No exception ends the thread.

    A `Problem` adds `backoff_seconds` to the next interval.
    """
    stop = Event()

    def run_loop() -> None:
        while not stop.wait(interval_seconds):
            try:
                task()
            except Problem:
                stop.wait(backoff_seconds)  # `Database` has already logged the outage.
            except Exception:
                log.exception("background task %s failed", name)

    thread = Thread(target=run_loop, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(JOIN_TIMEOUT_SECONDS)
