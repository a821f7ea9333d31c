"""`corepair-agent run`: an enforcement pass every interval, and when the policy changes."""

import logging
import os
import socket
import threading
import time
from collections.abc import Mapping

from corepair import __version__
from corepair.agents.node.doctor import build_host_report
from corepair.agents.node.enforcer import Enforcer, Verdict
from corepair.agents.node.guest import Guest
from corepair.agents.node.hardware import is_schedstats_enabled
from corepair.agents.node.policy import is_older, merge_policy
from corepair.agents.node.sampler import Sampler
from corepair.agents.node.service_connection import ServiceConnection
from corepair.agents.node.spool import Spool
from corepair.agents.node.state import StateDirectory
from corepair.agents.protocol import (
    SAMPLE_INTERVAL_S,
    AgentReport,
    HostPolicy,
    HostReport,
    VMReport,
)
from corepair.placement.errors import InputError

PASS_INTERVAL_S = 1.5
SPOOL_INTERVAL_S = 30
"""The maximum time that a finished sample is buffered in memory."""

log = logging.getLogger(__name__)


class Daemon:
    def __init__(self, enforcer: Enforcer, state: StateDirectory) -> None:
        self.enforcer, self.state = enforcer, state
        self.policy: HostPolicy | None = None
        try:
            self.policy = state.load_policy()
        except InputError as error:
            log.error("%s; no cookie will change until the service sends a policy", error)
        self.spool = Spool(state.path / "spool")
        self.connection = ServiceConnection(
            state, self.spool, lambda: self.policy, self.apply_policy
        )
        self._sampler = Sampler()
        self._spans_split_at = self._spooled_at = self.spool.read_clock()
        self._vm_reports: dict[str, VMReport] = {}
        self._host_report: HostReport | None = None
        self._host_report_key: object = None
        self._wake = threading.Event()
        self._stopping = False

    def apply_policy(self, received: HostPolicy) -> None:
        if self.policy is not None and is_older(received, self.policy):
            log.warning(
                "received policy is older than the cached one; applying only stricter settings"
            )
        with self.state.hold_lock():
            self.policy = merge_policy(received, self.policy)
            self._wake.set()
            self.state.save_policy(self.policy)

    def run(self, interval_s: float = PASS_INTERVAL_S) -> None:
        """Run passes until `stop` is called. Cookies are left unchanged on exit."""
        self.connection.start()
        while not self._stopping:
            started = time.monotonic()
            self._wake.clear()
            try:
                self.connection.publish_report(self.run_pass())
            except (OSError, InputError) as error:
                log.error("the pass failed: %s", error)
            _notify_systemd("READY=1\nWATCHDOG=1")
            self._wake.wait(started + interval_s - time.monotonic())
        self.connection.stop()
        self._sampler.split_spans()
        self.spool.add_samples(self._sampler.pop_samples())

    def stop(self) -> None:
        """Takes no lock, so it is safe in a signal handler.

        `run` returns after the current interval.
        """
        self._stopping = True

    def run_pass(self) -> AgentReport:
        enforcer = self.enforcer
        with self.state.hold_lock():
            policy, released = self.policy, self.state.released
            verdicts = enforcer.run_pass(policy, repair=True, released=released)
        now = self.spool.read_clock()
        by_guest = {enforcer.guests[name]: verdict for name, verdict in verdicts.items()}
        self._update_vm_reports(by_guest, now)
        self._collect_samples(by_guest, now)
        inputs = (
            enforcer.rescanned_at,
            enforcer.hardware,
            released,
            enforcer.status_directory.error,
            len(self._vm_reports),
        )
        if self._host_report is None or (inputs, self.policy) != self._host_report_key:
            self._host_report_key = (inputs, self.policy)
            self._refresh_host_report(released)
            self._restore_cache()
        assert self._host_report is not None
        adopted, tag = (policy.adopted, policy.tag) if policy else (False, "")
        return AgentReport(
            now, self._host_report, tuple(self._vm_reports.values()), __version__, adopted, tag
        )

    def _refresh_host_report(self, released: bool) -> None:
        previous, self._host_report = (
            self._host_report,
            build_host_report(self.enforcer, released=released),
        )
        if previous is None or (previous.boundary, previous.cores) != (
            self._host_report.boundary,
            self._host_report.cores,
        ):
            log.info(
                "%d cores, with the %s boundary",
                self._host_report.cores,
                self._host_report.boundary,
            )
        for finding in self._host_report.findings:
            if previous is None or finding not in previous.findings:
                log.warning("%s. To fix it, %s.", finding.summary, finding.fix)

    def _restore_cache(self) -> None:
        """Rewrite the policy cache if it is missing or stale, as the hook reads it."""
        with self.state.hold_lock():
            try:
                cached = self.state.load_policy()
            except InputError:
                cached = None
            try:
                if self.policy is not None and cached != self.policy:
                    self.state.save_policy(self.policy)
            except OSError as error:
                log.error("the policy cannot be cached, so the hook is inactive: %s", error)

    def _update_vm_reports(self, verdicts: Mapping[Guest, Verdict], now: float) -> None:
        previous, self._vm_reports = self._vm_reports, {}
        for guest, verdict in verdicts.items():
            policy, status, old_report = guest.policy, guest.status, previous.get(guest.name)
            boundary, paired = (policy.boundary, policy.paired) if policy else (None, False)
            is_unchanged = (
                old_report is not None
                and not verdict.drifted
                and (old_report.isolation, old_report.boundary, old_report.paired)
                == (verdict.isolation, boundary, paired)
            )
            if (
                is_unchanged
                and old_report
                and (old_report.reason, old_report.vcpus) == (verdict.reason, status.vcpus)
            ):
                self._vm_reports[old_report.name] = old_report
                continue
            self._vm_reports[guest.name] = VMReport(
                name=guest.name,
                isolation=verdict.isolation,
                since=old_report.since if old_report and is_unchanged else now,
                boundary=boundary,
                paired=paired,
                reason=verdict.reason,
                repairs=(old_report.repairs if old_report else 0) + verdict.drifted,
                tenant=policy.tenant if policy else status.project,
                vcpus=status.vcpus,
                memory_mb=status.memory_mb,
            )
            log.log(
                logging.WARNING
                if verdict.drifted or verdict.isolation == "violated"
                else logging.INFO,
                "%r (%s) is %s%s",
                guest.name,
                boundary or "no policy",
                verdict.isolation,
                ": its cookies had drifted"
                if verdict.drifted
                else f": {verdict.reason}" * bool(verdict.reason),
            )
        for name, reason in self.enforcer.status_directory.unreadable.items():
            if name not in self.enforcer.guests:
                since = previous[name].since if name in previous else now
                self._vm_reports[name] = VMReport(name, "unprotected", since, reason=reason)

    def _collect_samples(self, verdicts: Mapping[Guest, Verdict], now: float) -> None:
        self._sampler.record_pass(verdicts, now, is_schedstats_enabled(self.enforcer.root))
        interval_s = self.policy.sample_interval_s if self.policy else SAMPLE_INTERVAL_S
        if now - self._spans_split_at >= interval_s:
            self._sampler.split_spans()
            self._spans_split_at = now
        if self._spans_split_at == now or now - self._spooled_at >= SPOOL_INTERVAL_S:
            self._spooled_at = now
            try:
                self.spool.add_samples(self._sampler.pop_samples())
            except OSError as error:
                log.error("samples cannot be spooled, so their time will be unobserved: %s", error)


def _notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
            notify_socket.sendto(
                message.encode(), "\0" + address[1:] if address[0] == "@" else address
            )
