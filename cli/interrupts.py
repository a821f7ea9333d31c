"""Lets a search return its best solution on Ctrl-C."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def defer_first_interrupt() -> Iterator[Callable[[], bool]]:
    """Yield a predicate that is true after the first Ctrl-C. A second one ends the command."""

    def handle_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous_handler = signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield lambda: signal.getsignal(signal.SIGINT) is not handle_interrupt
    finally:
        signal.signal(signal.SIGINT, previous_handler)
