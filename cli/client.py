"""The commands' client for the service. Every failure becomes an `InputError`."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any
from urllib import parse

from corepair.cli.output import show_progress
from corepair.placement.errors import InputError

if TYPE_CHECKING:
    from corepair.agents.client import ServiceClient

_TIMEOUT_SECONDS = (5, 600)
"""The connect and read timeouts: loading a large fleet takes minutes."""
_POLL_RETRY_TIMEOUT_SECONDS = 60
"""How long polling continues while the service is unavailable."""
_PAGE_SIZE = 1000


class RequestError(InputError):
    """`status` is None if there was no response. `document` is the response's problem details."""

    def __init__(
        self, message: str, status: int | None = None, document: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.document = document or {}


def connect_to_service(server_url: str | None) -> "OperatorClient":
    """`server_url` defaults to COREPAIR_SERVER."""
    from corepair.agents.client import ServiceClient

    url = server_url or os.environ.get("COREPAIR_SERVER")
    if not url:
        raise InputError("name the service with --server URL, or set COREPAIR_SERVER")
    token = os.environ.get("COREPAIR_TOKEN", "").strip() or None
    ca_file = os.environ.get("COREPAIR_CA_FILE")
    return OperatorClient(
        ServiceClient(url.strip(), token, ca_file=ca_file, timeout=_TIMEOUT_SECONDS)
    )


def quote_path_segment(name: str) -> str:
    return parse.quote(name, safe="")


class OperatorClient:
    """Methods return the decoded JSON response. Query values that are None are omitted."""

    def __init__(self, client: "ServiceClient") -> None:
        self._client = client

    def request_json(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        with self._translate_errors():
            return self._client.request_json(method, path, body, **options)

    def get(self, path: str, /, **query: Any) -> Any:
        return self.request_json("GET", path, params=query)

    def post(self, path: str, body: object = None, /, **query: Any) -> Any:
        return self.request_json("POST", path, body, params=query)

    def put(self, path: str, body: object = None, /, **query: Any) -> Any:
        return self.request_json("PUT", path, body, params=query)

    def delete(self, path: str, /, **query: Any) -> Any:
        return self.request_json("DELETE", path, params=query)

    def get_for_update(self, path: str) -> tuple[Any, dict[str, str]]:
        """Also return the headers that make a later write fail after a concurrent change."""
        with self._translate_errors():
            response = self._client.send_request("GET", path)
        return response.json(), {"If-Match": response.headers["ETag"]}

    def download(self, path: str, /, **query: Any) -> bytes:
        with self._translate_errors():
            return self._client.send_request("GET", path, params=query).content

    def iter_items(self, path: str, /, **query: Any) -> Iterator[Any]:
        """Yield the items of every page."""
        after = None
        while True:
            page = self.get(path, **{"limit": _PAGE_SIZE, **query, "after": after})
            yield from page["items"]
            if (after := page["next"]) is None:
                return

    def wait_for_job(self, job: Mapping[str, Any]) -> Any:
        """Return the result of `job`. KeyboardInterrupt cancels the job."""
        path = f"/v1/jobs/{job['id']}"
        try:
            with show_progress("waiting for a worker") as update_progress:
                while job["state"] in ("queued", "running"):
                    if job["state"] == "running":
                        update_progress(job["message"] or "working", job["progress"])
                    job = self.get_with_retry(path, wait=1)
        except KeyboardInterrupt:
            with suppress(RequestError):
                self.post(path + "/cancel")
            raise
        if job["state"] == "cancelled":
            raise InputError(f"job {job['id']} was cancelled")
        if job["state"] != "succeeded":
            raise InputError(f"job {job['id']} failed: {job['error']}")
        return job["result"]

    def get_with_retry(self, path: str, /, **query: Any) -> Any:
        """Like `get`, but retries during a restart of the service or of its database."""
        deadline = time.monotonic() + _POLL_RETRY_TIMEOUT_SECONDS
        while True:
            try:
                return self.get(path, **query)
            except RequestError as error:
                if error.status not in (None, 502, 503, 504) or time.monotonic() > deadline:
                    raise
            time.sleep(1)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from corepair.agents.client import ServiceResponseError, ServiceUnreachableError

        url = self._client.url
        try:
            yield
        except ServiceUnreachableError as error:
            raise RequestError(str(error)) from error
        except ServiceResponseError as problem:
            message = str(problem)
            if not problem.code:
                message = f"{url} answered HTTP {problem.status}, and not as corepair does"
            elif problem.status == 401 and self._client.token is None:
                message = f"{url} needs a token: set COREPAIR_TOKEN"
            elif problem.status == 401:
                message = f"{url} refused COREPAIR_TOKEN: {message}"
            raise RequestError(message, problem.status, problem.document) from problem
