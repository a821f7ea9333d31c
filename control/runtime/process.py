"""Initialization of the service's long-lived processes."""

import gc
import multiprocessing
import os
import signal
from threading import Thread

from corepair.control.runtime.logs import configure_logging
from corepair.control.settings import Settings

GC_GENERATION_0_THRESHOLD = 20_000
"""At Python's default of 700, the collector rescans a large fleet repeatedly while it loads."""


def initialize_process(settings: Settings) -> None:
    configure_logging(settings.log_level)
    gc.set_threshold(GC_GENERATION_0_THRESHOLD, 10, 20)


def initialize_child_process(settings: Settings) -> None:
    """For a `multiprocessing` child. It ignores SIGINT, and terminates when its parent exits."""

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=end_with_parent, daemon=True).start()
    initialize_process(settings)
