"""The HTTP client of the API, used by the node agent, the Nova plugin and the CLI."""

import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import requests

from corepair import __version__
from corepair.placement.errors import InputError

Timeout = float | tuple[float, float]
"""Timeout in seconds: one value for both phases, or (connect, read)."""


class ServiceError(Exception):
    """Base class of request failures."""


class ServiceUnreachableError(ServiceError):
    """No valid response arrived, so the request may or may not have taken effect."""


class ServiceResponseError(ServiceError):
    """The service or a proxy returned an error status."""

    def __init__(self, status: int, document: Mapping[str, Any]) -> None:
        self.status = status
        self.document = document
        """The RFC 9457 problem details. Empty if the response had none."""
        self.code = str(document.get("code", ""))
        super().__init__(str(document.get("detail") or document.get("title") or f"HTTP {status}"))


def quote_path_segment(name: str) -> str:
    """Percent-encode `name` as one URL path segment."""
    return quote(name, safe="")


class ServiceClient:
    """Thread-safe. Never retries, and never follows a redirect.

    TLS is always verified, against `ca_file` if one is given. Create it after forking.
    """

    def __init__(
        self, url: str, token: str | None, *, ca_file: str | None = None, timeout: Timeout = (3, 30)
    ) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(f'"{url}" is not a URL such as https://corepair.example.org:8080')
        if token is not None and not (token.isascii() and token.isprintable()):
            raise InputError(
                "the token contains a line break, or a non-printable or non-ASCII character"
            )
        self.url = url.rstrip("/")
        self.token = token
        self.timeout = timeout
        # Read once: requests would otherwise search the environment and .netrc on every call.
        self._settings = requests.Session().merge_environment_settings(
            self.url, {}, None, ca_file or True, None
        )
        self._idle_sessions: list[requests.Session] = []
        self._lock = threading.Lock()

    def send_request(
        self,
        method: str,
        path: str,
        *,
        json: object = None,
        data: bytes | None = None,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Timeout | None = None,
    ) -> requests.Response:
        """Returns a 2xx or 304 response.

        Raises `ServiceResponseError` for any other status, and `ServiceUnreachableError` if there
        is no response.
        """
        request_headers = {"User-Agent": f"corepair/{__version__}", **(headers or {})}
        if self.token:
            request_headers["Authorization"] = f"Bearer {self.token}"
        session = self._acquire_session()
        try:
            response = session.request(
                method,
                self.url + path,
                json=json,
                data=data,
                params=params,
                headers=request_headers,
                timeout=timeout or self.timeout,
                allow_redirects=False,
                proxies=self._settings["proxies"],
                verify=self._settings["verify"],
            )
        except OSError as error:
            raise ServiceUnreachableError(
                f"cannot reach {self.url}: {_format_root_cause(error)}"
            ) from error
        finally:
            with self._lock:
                self._idle_sessions.append(session)
        if response.status_code < 300 or response.status_code == 304:
            return response
        try:
            document = response.json()
        except ValueError:
            document = None
        raise ServiceResponseError(
            response.status_code, document if isinstance(document, dict) else {}
        )

    def request_json(self, method: str, path: str, json: object = None, **options: Any) -> Any:
        """The JSON of a successful response, or None if it has no body."""
        response = self.send_request(method, path, json=json, **options)
        try:
            return response.json() if response.content else None
        except ValueError as error:
            raise ServiceUnreachableError(
                f"{self.url} did not respond with JSON; is it corepair?"
            ) from error

    def close(self) -> None:
        with self._lock:
            while self._idle_sessions:
                self._idle_sessions.pop().close()

    def _acquire_session(self) -> requests.Session:
        with self._lock:
            if self._idle_sessions:
                return self._idle_sessions.pop()
        session = requests.Session()
        session.trust_env = False
        return session


def _format_root_cause(error: BaseException) -> str:
    """The innermost exception's message: requests wraps "Connection refused" three times."""
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return str(error) or type(error).__name__
