"""The enforcement pass: discover VMs, read and repair their cookies, and compute verdicts."""

import errno
import os
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from corepair.agents.node.cookie_planning import TrustDomain, find_unsafe_cookies, plan_assignments
from corepair.agents.node.cookies import UNTAGGED, CookieAssignment, CoreScheduler
from corepair.agents.node.files import read_kernel_file
from corepair.agents.node.guest import Guest, is_split, open_emulator
from corepair.agents.node.hardware import Hardware, read_hardware
from corepair.agents.node.libvirt import StatusDirectory
from corepair.agents.node.policy import match_domains
from corepair.agents.node.processes import Process, ProcessTable
from corepair.agents.node.topology import CPU_DIRECTORY
from corepair.agents.protocol import HostPolicy, Isolation, VMPolicy

RESCAN_INTERVAL_S = 60
"""The interval for rereading state that changes rarely and has no change notification."""
MAX_REPAIR_ROUNDS = 4
"""Per pass. Several can be needed, as a thread may start another before it is retagged."""
EXIT_GRACE_S = 30
"""How long an exited VM's auxiliary processes may keep its cookie without counting as host tasks.
"""


@dataclass(frozen=True, slots=True)
class Verdict:
    isolation: Isolation
    reason: str | None = None
    drifted: bool = False
    """This pass found the VM exposed, though the last left it isolated under the same policy."""


