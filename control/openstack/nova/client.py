"""HTTP client for Nova and Placement, on openstacksdk sessions.

Responses are decoded directly into records: an SDK resource object costs milliseconds per server.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any, Literal, TypeVar
from urllib.parse import parse_qs, urlsplit

import msgspec
import requests

from corepair import __version__
from corepair.control.openstack.nova.records import Heartbeat, assume_utc
from corepair.placement.errors import InputError

T = TypeVar("T")
ServiceType = Literal["compute", "placement"]

MIN_NOVA_VERSION = (2, 87)
"""Also the last microversion that shows a hypervisor's topology.

It restarts an evacuated server.
"""
SCHEDULER_HINTS_NOVA_VERSION = (2, 100)
"""The first microversion that shows a server's scheduler hints."""
PLACEMENT_VERSION = "1.18"
TIMEOUT_SECONDS = 120


class CloudError(InputError):
    """`status` is None if no response arrived; the request may still have taken effect."""

    def __init__(self, message: str, status: int | None = None, fault: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.fault = fault
        """Nova's name for the error, such as itemNotFound. A proxy's error has none."""


class _Link(msgspec.Struct):
    rel: str
    href: str


@cache
def _build_envelope_type(key: str, body_type: Any) -> Any:
    fields: list[Any] = [("body", body_type), ("links", tuple[_Link, ...], ())]
    links_key = "links" if key == "instanceActions" else key + "_links"
    return msgspec.defstruct("Envelope", fields, rename={"body": key, "links": links_key})


class CloudClient:
    def __init__(self, connection: Any) -> None:
        self.connection = connection

    @cached_property
    def max_microversion(self) -> tuple[int, ...]:
        endpoint_data = self._call_sdk("Nova", lambda: self.connection.compute.get_endpoint_data())
        max_version = tuple(endpoint_data.max_microversion or (2, 1))
        if max_version < MIN_NOVA_VERSION:
            raise CloudError(
                f"Nova offers API {format_version(max_version)}, "
                f"and corepair needs {format_version(MIN_NOVA_VERSION)}"
            )
        return max_version

    def read_clock_lower_bound_ms(self) -> int:
        """A lower bound on the timestamp of any change that Nova makes from now on.

        It is the oldest heartbeat of a running conductor, so it lags by up to `report_interval`.
        Conductors timestamp servers with the same clocks, which may differ from the local one.
        """
        conductors = self.get_resource(
            "/os-services", "services", list[Heartbeat], {"binary": "nova-conductor"}
        )
        timestamps = [
            timestamp.timestamp()
            for conductor in conductors
            if conductor.state == "up" and (timestamp := assume_utc(conductor.updated_at))
        ]
        if not timestamps:
            raise CloudError("GET /os-services shows no nova-conductor that is up")
        return int(min(timestamps) * 1000)

    def send_request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: object = None,
        service: ServiceType = "compute",
    ) -> requests.Response:
        if service == "placement":
            name, version = "Placement", PLACEMENT_VERSION
        else:
            preferred_version = (
                SCHEDULER_HINTS_NOVA_VERSION
                if method == "GET" and path.startswith("/servers")
                else MIN_NOVA_VERSION
            )
            name, version = "Nova", format_version(min(preferred_version, self.max_microversion))
        response: requests.Response = self._call_sdk(
            name,
            lambda: getattr(self.connection, service).request(
                path,
                method,
                params=query,
                json=body,
                microversion=version,
                raise_exc=False,
                # Actions are not idempotent, so only GET is retried.
                connect_retries=1 if method == "GET" else 0,
                status_code_retries=0,
            ),
        )
        if not response.ok:
            fault, message = _parse_fault(response)
            raise CloudError(
                f"{name} answered {method} {path} with {response.status_code}: {message}",
                response.status_code,
                fault,
            )
        return response

    def get_resource(
        self,
        path: str,
        key: str,
        body_type: type[T],
        query: Mapping[str, Any] | None = None,
        service: ServiceType = "compute",
    ) -> T:
        body: T = self._get_page(path, key, body_type, query, service).body
        return body

    def list_resources(
        self,
        path: str,
        key: str,
        body_type: type[T],
        query: Mapping[str, Any] | None = None,
        get_marker: Callable[[T], str | None] | None = None,
    ) -> Iterator[T]:
        """Yield every item of a paginated list.

        Only the marker of a `next` link is used, because proxies rewrite its URL. Nova links only
        full pages, and drops rows from some lists after applying its limit. For those lists,
        `get_marker` returns an item's marker, to continue after a page without a link.
        """
        query, used_markers = dict(query or {}), set()
        while True:
            page = self._get_page(path, key, list[body_type], query, "compute")  # type: ignore[valid-type]
            if next_urls := [link.href for link in page.links if link.rel == "next"]:
                marker = parse_qs(urlsplit(next_urls[0]).query).get("marker", [None])[0]
                if marker is None or marker in used_markers:
                    raise CloudError(f"Nova's pages of {path} do not advance")
            else:
                marker = get_marker(page.body[-1]) if get_marker and page.body else None
                if marker in used_markers:
                    return  # The page repeats an earlier one.
            yield from page.body
            if marker is None:
                return
            used_markers.add(marker)
            query["marker"] = marker

    def _get_page(
        self,
        path: str,
        key: str,
        body_type: Any,
        query: Mapping[str, Any] | None,
        service: ServiceType,
    ) -> Any:
        content = self.send_request("GET", path, query, service=service).content
        try:
            return msgspec.json.decode(
                content, type=_build_envelope_type(key, body_type), strict=False
            )
        except msgspec.DecodeError as error:
            raise CloudError(f"cannot decode the response to GET {path}: {error}") from error

    @staticmethod
    def _call_sdk(name: str, call: Any) -> Any:
        from keystoneauth1.exceptions import ClientException
        from openstack.exceptions import SDKException

        try:
            return call()
        except (ClientException, SDKException) as error:
            raise CloudError(f"cannot use {name}: {error}") from error


def connect_to_cloud(name: str | None) -> CloudClient:
    """Connect to cloud `name` of clouds.yaml or, if `name` is None, use the OS_* variables."""
    from openstack.config import OpenStackConfig
    from openstack.connection import Connection

    def open_connection() -> Connection:
        region = OpenStackConfig(app_name="corepair", app_version=__version__).get_one(name)
        region.config["api_timeout"] = region.config.get("api_timeout") or TIMEOUT_SECONDS
        return Connection(config=region)

    description = (
        f'the cloud "{name}" of clouds.yaml' if name else "the cloud of the OS_* variables"
    )
    return CloudClient(CloudClient._call_sdk(description, open_connection))


def format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _parse_fault(response: requests.Response) -> tuple[str | None, str]:
    try:
        ((name, details),) = response.json().items()
        return name, str(details[0]["detail"] if name == "errors" else details["message"])[:500]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None, response.reason
