"""Reads processes from /proc, and attributes each to a VM or to the host."""

import os
import re
import resource
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from corepair.agents.node.files import read_kernel_file

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")

_PF_KTHREAD = 0x00200000
_KERNEL_WORKER = re.compile(r"(?:vhost-|kvm-pit/)(\d+)")
# The cgroup that libvirt gives a VM and its auxiliary processes, with systemd and without.
_VM_CGROUP = re.compile(r":(/.*?(?:/machine-qemu[^/\n]*\.scope|\.libvirt-qemu))(?:/|$)", re.M)


class ProcessStat(NamedTuple):
    name: str
    state: str
    parent: int
    in_kernel: bool
    cpu_ticks: int
    started: int
    """In ticks since boot."""


def read_stat(path: str, dir_fd: int | None = None) -> ProcessStat | None:
    head, _, tail = read_kernel_file(path, dir_fd).rpartition(") ")
    fields = tail.split(" ", 20)
    if len(fields) < 20:
        return None
    return ProcessStat(
        head.partition("(")[2],
        fields[0],
        int(fields[1]),
        bool(int(fields[6]) & _PF_KTHREAD),
        int(fields[11]) + int(fields[12]),
        int(fields[19]),
    )


class Process:
    """Keeps a process's task directory open, which identifies it even if its pid is reused.

    Raises OSError if there is no such process.
    """

    def __init__(self, proc: Path, pid: int) -> None:
        self.pid = pid
        self.threads: list[int] = []
        self._task_directory_fd = -1
        self._task_directory_fd = os.open(f"{proc}/{pid}/task", os.O_RDONLY | os.O_DIRECTORY)
        self.refresh_threads()

    def __del__(self) -> None:
        if self._task_directory_fd >= 0:
            os.close(self._task_directory_fd)

    def refresh_threads(self) -> None:
        """Refresh `threads`, which is empty once the process has exited."""
        try:
            self.threads = [int(name) for name in os.listdir(self._task_directory_fd)]  # noqa: PTH208
        except (FileNotFoundError, ProcessLookupError):
            self.threads = []

    def has_thread_count_changed(self) -> bool:
        # A tenth of the cost of a listing: the directory has two links, and one for each thread.
        try:
            return os.fstat(self._task_directory_fd).st_nlink != len(self.threads) + 2
        except (FileNotFoundError, ProcessLookupError):
            return True

    def has_thread(self, thread: int) -> bool:
        return os.access(str(thread), os.F_OK, dir_fd=self._task_directory_fd)

    def read_thread_file(self, thread: int, name: str) -> str:
        return read_kernel_file(f"{thread}/{name}", self._task_directory_fd)

    def read_stat(self) -> ProcessStat | None:
        return read_stat(f"{self.pid}/stat", self._task_directory_fd)


class ProcessTable:
    """All processes. Each is read once, when it first appears."""

    def __init__(self, proc: Path) -> None:
        # Each of a VM's processes takes a descriptor.
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
        self.proc = proc
        self.stats: dict[int, ProcessStat] = {}
        """Omits kernel threads, except the vhost and PIT workers of a process."""
        self._cgroups: dict[int, str] = {}
        self._listed: set[str] = set()

    def refresh_processes(self, *, reread: bool) -> bool:
        """Whether `stats` changed. `reread` finds processes that moved to another cgroup."""
        listed = set(os.listdir(self.proc))  # noqa: PTH208
        exited, new = self._listed - listed, listed - self._listed
        self._listed = listed
        changed = False
        for pid in map(int, filter(str.isdigit, exited)):
            changed |= self._remove_process(pid)
        for pid in {*map(int, filter(str.isdigit, new)), *(self.stats if reread else ())}:
            changed |= self._remove_process(pid)
            stat = read_stat(f"{self.proc}/{pid}/stat")
            if stat is None or (stat.in_kernel and not _KERNEL_WORKER.fullmatch(stat.name)):
                if stat and stat.parent and stat.name == "kthreadd":
                    self._listed.discard(str(pid))  # The thread has not been named yet.
                continue
            changed = True
            self.stats[pid] = stat
            if cgroup := _VM_CGROUP.search(read_kernel_file(f"{self.proc}/{pid}/cgroup")):
                self._cgroups[pid] = cgroup[1]
        return changed

    def _remove_process(self, pid: int) -> bool:
        self._cgroups.pop(pid, None)
        return self.stats.pop(pid, None) is not None

    def find_auxiliary_processes(self, emulators: Iterable[int]) -> Mapping[int, list[int]]:
        """For each emulator: its descendants, its kernel workers and the rest of its cgroup."""
        owners = {pid: pid for pid in emulators}
        cgroups = {self._cgroups[pid]: pid for pid in owners if pid in self._cgroups}
        pids_by_emulator = defaultdict(list)
        # Oldest first, so a parent comes before its children and a reused pid is never taken for a
        # parent.
        seen = set()
        for pid, stat in sorted(self.stats.items(), key=lambda item: (item[1].started, item[0])):
            seen.add(pid)
            if pid in owners:
                continue
            worker = _KERNEL_WORKER.fullmatch(stat.name) if stat.in_kernel else None
            parent = int(worker[1]) if worker else stat.parent
            owner = owners.get(parent) if parent in seen else None
            if owner := owner or cgroups.get(self._cgroups.get(pid, "")):
                owners[pid] = owner
                pids_by_emulator[owner].append(pid)
        return pids_by_emulator

    def open_process(self, pid: int) -> Process | None:
        """Open the process listed under `pid`. None if it has exited or the pid was reused."""
        try:
            process = Process(self.proc, pid)
        except (FileNotFoundError, ProcessLookupError):
            return None
        stat = process.read_stat()
        return process if stat and stat.started == self.stats[pid].started else None

    def list_threads(self, pids: Iterable[int]) -> list[int]:
        threads: list[int] = []
        for pid in pids:
            try:
                threads += map(int, os.listdir(f"{self.proc}/{pid}/task"))  # noqa: PTH208
            except OSError:
                continue
        return threads
