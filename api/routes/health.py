"""Health probes and metrics. Their responses contain no host or tenant names."""

import os
from collections.abc import Iterator
from typing import Annotated, Literal

from fastapi import Depends, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import REGISTRY, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from pydantic import BaseModel

from corepair import __version__
from corepair.api.auth import RequestAuthenticator
from corepair.api.routing import OPERATOR_ROLES, PUBLIC, ServiceDependency, create_router
from corepair.control.errors import Problem
from corepair.control.registry import METRIC_COLLECTORS
from corepair.control.service import Service

router = create_router("Health", dependencies=[PUBLIC])

_PROXY_HEADERS = frozenset(
    {"forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"}
)


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str = __version__


@router.get("/healthz")
async def read_health() -> Health:
    """Liveness probe. It does not query the database."""
    return Health()


@router.get("/readyz")
def read_readiness(service: ServiceDependency) -> Health:
    """Readiness probe: the database is writable and this process's fleet cache is current."""
    service.database.require_writable()
    with service.store.open_view():
        return Health()


class _GaugeCollector(Collector):
    def __init__(self, service: Service, is_authorized: bool) -> None:
        self._service = service
        self._is_authorized = is_authorized

    def collect(self) -> Iterator[Metric]:
        is_up = self._is_authorized
        try:
            if self._is_authorized:
                for collect in METRIC_COLLECTORS:
                    yield from collect(self._service)
                self._service.database.require_writable()
        except Problem:
            is_up = False
        yield GaugeMetricFamily(
            "corepair_database_up", "Whether the database is writable", int(is_up)
        )


def _is_local_request(request: Request) -> bool:
    """Whether the peer address is loopback and the request has no proxy header."""
    is_loopback = request.client is not None and request.client.host in ("127.0.0.1", "::1")
    return is_loopback and _PROXY_HEADERS.isdisjoint(request.headers)


async def _authorize_scrape(request: Request, service: ServiceDependency) -> bool:
    """Require an operator, because metrics reveal host counts to tenants otherwise.

    Return False if the token cannot be checked because the database is unavailable.
    """
    is_public = service.settings.public_metrics
    if is_public or (is_public is None and _is_local_request(request)):
        return True
    try:
        principal = await service.get_singleton(RequestAuthenticator).authenticate_request(request)
    except Problem as problem:
        if problem.code == "database_unavailable":
            return False
        raise
    if principal.role not in OPERATOR_ROLES:
        raise Problem("forbidden", f"this needs the role {' or '.join(OPERATOR_ROLES)}")
    return True


@router.get("/metrics", response_class=PlainTextResponse)
def read_metrics(
    service: ServiceDependency, is_authorized: Annotated[bool, Depends(_authorize_scrape)]
) -> Response:
    """Prometheus metrics. Counters are summed over the workers of this server. A scraper on
    another machine needs a token with the role admin, reader or scheduler."""
    registry = CollectorRegistry()
    registry.register(_GaugeCollector(service, is_authorized))
    if is_authorized and "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    elif is_authorized:
        registry.register(REGISTRY)
    return Response(generate_latest(registry), media_type="text/plain; version=0.0.4")
