"""Building blocks for `api.routes`: role guards, dependencies and transactions.

Every route declares its roles through a parameter such as `caller: Operator`, or is `PUBLIC`.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeVar, get_args

from fastapi import APIRouter, Depends, Request, Response
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Query
from fastapi.requests import HTTPConnection
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from corepair.api.auth import RequestAuthenticator
from corepair.api.limits import JSON_LIMITS, limit_request_body
from corepair.control.auth.tokens import Principal
from corepair.control.errors import Problem
from corepair.control.service import Service
from corepair.control.settings import Role
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.errors import InputError, format_unknown_name

T = TypeVar("T")
ROLES: tuple[Role, ...] = get_args(Role)
OPERATOR_ROLES: tuple[Role, ...] = ("admin", "reader", "scheduler")


class _RoleGuard(HTTPBearer):
    def __init__(self, roles: tuple[Role, ...], large_body: bool) -> None:
        super().__init__(scheme_name="token", description="A corepair or Keystone token")
        self.roles = roles
        self.large_body = large_body

    async def __call__(self, request: HTTPConnection) -> Any:
        return request.state.principal


def allow_roles(*roles: Role, large_body: bool = False) -> Any:
    """Return a dependency for `Annotated[Principal, ...]` that admits only `roles`.

    No role is implied, not even admin. With `large_body`, the body limit is that of a fleet file.
    """
    return Depends(_RoleGuard(roles, large_body))


async def _allow_anonymous() -> None:
    pass


PUBLIC = Depends(_allow_anonymous)
"""Put it in `dependencies` of a route that needs no token or authenticates on its own."""


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(_get_service)]
Admin = Annotated[Principal, allow_roles("admin")]
Operator = Annotated[Principal, allow_roles(*OPERATOR_ROLES)]
"""A principal that may read the whole fleet."""


class GuardedRoute(APIRoute):
    """Checks the token, role, rate limit and Content-Length before the body is read."""

    @property
    def _guard(self) -> _RoleGuard | None:
        calls = [dependency.call for dependency in self.dependant.dependencies]
        guards = [call for call in calls if isinstance(call, _RoleGuard)]
        if len(guards) + (_allow_anonymous in calls) != 1:
            raise TypeError(f"{self.path} must have one allow_roles(...), or be PUBLIC")
        return guards[0] if guards else None

    @property
    def roles(self) -> tuple[Role, ...] | None:
        """The roles that may call this route, or None if it is public."""
        return self._guard.roles if self._guard else None

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, guard = super().get_route_handler(), self._guard
        parameters = [
            parameter.alias
            for parameter in get_flat_params(self.dependant)
            if isinstance(parameter.field_info, Query)
        ]

        is_file = guard is not None and guard.large_body
        media_types = (self.openapi_extra or {}).get("requestBody", {}).get("content", {})
        delimiter_limits = () if "text/csv" in media_types else JSON_LIMITS

        async def handle_guarded_request(request: Request) -> Response:
            service: Service = request.app.state.service
            max_mb = service.settings.max_fleet_mb if is_file else service.settings.max_body_mb
            if guard is not None:
                principal = request.state.principal = await service.get_singleton(
                    RequestAuthenticator
                ).authenticate_request(request)
                if principal.role not in guard.roles:
                    raise Problem("forbidden", f"this needs the role {' or '.join(guard.roles)}")
                if principal.role != "agent":  # An agent may be newer than the service.
                    _reject_unknown_query_parameters(request, parameters)
            return await handle(
                limit_request_body(request, max_mb, delimiter_limits, is_file=is_file)
            )

        return handle_guarded_request


def _reject_unknown_query_parameters(request: Request, parameters: list[str]) -> None:
    """Otherwise a misspelt `?tenant=` could widen a listing or delete another tenant's VM."""
    for name in request.query_params:
        if name not in parameters:
            raise InputError(
                format_unknown_name("query parameter", ascii(name[:100])[1:-1], parameters)
            )


def create_router(tag: str, **options: Any) -> APIRouter:
    """Create a router whose operation ids are its function names. Add it to `app.API_ROUTERS`."""
    return APIRouter(
        tags=[tag],
        route_class=GuardedRoute,
        generate_unique_id_function=lambda route: route.name,
        **options,
    )


async def commit_transaction(
    service: Service, caller: Principal, operation: Callable[[FleetTransaction], T]
) -> T:
    """Run `operation` in a fleet transaction from an async route.

    After a `busy` timeout the transaction may still commit.
    """
    timeout_seconds = service.settings.lock_timeout_seconds
    try:
        async with asyncio.timeout(timeout_seconds):
            return await asyncio.wrap_future(service.store.submit_write(caller.actor, operation))
    except TimeoutError:
        raise Problem(
            "busy", f"no commit within {timeout_seconds:g} s; send the request again"
        ) from None
