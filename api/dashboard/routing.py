"""Dashboard routing: sessions, role checks, CSRF protection and security headers.

The session cookie authenticates only these pages. The API never accepts it.
"""

import hmac
import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import ImmutableMultiDict, QueryParams
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from corepair.api.auth import RequestAuthenticator
from corepair.api.dashboard.context import (
    CLIENT_ERRORS,
    DASHBOARD_ROOT,
    DashboardRequestContext,
    describe_client_error,
)
from corepair.api.limits import FORM_LIMITS, limit_request_body
from corepair.control.auth.sessions import read_session_token
from corepair.control.errors import Problem
from corepair.control.service import Service
from corepair.reports.html_page import STYLESHEET_PATH

SESSION_COOKIE = "corepair_session"
MAX_FORM_MB = 1
MAX_REDIRECT_URL_LENGTH = 2000
"""Proxies reject responses with large headers: by default, nginx allows 4 or 8 kB in total."""

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_SECRET_PATTERN = re.compile(r"[\w-]{43}", re.ASCII)
_STATIC_DIRECTORY = Path(__file__).with_name("static")
_STATIC_FILES = {
    "report.css": (STYLESHEET_PATH, "text/css"),
    "dashboard.css": (_STATIC_DIRECTORY / "dashboard.css", "text/css"),
    "icon.svg": (_STATIC_DIRECTORY / "icon.svg", "image/svg+xml"),
}

Handler = Callable[[DashboardRequestContext], Response]


class PageRoute(Route):
    """A page that admits the roles of the API operation `operation_id`. None makes it public."""

    def __init__(self, method: str, path: str, handler: Handler, operation_id: str | None) -> None:
        super().__init__(
            f"{DASHBOARD_ROOT}/{path}",
            self._handle_request,
            methods=[method],
            name=handler.__name__,
        )
        self.method, self.operation_id, self._handler = method, operation_id, handler

    async def _handle_request(self, request: Request) -> Response:
        request.scope["route"] = self
        service: Service = request.app.state.service
        cookie = request.cookies.get(SESSION_COOKIE, "")
        secret = cookie if _SECRET_PATTERN.fullmatch(cookie) else secrets.token_urlsafe(32)
        context = DashboardRequestContext(request, service, None, secret, request.query_params)
        try:
            if secret == cookie and (
                token := await run_in_threadpool(read_session_token, service, secret)
            ):
                authenticator = service.get_singleton(RequestAuthenticator)
                principal = await authenticator.resolve_token(token, request)
                context = replace(context, principal=principal)
            response = await self._authorize_and_dispatch(context)
        except CLIENT_ERRORS as error:
            status, error_message = describe_client_error(error)
            response = context.render_page("problem.html", status, error_message=error_message)
        if secret != cookie and "set-cookie" not in response.headers and self.operation_id is None:
            set_session_cookie(response, request, secret)
        response.headers.update(_SECURITY_HEADERS)
        return response

    async def _authorize_and_dispatch(self, context: DashboardRequestContext) -> Response:
        request = context.request
        if self.operation_id is not None:
            if context.principal is None:
                url = context.build_current_url()
                is_resumable = self.method == "GET" and is_redirect_target(url)
                return context.redirect_to("sign-in", next=url if is_resumable else None)
            request.state.principal = context.principal
            authenticator = context.service.get_singleton(RequestAuthenticator)
            authenticator.enforce_rate_limit(context.principal)
            context.require_permission(self.operation_id)
        if self.method == "POST":
            body = await limit_request_body(request, MAX_FORM_MB, FORM_LIMITS).body()
            fields: ImmutableMultiDict[str, str] = QueryParams(body)
            submitted_token = fields.get("csrf", "").encode()
            is_cross_origin = request.headers.get("sec-fetch-site", "same-origin") != "same-origin"
            if is_cross_origin or not hmac.compare_digest(
                submitted_token, context.csrf_token.encode()
            ):
                raise Problem("forbidden", "the form is not from this session; load its page again")
            context = replace(context, fields=fields)
        return await run_in_threadpool(self._handler, context)


def is_redirect_target(url: str) -> bool:
    """Whether a client-supplied `url` is a dashboard URL that fits in a Location header."""
    is_dashboard_url = url.startswith(DASHBOARD_ROOT + "/") and url.isascii() and url.isprintable()
    return is_dashboard_url and len(url) <= MAX_REDIRECT_URL_LENGTH


def set_session_cookie(response: Response, request: Request, secret: str) -> None:
    # An https Origin header reveals TLS that was terminated at a proxy.
    secure = request.url.scheme == "https" or request.headers.get("origin", "")[:6] == "https:"
    response.set_cookie(
        SESSION_COOKIE, secret, path=DASHBOARD_ROOT, secure=secure, httponly=True, samesite="lax"
    )


def _build_static_route(name: str) -> Route:
    path, media_type = _STATIC_FILES[name]
    content = path.read_bytes()

    async def send_file(_: Request) -> Response:
        return Response(content, media_type=media_type, headers={"Cache-Control": "max-age=600"})

    return Route(f"{DASHBOARD_ROOT}/static/{name}", send_file)


async def _redirect_to_dashboard(_: Request) -> Response:
    return RedirectResponse(DASHBOARD_ROOT + "/", 303)


def build_static_routes() -> list[Route]:
    """Return the routes of the static files, and the redirects to the dashboard."""
    redirects = [Route(path, _redirect_to_dashboard) for path in ("/", DASHBOARD_ROOT)]
    return [*map(_build_static_route, _STATIC_FILES), *redirects]
