"""Caches the service's latest policy in a file that all scheduler workers share."""

import json
import logging
import os
import tempfile
import time
from pathlib import Path

from corepair.agents.client import ServiceClient
from corepair.agents.nova.protocol import POLICY_PATH, FilterPolicy, decode_policy

LOG = logging.getLogger(__name__)


class PolicyUnavailableError(Exception):
    """The cached policy is missing, invalid or expired."""


class PolicyCache:
    def __init__(self, path: Path, max_age_seconds: float) -> None:
        self.path = path
        self.max_age_seconds = max_age_seconds
        self._memory_copy: tuple[float, FilterPolicy] | None = None
        """The fetch time and the policy. Also used if the file cannot be written."""

    def refresh_policy(
        self, client: ServiceClient, timeout_seconds: float, min_age_seconds: float
    ) -> None:
        """Raises ServiceError or ValueError, leaving the cache unchanged."""
        if 0 <= time.time() - self._get_mtime() < min_age_seconds:
            return
        content = client.send_request("GET", POLICY_PATH, timeout=timeout_seconds).content
        policy = decode_policy(json.loads(content))
        try:
            self._write_file(content)
        except OSError as error:
            LOG.error("corepair: the cached policy will not outlast a restart: %s", error)
        self._memory_copy = (max(time.time(), self._get_mtime()), policy)

    def read_policy(self) -> FilterPolicy:
        mtime = self._get_mtime()
        if self._memory_copy is None or self._memory_copy[0] < mtime:
            try:
                policy = decode_policy(json.loads(self.path.read_bytes()))
            except (OSError, ValueError) as error:
                raise PolicyUnavailableError(f"{self.path} cannot be used: {error}") from error
            self._memory_copy = (mtime, policy)
        fetched_at, policy = self._memory_copy
        if (age := time.time() - fetched_at) > self.max_age_seconds:
            raise PolicyUnavailableError(
                f"the cached policy is {age:.0f} s old, past cache_max_age_seconds"
            )
        return policy

    def _get_mtime(self) -> float:
        try:
            return self.path.stat().st_mtime
        except OSError:
            return 0

    def _write_file(self, content: bytes) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=self.path.parent, prefix=self.path.name + ".")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            Path(name).replace(self.path)
        finally:
            Path(name).unlink(missing_ok=True)
