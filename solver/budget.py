"""The stopping criteria that all searches share: a time limit and a cancellation callback."""

import math
import time
from collections.abc import Callable
from typing import Literal

_POLL_INTERVAL_SECONDS = 0.05


class TimeBudget:
    """Searches call `is_exhausted` between steps. Once it returns True, it always does."""

    def __init__(
        self, seconds: float = math.inf, should_stop: Callable[[], bool] | None = None
    ) -> None:
        self.seconds = seconds
        self.stop_reason: Literal["time_limit", "stopped"] | None = None
        self._should_stop = should_stop
        self._start_time = self._next_poll_time = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        return max(self.seconds - self.elapsed_seconds, 0.0)

    def is_exhausted(self, needed_seconds: float = 0.0) -> bool:
        """Whether to stop instead of starting an uninterruptible step of `needed_seconds`."""
        if self.stop_reason is None:
            now = time.monotonic()
            if now - self._start_time + needed_seconds >= self.seconds:
                self.stop_reason = "time_limit"
            elif self._should_stop is not None and now >= self._next_poll_time:
                self._next_poll_time = now + _POLL_INTERVAL_SECONDS
                if self._should_stop():
                    self.stop_reason = "stopped"
        return self.stop_reason is not None
