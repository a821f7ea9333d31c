"""Lets the agent and its hook run on a machine without core scheduling.

Each prctl is still made, and fails. The cookies are kept in a file that all processes map.
"""

import mmap
import os
import threading
import time
from collections.abc import Iterable

from corepair.agents.node import cookies

MAX_THREAD_ID = 2**22


class MappedKernel(cookies.CoreScheduler):
    path = ""

    def __init__(self) -> None:
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT)
        os.ftruncate(descriptor, 8 * MAX_THREAD_ID)
        self.table = memoryview(mmap.mmap(descriptor, 0)).cast("Q")

    def read_cookies(self, threads: Iterable[int]) -> list[int]:
        super().read_cookies(threads)
        table, own = self.table, threading.get_native_id()
        return [table[thread or own] for thread in threads]

    def _call_prctl(self, command: int, thread: int) -> int:
        super().read_cookies([thread])
        own = threading.get_native_id()
        if command == cookies._CREATE:
            self.table[own] = time.monotonic_ns()
        elif command == cookies._SHARE_FROM:
            self.table[own] = self.table[thread]
        else:
            self.table[thread] = self.table[own]
        return 0


def install_shim(path: str) -> None:
    """Call before the rest of the agent is imported."""
    MappedKernel.path = path
    cookies.CoreScheduler = MappedKernel
