"""Converts exceptions to RFC 9457 problem details."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict
from starlette.exceptions import HTTPException

from corepair.control.errors import Problem
from corepair.control.runtime.logs import request_id
from corepair.placement.errors import InputError

MEDIA_TYPE = "application/problem+json"
MAX_ERRORS_SHOWN = 5

_CODE_BY_STATUS = {404: "not_found", 405: "method_not_allowed", 413: "too_large"}
_PARSE_ERROR_DETAILS: Mapping[type, str] = {
    RecursionError: "the body is nested too deeply",
    UnicodeDecodeError: "the body is not UTF-8 text",
    ValueError: "the body contains a number with too many digits",
}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class ProblemDetails(BaseModel):
    """Branch on `code`. Some codes add members, such as the `causes` of `no_host_fits`."""

    model_config = ConfigDict(extra="allow")

    type: str
    title: str
    status: int
    code: str
    detail: str
    request_id: str | None


def build_problem_response(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    body = {
        "type": f"urn:corepair:problem:{problem.code}",
        "title": problem.title,
        "status": problem.status,
        "code": problem.code,
        "detail": problem.detail,
        "request_id": request_id.get(),
        **problem.members,
    }
    headers = {**_HEADERS_BY_STATUS.get(problem.status, {}), **(headers or {})}
    return Response(json.dumps(body, default=str), problem.status, headers, MEDIA_TYPE)


def _format_validation_error(error: Mapping[str, Any]) -> str:
    """Format the error's location and message, without the value: it may be secret or large."""
    source, *path_segments = error["loc"]
    if error["type"] == "json_invalid":
        return f"the body is not JSON: {error['ctx']['error']} at character {path_segments[0]}"
    if not path_segments and isinstance(error.get("input"), bytes):
        return "send the body as JSON, with Content-Type: application/json"
    location = "".join(
        f"[{segment}]" if isinstance(segment, int) else f".{segment[:100]}"
        for segment in path_segments
    )
    return f"{source}{location}: {error['msg'].removeprefix('Value error, ')}"


def _format_allowed_methods(request: Request) -> str:
    """Format the Allow header. Starlette lists only the methods of the path's first route."""
    path = getattr(request.scope.get("route"), "path", request.scope["path"])
    methods = {
        method for route in request.app.routes if route.path == path for method in route.methods
    }
    return ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))


def _get_http_error_detail(error: HTTPException) -> str:
    if error.status_code == 404:
        return "there is no such route: see /openapi.json, and write a slash in a name as %2F"
    return _PARSE_ERROR_DETAILS.get(type(error.__cause__), error.detail)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        messages = map(_format_validation_error, error.errors()[:MAX_ERRORS_SHOWN])
        return build_problem_response(Problem("invalid_request", "; ".join(messages)))
    if isinstance(error, HTTPException):
        if isinstance(error.__cause__, Problem):  # Raised while FastAPI read the body.
            return build_problem_response(error.__cause__)
        code = _CODE_BY_STATUS.get(error.status_code, "malformed_request")
        headers = (
            {"Allow": _format_allowed_methods(request)}
            if error.status_code == 405
            else error.headers
        )
        return build_problem_response(Problem(code, _get_http_error_detail(error)), headers)
    if isinstance(error, Problem):
        return build_problem_response(error)
    return build_problem_response(Problem("invalid_request", str(error)))


def register_error_handlers(app: FastAPI) -> None:
    for exception_type in (Problem, InputError, RequestValidationError, HTTPException):
        app.add_exception_handler(exception_type, _handle_error)
