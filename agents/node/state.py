"""The agent's state directory: credentials, cached policy and the release marker."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from corepair.agents.node.files import write_atomically
from corepair.agents.node.policy import parse_policy
from corepair.agents.protocol import HostPolicy
from corepair.placement.errors import InputError

DEFAULT_STATE_DIRECTORY = Path("/var/lib/corepair-agent")
FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class Credentials:
    server: str
    host: str
    token: str = field(repr=False)
    ca_file: str | None = None


class StateDirectory:
    def __init__(self, directory: Path) -> None:
        self.path = directory
        self.policy_file = directory / "policy.json"
        self.credentials_file = directory / "credentials.json"
        self.released_file = directory / "released"

    def create_directory(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def hold_lock(self, name: str = "cookies", *, wait: bool = True) -> Iterator[None]:
        """Excludes other threads and processes. Raises BlockingIOError if locked and not `wait`."""
        descriptor = os.open(self.path / f"{name}.lock", os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield
        finally:
            os.close(descriptor)

    def is_running(self) -> bool:
        try:
            with self.hold_lock("run", wait=False):
                return False
        except BlockingIOError:
            return True

    @property
    def released(self) -> bool:
        return self.released_file.exists()

    def load_policy(self) -> HostPolicy | None:
        """Raises InputError if the cache exists but is invalid."""
        try:
            document = _load_document(self.policy_file)
            return None if document is None else parse_policy(document)
        except ValueError as error:
            raise InputError(f"{self.policy_file} is unusable: {error}") from None

    def save_policy(self, policy: HostPolicy) -> None:
        try:
            _save_document(self.policy_file, asdict(policy))
        except OSError:
            # On a full disk, a missing cache is safer than a stale one that would loosen cookies
            # after a restart.
            self.policy_file.unlink(missing_ok=True)
            raise

    def load_credentials(self) -> Credentials | None:
        try:
            document = _load_document(self.credentials_file)
            if document is None:
                return None
            server, host, token = (str(document[key]) for key in ("server", "host", "token"))
            return Credentials(server, host, token, document.get("ca_file"))
        except (ValueError, KeyError) as error:
            raise InputError(
                f"{self.credentials_file} is unusable ({error}); run `corepair-agent enrol --force`"
            ) from None

    def save_credentials(self, credentials: Credentials) -> None:
        _save_document(self.credentials_file, asdict(credentials))


def _load_document(path: Path) -> dict[str, Any] | None:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    if not isinstance(document, dict) or document.get("format") != FORMAT_VERSION:
        raise ValueError(f'expected a JSON object with "format": {FORMAT_VERSION}')
    return document


def _save_document(path: Path, document: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT_VERSION, **document}))
