"""One running VM: its processes, its threads, and the trust domain that each belongs to."""

import time
from collections.abc import Iterator
from pathlib import Path

from corepair.agents.node.cookie_planning import Thread, TrustDomain
from corepair.agents.node.cookies import THREAD_EXITED, CoreScheduler
from corepair.agents.node.libvirt import DomainStatus
from corepair.agents.node.processes import TICKS_PER_SECOND, Process
from corepair.agents.protocol import VMPolicy
from corepair.placement.cpu_cost import PAIRED_THREADS, get_shared_domain
from corepair.placement.model import VM


def open_emulator(proc: Path, status: DomainStatus, mtime: float) -> Process | None:
    """The process that a status file names, or None if it exited and the file is stale."""
    try:
        process = Process(proc, status.pid)
    except (FileNotFoundError, ProcessLookupError):
        return None
    if status.vcpu_threads:
        return None if set(status.vcpu_threads.values()).isdisjoint(process.threads) else process
    # Fall back on the start time, which is less reliable because the wall clock can step.
    stat = process.read_stat()
    booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return process if stat and booted_at + stat.started / TICKS_PER_SECOND < mtime + 1 else None


def is_split(policy: VMPolicy | None) -> bool:
    return policy is not None and (policy.paired or policy.boundary == "process")


def get_joined_domain(policy: VMPolicy) -> str | None:
    """The domain that a VM shares with others, as the capacity rule counts it."""
    return get_shared_domain(
        VM(
            policy.name,
            policy.tenant,
            1,
            1,
            policy.boundary,
            paired=policy.paired,
            dedicated=policy.dedicated,
        )
    )


def assign_domains(
    status: DomainStatus, policy: VMPolicy | None
) -> tuple[TrustDomain, dict[int, TrustDomain]]:
    """The domain of a VM's threads, and of those vCPU threads that have another."""
    own_domain = "vm:" + status.name
    if policy is None:
        # It may be a `process` VM that is missing from the policy, so its cookies are not merged.
        return TrustDomain(own_domain, needs_single_cookie=False), {}
    if not is_split(policy):
        return TrustDomain(get_joined_domain(policy) or own_domain), {}
    group_size = 1 if policy.boundary == "process" else PAIRED_THREADS
    per_core = max(status.guest_threads_per_core, group_size)
    return TrustDomain(own_domain, "emulator"), {
        thread: TrustDomain(own_domain, f"core {vcpu // per_core}.{vcpu % per_core // group_size}")
        for vcpu, thread in status.vcpu_threads.items()
    }


class Guest:
    def __init__(self, status: DomainStatus, emulator: Process) -> None:
        self.status = status
        self.emulator = emulator
        self.auxiliary_processes: dict[int, Process] = {}
        self.policy: VMPolicy | None = None
        self.domain_cookies: frozenset[tuple[TrustDomain, int]] = frozenset()
        """The (trust domain, cookie or negated errno) pairs of the last read."""
        self._domain, self._vcpu_domains = assign_domains(status, None)
        self._threads: list[int] = []
        self._cookies: list[int] | None = None
        self._cookies_by_thread: dict[int, int] = {}

    @property
    def name(self) -> str:
        """The VM's name in reports: its id in the policy, or else libvirt's UUID or name."""
        if self.policy is not None:
            return self.policy.name
        return self.status.uuid if self.status.from_nova else self.status.name

    @property
    def processes(self) -> list[Process]:
        return [self.emulator, *self.auxiliary_processes.values()]

    def update_inputs(
        self, status: DomainStatus, policy: VMPolicy | None, auxiliary_processes: dict[int, Process]
    ) -> None:
        if (status, policy, auxiliary_processes) != (
            self.status,
            self.policy,
            self.auxiliary_processes,
        ):
            self.status, self.policy, self.auxiliary_processes = status, policy, auxiliary_processes
            self._domain, self._vcpu_domains = assign_domains(status, policy)
            self._cookies = None

    def get_thread_domain(self, thread: int) -> TrustDomain:
        return self._vcpu_domains.get(thread, self._domain)

    def has_exited(self) -> bool:
        if self.emulator.has_thread_count_changed():
            self.emulator.refresh_threads()
            self._cookies = None
        return not self.emulator.threads

    def read_cookies(self, scheduler: CoreScheduler) -> bool:
        """Read every thread's cookie. Returns whether `domain_cookies` changed."""
        # If the thread count is unchanged and no known thread has exited, there is no new thread.
        if (
            self._cookies is not None
            and not any(process.has_thread_count_changed() for process in self.processes)
            and scheduler.read_cookies(self._threads) == self._cookies
        ):
            return False
        for process in self.processes:
            process.refresh_threads()
        self._threads = [thread for process in self.processes for thread in process.threads]
        cookies = scheduler.read_cookies(self._threads)
        self._cookies_by_thread = {
            t: c for t, c in zip(self._threads, cookies, strict=True) if c != THREAD_EXITED
        }
        self._cookies = None if THREAD_EXITED in cookies else cookies
        previous = self.domain_cookies
        domain, vcpu_domains = self._domain, self._vcpu_domains
        self.domain_cookies = frozenset(
            (vcpu_domains.get(t, domain), c) for t, c in self._cookies_by_thread.items()
        )
        return self.domain_cookies != previous

    def iterate_threads(self) -> Iterator[Thread]:
        """Yield the threads whose cookies could be read."""
        for thread, cookie in self._cookies_by_thread.items():
            if cookie >= 0:
                yield Thread(thread, self.get_thread_domain(thread), cookie)
