"""Selects hosts through the service, or from the cached policy while it is unavailable."""

import logging
import os
import threading
import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from corepair.agents.client import (
    ServiceClient,
    ServiceError,
    ServiceResponseError,
    ServiceUnreachableError,
)
from corepair.agents.nova.policy_cache import PolicyCache, PolicyUnavailableError
from corepair.agents.nova.protocol import (
    DECISIONS_PATH,
    SchedulingRequest,
    SchedulingResponse,
    decode_known_fields,
)

LOG = logging.getLogger(__name__)

REFRESH_TIMEOUT_SECONDS = 30
_INVALID_REQUEST_STATUSES = (400, 413, 422)
_TRANSIENT_STATUSES = (502, 503, 504)


@dataclass(frozen=True, slots=True)
class PluginOptions:
    """The [corepair] section of nova.conf, as defined in the `options` module."""

    url: str
    token: str | None
    token_file: str | None
    ca_file: str | None
    timeout_seconds: float
    retry_seconds: float
    cache_file: str
    cache_refresh_seconds: float
    cache_max_age_seconds: float
    break_glass_file: str


class SchedulingClient:
    """One instance is shared by all scheduler threads, and is inherited by forked workers."""

    def __init__(self, options: PluginOptions) -> None:
        self.options = options
        self.cache = PolicyCache(Path(options.cache_file), options.cache_max_age_seconds)
        self._clients: dict[tuple[int, str | None], ServiceClient] = {}
        self._refreshers: dict[int, threading.Thread] = {}
        self._last_refresh_failed = False
        self._backoff = (0.0, "")
        """The monotonic time until which the service is not called, and the last error."""

    def is_break_glass_active(self) -> bool:
        return os.access(self.options.break_glass_file, os.F_OK)

    def select_hosts(self, request: SchedulingRequest) -> SchedulingResponse:
        retry_at, last_error = self._backoff
        if time.monotonic() >= retry_at:
            try:
                return self._send_with_retry(request)
            except (ServiceError, OSError, ValueError) as error:
                self._log_rejected_token(error)
                if (
                    isinstance(error, ServiceResponseError)
                    and error.code
                    and error.status in _INVALID_REQUEST_STATUSES
                ):
                    return SchedulingResponse([], reason=str(error))
                last_error = str(error)
                if isinstance(error, ServiceUnreachableError):
                    self._backoff = (time.monotonic() + self.options.retry_seconds, last_error)
        try:
            response = self.cache.read_policy().select_hosts(request)
        except PolicyUnavailableError as error:
            return SchedulingResponse(
                [],
                reason=f"the service request failed ({last_error}), and {error}. To schedule "
                f"without isolation, create {self.options.break_glass_file}",
            )
        LOG.warning(
            "corepair: the service request failed for server %s (%s). By the cached policy %d "
            "hosts serve it. None is held.",
            request.server,
            last_error,
            len(response.hosts),
        )
        return response

    def start_cache_refresher(self) -> None:
        """Start this process's refresher unless it is running. Threads do not survive a fork."""
        if os.getpid() not in self._refreshers:
            thread = threading.Thread(
                target=self._run_refresh_loop, name="corepair-policy", daemon=True
            )
            if self._refreshers.setdefault(os.getpid(), thread) is thread:
                thread.start()

    def refresh_cache(self, timeout_seconds: float) -> None:
        """Refresh the cache, unless another worker did so recently. Never raises.

        Logs every rejection of the token, and the first of consecutive other failures.
        """
        try:
            fresh_seconds = self.options.cache_refresh_seconds * 0.9
            self.cache.refresh_policy(self._get_client(), timeout_seconds, fresh_seconds)
            self._last_refresh_failed = False
        except (ServiceError, OSError, ValueError) as error:
            self._log_rejected_token(error)
            if not self._last_refresh_failed:
                LOG.warning("corepair: cannot refresh the cached policy: %s", error)
            self._last_refresh_failed = True

    def _run_refresh_loop(self) -> None:
        while True:
            # Sleep first, so that no resolver or TLS lock is held when Nova forks.
            time.sleep(self.options.cache_refresh_seconds)
            self.refresh_cache(REFRESH_TIMEOUT_SECONDS)

    def _log_rejected_token(self, error: Exception) -> None:
        if isinstance(error, ServiceResponseError) and error.status in (401, 403):
            LOG.error(
                "corepair: %s rejected the token with HTTP %d (%s). Servers are scheduled by the "
                "cached policy until [corepair] %s gives a valid token with the scheduler role",
                self.options.url,
                error.status,
                error,
                "token_file" if self.options.token_file else "token",
            )

    def _send_with_retry(self, request: SchedulingRequest) -> SchedulingResponse:
        """The call is idempotent: a repeat returns the hold that the first attempt made."""
        try:
            return self._send_request(request)
        except (ServiceUnreachableError, ServiceResponseError) as error:
            if isinstance(error, ServiceResponseError) and (
                error.status not in _TRANSIENT_STATUSES or error.code == "awaiting_sync"
            ):
                raise
            LOG.warning("corepair: retrying the call for server %s: %s", request.server, error)
        return self._send_request(request)

    def _send_request(self, request: SchedulingRequest) -> SchedulingResponse:
        # asdict would copy every candidate name.
        body = {item.name: getattr(request, item.name) for item in fields(request)}
        body["group"] = request.group and asdict(request.group)
        document = self._get_client().request_json("POST", DECISIONS_PATH, body)
        if not isinstance(document, dict) or not isinstance(document.get("hosts"), list):
            raise ServiceUnreachableError(
                f"{self.options.url} did not return a corepair scheduling response"
            )
        response: SchedulingResponse = decode_known_fields(SchedulingResponse, document)
        return response

    def _get_client(self) -> ServiceClient:
        """The token's file is read each time, so that it can be rotated without a restart."""
        options = self.options
        token = (
            Path(options.token_file).read_text().strip() if options.token_file else options.token
        )
        key = (os.getpid(), token)
        client = self._clients.get(key)
        if client is None:
            client = ServiceClient(
                options.url, token, ca_file=options.ca_file, timeout=options.timeout_seconds
            )
            self._clients = {key: client}
        return client
