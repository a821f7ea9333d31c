"""ASGI middleware that assigns request ids, logs requests and records request metrics."""

import logging
import re
import time
import uuid
from urllib.parse import unquote

from prometheus_client import Counter, Histogram
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corepair.api.fields import ESCAPED_SLASH
from corepair.api.problems import build_problem_response
from corepair.control.errors import Problem
from corepair.control.runtime.logs import request_id

log = logging.getLogger("corepair.requests")

REQUEST_COUNTER = Counter(
    "corepair_http_requests", "Requests answered", ["method", "route", "status"]
)
REQUEST_DURATION = Histogram(
    "corepair_http_request_seconds",
    "Time to answer a request",
    ["method", "route"],
    buckets=(0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30),
)

_REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9_.:-]{1,100}")
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_PROBE_PATHS = frozenset({"/healthz", "/readyz", "/metrics"})


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start_time = time.perf_counter()
        client_request_id = Headers(scope=scope).get("x-request-id", "")
        identifier = (
            client_request_id
            if _REQUEST_ID_PATTERN.fullmatch(client_request_id)
            else uuid.uuid4().hex
        )
        context_token = request_id.set(identifier)
        _preserve_escaped_slashes(scope)
        status = 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    (b"x-request-id", identifier.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        except Exception:
            log.exception("unhandled error")
            if status:
                raise
            problem = Problem("internal_error", "see the service log for this request_id")
            await build_problem_response(problem)(scope, receive, send_with_id)
        finally:
            _record_request(scope, status, time.perf_counter() - start_time)
            request_id.reset(context_token)


def _preserve_escaped_slashes(scope: Scope) -> None:
    """Keep a name that contains %2F in one path segment. `PathName` restores the slash."""
    raw = scope.get("raw_path") or b""
    if b"%2f" in raw.lower() and ESCAPED_SLASH not in scope["path"]:
        segments = raw.decode("latin-1").split("/")
        scope["path"] = "/".join(unquote(part).replace("/", ESCAPED_SLASH) for part in segments)
    else:
        scope["path"] = scope["path"].replace(ESCAPED_SLASH, "\x00")  # Still invalid in a name.


def _record_request(scope: Scope, status: int, duration_seconds: float) -> None:
    route = getattr(scope.get("route"), "path", "unmatched")
    method = scope["method"] if scope["method"] in _METHODS else "other"
    REQUEST_COUNTER.labels(method, route, status).inc()
    REQUEST_DURATION.labels(method, route).observe(duration_seconds)
    principal = scope.get("state", {}).get("principal")
    fields = {
        "method": method,
        "path": scope["path"],
        "status": status,
        "ms": round(duration_seconds * 1000, 1),
        "actor": principal and principal.actor,
    }
    is_routine = status < 400 and (
        route in _PROBE_PATHS or (principal and principal.role == "agent")
    )
    log.log(logging.DEBUG if is_routine else logging.INFO, "request", extra={"fields": fields})
