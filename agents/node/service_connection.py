"""Policy polling and reporting, each in its own thread so that neither blocks a pass."""

import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace

from corepair.agents.client import ServiceClient, ServiceError, ServiceResponseError
from corepair.agents.node.policy import parse_policy
from corepair.agents.node.spool import Spool
from corepair.agents.node.state import Credentials, StateDirectory
from corepair.agents.protocol import (
    MAX_BATCHES_PER_DELIVERY,
    REPORT_INTERVAL_S,
    AgentReport,
    HostPolicy,
)
from corepair.placement.errors import InputError

POLICY_WAIT_S = 50
"""Below the 60 s idle timeout of most proxies."""
MAX_BACKOFF_S = 8
MAX_REPORT_AGE_S = 10
"""An older report is not sent, as it would hide that passes have stopped."""

log = logging.getLogger(__name__)


def create_client(credentials: Credentials) -> ServiceClient:
    return ServiceClient(credentials.server, credentials.token, ca_file=credentials.ca_file)


class ServiceConnection:
    def __init__(
        self,
        state: StateDirectory,
        spool: Spool,
        get_policy: Callable[[], HostPolicy | None],
        apply_policy: Callable[[HostPolicy], None],
    ) -> None:
        self._state, self._spool, self._get_policy, self._apply_policy = (
            state,
            spool,
            get_policy,
            apply_policy,
        )
        self._connection: tuple[Credentials, ServiceClient] | None = None
        self._latest_report: AgentReport | None = None
        self._sent_report: AgentReport | None = None
        self._sent_at = 0.0
        self._pass_completed = threading.Event()
        self._stopped = threading.Event()

    def start(self) -> None:
        for name, step in (("policy", self.fetch_policy), ("reports", self._send_when_due)):
            threading.Thread(
                target=self._run_with_backoff, args=(name, step), name=name, daemon=True
            ).start()

    def stop(self) -> None:
        self._stopped.set()
        self._pass_completed.set()

    def publish_report(self, report: AgentReport) -> None:
        self._latest_report = report
        self._pass_completed.set()

    def fetch_policy(self, wait_s: float = POLICY_WAIT_S) -> None:
        policy = self._get_policy()
        query = (
            {"lineage": policy.lineage, "serial": policy.serial, "tag": policy.tag}
            if policy
            else {}
        )
        document = self._get_client().request_json(
            "GET", "/v1/agent/policy", params={**query, "wait_s": wait_s}, timeout=(3, wait_s + 15)
        )
        if document is not None:
            self._apply_policy(parse_policy(document))

    def send_report(self, report: AgentReport) -> None:
        now = self._spool.read_clock()
        self._get_client().request_json(
            "POST", "/v1/agent/report", asdict(replace(report, sent_at=now))
        )
        self._sent_report, self._sent_at = report, now

    def send_samples(self, limit: int = MAX_BATCHES_PER_DELIVERY) -> None:
        """Sends one delivery, so that a large backlog does not delay reports."""
        paths, delivery = self._spool.build_delivery(limit)
        if not paths:
            return
        try:
            self._get_client().request_json("POST", "/v1/agent/samples", delivery)
        except ServiceResponseError as problem:
            if problem.status not in (400, 413, 422) or not problem.code:
                raise
            if len(paths) > 1:
                self.send_samples(limit=1)
                return
            log.error("dropping samples that the service rejected permanently: %s", problem)
        self._spool.remove_batches(paths)

    def _send_when_due(self) -> None:
        self._pass_completed.wait()
        self._pass_completed.clear()
        report, sent, now = self._latest_report, self._sent_report, self._spool.read_clock()
        interval_s = (
            policy.report_interval_s if (policy := self._get_policy()) else REPORT_INTERVAL_S
        )
        if report is None or now - report.sent_at > MAX_REPORT_AGE_S or self._stopped.is_set():
            return
        changed = sent is None or report != replace(sent, sent_at=report.sent_at)
        if changed or now - self._sent_at >= interval_s:
            self.send_report(report)
        self.send_samples()

    def _get_client(self) -> ServiceClient:
        # Read each time, so that a rotated token or a new enrolment needs no restart.
        credentials = self._state.load_credentials()
        if credentials is None:
            raise InputError("this host is not enrolled; run `corepair-agent enrol`")
        connection = self._connection
        if connection is None or connection[0] != credentials:
            connection = self._connection = (credentials, create_client(credentials))
        return connection[1]

    def _run_with_backoff(self, name: str, step: Callable[[], None]) -> None:
        failure_count, last_error = 0, ""
        while not self._stopped.is_set():
            started = time.monotonic()
            try:
                step()
            except Exception as error:
                if str(error) != last_error:
                    expected = isinstance(error, ServiceError | ValueError | OSError)
                    log.warning("%s: %s; retrying", name, error, exc_info=not expected)
                failure_count, last_error = min(failure_count + 1, 10), str(error)
                # Jitter, so that agents do not all reconnect to a restarted service at once.
                self._stopped.wait(random.uniform(0.25, 1) * min(2**failure_count, MAX_BACKOFF_S))
            else:
                if failure_count:
                    log.info("%s: recovered", name)
                failure_count, last_error = 0, ""
                self._stopped.wait(started + 0.1 - time.monotonic())