class Enforcer:
    """The caller holds the state directory's lock during a pass, since the hook runs passes too."""

    def __init__(self, root: Path, scheduler: CoreScheduler | None = None) -> None:
        self.root = root
        self.scheduler = scheduler or CoreScheduler()
        self.status_directory = StatusDirectory(root)
        self.process_table = ProcessTable(root / "proc")
        self.guests: dict[str, Guest] = {}
        """Keyed by the name of libvirt's status file, which is the domain name."""
        self.host_pids: list[int] = []
        self.rescanned_at = -float("inf")
        self._hardware: Hardware | None = None
        self._hardware_key: object = None
        self._policy: HostPolicy | None = None
        self._exit_deadlines: dict[int, float] = {}
        self._tagged_host_threads: list[int] | None = None
        self._host_cookies: set[int] = set()
        self._verdicts: dict[str, Verdict] = {}
        self._converged_hardware: object = None

    @property
    def hardware(self) -> Hardware:
        return self._hardware or self._refresh_hardware(rescan=True)

    def get_start_refusal(self, policy: HostPolicy, vm: VMPolicy) -> str | None:
        """Why the hardware rules out starting `vm`, or None. It reads no process."""
        hardware = replace(self.hardware, accepted_leaks=policy.accepted_leaks)
        return None if hardware.is_best_effort(vm) else hardware.get_boundary_error(vm.boundary)

    def run_pass(
        self, policy: HostPolicy | None, *, repair: bool | Collection[str], released: bool = False
    ) -> dict[str, Verdict]:
        """Return the verdict of each guest. `repair` may list the only guests to retag.

        A host that is released or not adopted is only observed.
        """
        previous = {name: guest.policy for name, guest in self.guests.items()}
        changed = self.discover_guests(policy)
        if released or policy is None or not policy.adopted:
            self._converged_hardware, self._verdicts = None, {}
            reason = "the host was released" if released else "the host is not adopted"
            return dict.fromkeys(self.guests, Verdict("unprotected", reason))
        hardware = self.hardware
        has_cookies = hardware.core_scheduling == "available"
        changed |= has_cookies and self._read_cookies()
        if not changed and self._converged_hardware == hardware:
            return self._verdicts

        exposed: set[str] = set()
        errors: dict[str, int] = {}
        converged = True
        if has_cookies:
            exposed = self._find_exposed_vms().keys() & self._verdicts.keys()
            if repair:
                converged, errors = self._repair_cookies(
                    None if repair is True else [g for n, g in self.guests.items() if n in repair]
                )
        # After a change of policy, the old cookies are out of date, which is not drift.
        if any(previous.get(name) != self.guests[name].policy for name in exposed):
            exposed = set()
        faults = self._find_exposed_vms() if has_cookies else {}
        verdicts = {
            name: self._compute_verdict(guest, faults.get(name), errors.get(name))
            for name, guest in self.guests.items()
        }
        drifted = {
            name: Verdict("enforced", drifted=True)
            for name in exposed
            if verdicts[name].isolation == self._verdicts[name].isolation == "enforced"
        }
        self._converged_hardware = hardware if converged and not faults else None
        self._verdicts = verdicts
        return verdicts | drifted

    def release_cookies(self, *, keep_one_each: bool) -> dict[str, int]:
        """Untag every VM, or with `keep_one_each` give each one cookie. Returns errnos by VM."""
        self.discover_guests(None)
        if self.hardware.core_scheduling == "denied":
            return dict.fromkeys(self.guests, errno.EPERM)
        if self.hardware.core_scheduling != "available":
            return {}
        failures: dict[str, int] = {}
        for _ in range(MAX_REPAIR_ROUNDS):
            self._read_cookies()
            unsafe_cookies = find_unsafe_cookies(self._list_domain_cookies(), self._host_cookies)
            failures = {}
            for name, guest in self.guests.items():
                cookies = {cookie for _, cookie in guest.domain_cookies}
                if keep_one_each:
                    done = len(cookies) == 1 and min(cookies) > 0 and not cookies & unsafe_cookies
                else:
                    done = cookies <= {UNTAGGED}
                if done:
                    continue
                threads = [thread for process in guest.processes for thread in process.threads]
                is_same_thread = _build_ownership_check([guest])
                if keep_one_each:
                    errors = self.scheduler.assign_cookies(
                        [CookieAssignment(threads)], is_same_thread
                    )
                else:
                    errors = self.scheduler.clear_cookies(threads, is_same_thread)
                failures[name] = max(errors.values(), default=errno.EAGAIN)
            if not failures:
                break
        self.scheduler.reschedule_cpus(
            cpu for core in self.hardware.topology.siblings for cpu in core
        )
        return failures

    def discover_guests(self, policy: HostPolicy | None) -> bool:
        """Refresh `hardware` and `guests`. Returns whether a VM or its policy changed."""
        now = time.monotonic()
        rescan = now - self.rescanned_at >= RESCAN_INTERVAL_S
        if rescan:
            self.rescanned_at, self._tagged_host_threads = now, None
        changed = policy is not self._policy
        self._policy = policy
        self._refresh_hardware(rescan)
        files_changed = self.status_directory.refresh_statuses()
        files_changed |= self._find_emulators(now)
        # libvirt rewrites a VM's status after it moves an auxiliary process into the VM's cgroup.
        processes_changed = self.process_table.refresh_processes(reread=files_changed or rescan)
        changed |= files_changed
        if changed or processes_changed or self._exit_deadlines:
            self._classify_processes(now)
        return changed

    def _refresh_hardware(self, rescan: bool) -> Hardware:
        core_scheduling = self.scheduler.probe_support()
        accepted_leaks = self._policy.accepted_leaks if self._policy else ()
        online_cpus = read_kernel_file(f"{self.root}/{CPU_DIRECTORY}/online")
        key = (core_scheduling, online_cpus, accepted_leaks)
        if rescan or self._hardware is None or key != self._hardware_key:
            self._hardware = read_hardware(self.root, core_scheduling, accepted_leaks)
            self._hardware_key = key
        return self._hardware

    def _find_emulators(self, now: float) -> bool:
        changed = False
        for name, guest in list(self.guests.items()):
            status = self.status_directory.statuses.get(name)
            if status is None or status.pid != guest.emulator.pid or guest.has_exited():
                for process in self.guests.pop(name).processes:
                    self._exit_deadlines[process.pid] = now + EXIT_GRACE_S
                self._verdicts.pop(name, None)
                changed = True
        for name in self.status_directory.statuses.keys() - self.guests.keys():
            status = self.status_directory.statuses[name]
            if not status.starting and (
                emulator := open_emulator(
                    self.process_table.proc, status, self.status_directory.get_mtime(name)
                )
            ):
                self.guests[name] = Guest(status, emulator)
                changed = True
        return changed

    def _classify_processes(self, now: float) -> None:
        emulators = {guest.emulator.pid for guest in self.guests.values()}
        auxiliary_pids = self.process_table.find_auxiliary_processes(emulators)
        self._exit_deadlines = {
            pid: deadline
            for pid, deadline in self._exit_deadlines.items()
            if deadline > now and pid in self.process_table.stats
        }
        policies = match_domains(self._policy, self.status_directory.statuses.values())
        excluded_pids = {os.getpid(), *self._exit_deadlines}
        for name, guest in self.guests.items():
            # An auxiliary process belongs to the VM until it exits, even if its parent exits first.
            processes = {
                pid: process
                for pid, process in guest.auxiliary_processes.items()
                if process.has_thread(pid) and pid not in emulators
            }
            for pid in auxiliary_pids.get(guest.emulator.pid, ()):
                if pid not in processes and (process := self.process_table.open_process(pid)):
                    processes[pid] = process
            status = self.status_directory.statuses[name]
            guest.update_inputs(status, policies.get(status.name), processes)
            excluded_pids.update(processes, [status.pid])
        self.host_pids = [pid for pid in self.process_table.stats if pid not in excluded_pids]

    def _read_cookies(self) -> bool:
        """Whether any domain's cookies, or the host's, changed."""
        if self._tagged_host_threads is None:
            # Main threads are read on every pass, and others once a rescan has found them tagged.
            threads = self.process_table.list_threads(self.host_pids)
            self._tagged_host_threads = [
                thread
                for thread, cookie in zip(
                    threads, self.scheduler.read_cookies(threads), strict=True
                )
                if cookie > 0 and thread not in self.process_table.stats
            ]
        previous = self._host_cookies
        cookies = self.scheduler.read_cookies(self.host_pids + self._tagged_host_threads)
        self._host_cookies = {cookie for cookie in cookies if cookie > 0}
        changes = [guest.read_cookies(self.scheduler) for guest in self.guests.values()]
        return any(changes) or self._host_cookies != previous

    def _list_domain_cookies(self) -> list[tuple[TrustDomain, int]]:
        return [pair for guest in self.guests.values() for pair in guest.domain_cookies]

    def _find_exposed_vms(self) -> dict[str, str]:
        """The reason for each VM whose cookies, as last read, do not isolate it."""
        unsafe_cookies = find_unsafe_cookies(self._list_domain_cookies(), self._host_cookies)
        faults = {}
        for name, guest in self.guests.items():
            cookies = {cookie for _, cookie in guest.domain_cookies}
            if min(cookies, default=0) < 0:
                faults[name] = f"its cookies cannot be read: {os.strerror(-min(cookies))}"
            elif UNTAGGED in cookies:
                faults[name] = "a thread has no cookie"
            elif cookies & self._host_cookies:
                faults[name] = "it shares a cookie with one of the host's tasks"
            elif cookies & unsafe_cookies:
                faults[name] = "it shares a cookie with another trust domain"
        return faults

    def _repair_cookies(self, selected_guests: list[Guest] | None) -> tuple[bool, dict[str, int]]:
        """Returns whether the cookies converged, and the errno of each VM whose tagging failed."""
        errors: dict[int, int] = {}
        keep_majority = selected_guests is None
        for _ in range(MAX_REPAIR_ROUNDS):
            # Only domains that are exposed or have several cookies need a per-thread check.
            domain_cookies = set(self._list_domain_cookies())
            unsafe_cookies = find_unsafe_cookies(domain_cookies, self._host_cookies)
            first_cookies: dict[TrustDomain, int] = {}
            invalid_domains = {
                domain
                for domain, cookie in domain_cookies
                if cookie in unsafe_cookies
                or (
                    domain.needs_single_cookie
                    and first_cookies.setdefault(domain, cookie) != cookie
                )
            }
            affected_guests = [
                guest
                for guest in self.guests.values()
                if any(domain in invalid_domains for domain, _ in guest.domain_cookies)
            ]
            movable = (
                None
                if selected_guests is None
                else {t.id for guest in selected_guests for t in guest.iterate_threads()}
            )
            threads = [thread for guest in affected_guests for thread in guest.iterate_threads()]
            assignments = plan_assignments(
                threads, self._host_cookies, keep_majority=keep_majority, movable=movable
            )
            if not assignments and keep_majority:
                assignments = plan_assignments(
                    threads, self._host_cookies, keep_majority=False, movable=movable
                )
            if not assignments:
                return True, {}
            errors = self.scheduler.assign_cookies(
                assignments, _build_ownership_check(affected_guests)
            )
            keep_majority = False
            for guest in affected_guests if selected_guests is None else selected_guests:
                guest.read_cookies(self.scheduler)
        return False, {
            name: errors[thread.id]
            for name, guest in self.guests.items()
            for thread in guest.iterate_threads()
            if thread.id in errors
        }

    def _compute_verdict(self, guest: Guest, fault: str | None, error: int | None) -> Verdict:
        hardware, policy = self.hardware, guest.policy
        # By the rule every host serves `host`, paired or not, so the hook must not refuse it.
        promised = policy is not None and (
            policy.boundary != "host" or (policy.paired and hardware.boundary != "host")
        )
        if hardware.boundary == "host":
            fault = hardware.core_scheduling_error
        elif fault and error:
            fault += f", and tagging failed: {os.strerror(error)}"
        elif (
            hardware.boundary == "vm"
            and is_split(policy)
            and len(guest.status.vcpu_threads) < guest.status.vcpus
        ):
            fault = fault or "libvirt does not name a thread for each vCPU"
        if fault is None and policy is not None and hardware.is_best_effort(policy):
            promised = False
        fault = fault or hardware.get_boundary_error(policy.boundary if policy else "vm")
        if fault is None:
            return Verdict("enforced")
        return Verdict("violated" if promised else "unprotected", fault)


def _build_ownership_check(guests: Iterable[Guest]) -> Callable[[int], bool]:
    """Return a predicate: whether a thread still belongs to the process in which it was listed."""
    owners: dict[int, Process] = {
        thread: process
        for guest in guests
        for process in guest.processes
        for thread in process.threads
    }
    return lambda thread: owners[thread].has_thread(thread)
