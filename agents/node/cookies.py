"""Linux core scheduling, through prctl(PR_SCHED_CORE).

A cookie is read as a hash that the kernel reuses once the cookie is freed. Hashes are compared
among live threads only, and never stored.
"""

import contextlib
import ctypes
import errno
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from corepair.agents.protocol import CoreScheduling

UNTAGGED = 0
THREAD_EXITED = -errno.ESRCH

_PR_SCHED_CORE = 62
_GET, _CREATE, _SHARE_TO, _SHARE_FROM = range(4)
_SELF = 0
# Never the thread group: that would put a VM's split vCPUs on one cookie for a moment.
_THREAD = 0

# A pass makes thousands of reads. Keeping the interpreter's lock and declaring no argument types
# makes each one about three times cheaper.
_prctl = ctypes.PyDLL(None, use_errno=True).prctl
_blocking_prctl = ctypes.CDLL(None, use_errno=True).prctl
_blocking_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


@dataclass(frozen=True, slots=True)
class CookieAssignment:
    """Assigns one cookie to `threads`: that of `source_thread`, or a new one if that is None."""

    threads: Sequence[int]
    source_thread: int | None = None
    cookie: int = UNTAGGED
    """The cookie of `source_thread` when it was last read."""


class CoreScheduler:
    def probe_support(self) -> CoreScheduling:
        (cookie,) = self.read_cookies([_SELF])
        if cookie >= 0:
            return "available"
        if cookie == -errno.ENODEV:
            return "smt_off"
        return "unsupported" if cookie == -errno.EINVAL else "denied"

    def read_cookies(self, threads: Iterable[int]) -> list[int]:
        """Each thread's cookie, or the negated errno."""
        cookie = ctypes.c_uint64()
        address = ctypes.byref(cookie)
        return [
            -ctypes.get_errno()
            if _prctl(_PR_SCHED_CORE, _GET, thread, _THREAD, address)
            else cookie.value
            for thread in threads
        ]

    def assign_cookies(
        self, assignments: Iterable[CookieAssignment], is_same_thread: Callable[[int], bool]
    ) -> dict[int, int]:
        """Returns the errno of each thread that could not be tagged.

        `is_same_thread` is called just before each thread is tagged, to detect a reused id.
        """
        errors: dict[int, int] = {}

        def apply_assignments() -> None:
            for assignment in assignments:
                if assignment.source_thread is None:
                    error = self._call_prctl(_CREATE, _SELF)
                else:
                    error = self._call_prctl(_SHARE_FROM, assignment.source_thread)
                    # Skip the assignment if the source thread exited or changed its cookie since it
                    # was read.
                    if error or self.read_cookies([_SELF]) != [assignment.cookie]:
                        continue
                for thread in filter(is_same_thread, assignment.threads):
                    if failure := error or self._call_prctl(_SHARE_TO, thread):
                        errors[thread] = failure

        _run_in_temporary_thread(apply_assignments)
        return errors

    def clear_cookies(
        self, threads: Iterable[int], is_same_thread: Callable[[int], bool]
    ) -> dict[int, int]:
        """Untag `threads`.

        That needs an untagged source thread, so this process must be untagged.
        """
        source_thread = os.getpid()
        if self.read_cookies([source_thread]) != [UNTAGGED]:
            return dict.fromkeys(threads, errno.EBUSY)
        return self.assign_cookies(
            [CookieAssignment(list(threads), source_thread, UNTAGGED)], is_same_thread
        )

    def reschedule_cpus(self, cpus: Iterable[int]) -> None:
        """Force a reschedule on each of `cpus`. Call it after untagging.

        When the last cookie is freed, the kernel turns core scheduling off without waking the CPUs
        that it had forced idle. A vCPU pinned to one then stays runnable and never runs (seen on
        6.12).
        """

        def run_on_each_cpu() -> None:
            for cpu in cpus:
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(0, {cpu})

        _run_in_temporary_thread(run_on_each_cpu)

    def _call_prctl(self, command: int, thread: int) -> int:
        failed = _blocking_prctl(_PR_SCHED_CORE, command, thread, _THREAD, 0)
        return ctypes.get_errno() if failed else 0


def _run_in_temporary_thread(function: Callable[[], None]) -> None:
    """A thread can share only its own cookie, so `function` runs in a short-lived thread."""
    thread = threading.Thread(target=function, name="cookie-assignment")
    thread.start()
    thread.join()
