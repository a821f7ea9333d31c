"""Builds the FastAPI application from the API routers and the dashboard pages."""

import gc
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import cache

from fastapi import FastAPI

from corepair.api.dashboard.routing import build_static_routes
from corepair.api.dashboard.urls import PAGES
from corepair.api.openapi import build_openapi_document
from corepair.api.problems import register_error_handlers
from corepair.api.request_log import RequestLogMiddleware
from corepair.api.routes import (
    agent,
    agents,
    billing,
    fleet,
    groups,
    health,
    history,
    hosts,
    jobs,
    observations,
    openstack,
    placements,
    plans,
    tenants,
    tiers,
    tokens,
    vms,
    whatif,
)
from corepair.api.routing import GuardedRoute
from corepair.control.registry import API_PROCESS_HOOKS
from corepair.control.runtime.process import initialize_process
from corepair.control.service import Service

API_ROUTERS = (
    agent.router,
    agents.router,
    billing.router,
    fleet.router,
    groups.router,
    health.router,
    history.router,
    hosts.router,
    jobs.router,
    observations.router,
    openstack.router,
    placements.router,
    plans.router,
    tenants.router,
    tiers.router,
    tokens.router,
    vms.router,
    whatif.router,
)


@cache
def get_api_routes() -> tuple[GuardedRoute, ...]:
    """Return all API routes, sorted so that a literal path precedes a template that matches it."""
    routes = []
    for router in API_ROUTERS:
        for route in router.routes:
            if not isinstance(route, GuardedRoute):
                raise TypeError(f"{route!r} declares no roles; build its router with create_router")
            routes.append(route)
    return tuple(sorted(routes, key=lambda route: route.path.count("{")))


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as stack:
            for lifespan_hook in API_PROCESS_HOOKS:
                stack.enter_context(lifespan_hook(service))
            yield

    app = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service = service
    app.state.roles = {route.name: route.roles or () for route in get_api_routes()}
    app.router.routes.extend((*get_api_routes(), *PAGES, *build_static_routes()))
    app.openapi = cache(lambda: build_openapi_document(get_api_routes()))  # type: ignore[method-assign]
    register_error_handlers(app)
    app.add_middleware(RequestLogMiddleware)
    return app


def create_app_from_environment() -> FastAPI:
    """Create the application for one `corepair serve` worker, with the fleet cache loaded."""
    service = Service.open()
    initialize_process(service.settings)
    app = create_app(service)
    # Otherwise the garbage collector traverses the whole fleet repeatedly, during loading and later
    # during requests.
    gc.disable()
    with service.store.open_view() as cache:
        _ = cache.cluster_state
    gc.freeze()
    gc.enable()
    return app
