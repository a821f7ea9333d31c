"""Extends FastAPI's OpenAPI document with each route's roles and problem responses."""

from collections.abc import Iterable
from typing import Any

from fastapi.openapi.utils import get_openapi

from corepair import __version__
from corepair.api.problems import MEDIA_TYPE, ProblemDetails
from corepair.api.routing import GuardedRoute

_PROBLEM_CONTENT = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}
_ERROR_RESPONSES = {
    "4XX": {
        "description": "The request was rejected; `code` gives the cause.",
        "content": _PROBLEM_CONTENT,
    },
    "503": {
        "description": "The service is unavailable. Retry the request.",
        "content": _PROBLEM_CONTENT,
    },
}


def build_openapi_document(routes: Iterable[GuardedRoute]) -> dict[str, Any]:
    documented_routes = [route for route in routes if route.include_in_schema]
    document = get_openapi(
        title="corepair",
        version=__version__,
        summary="Places VMs so that trust domains never share a CPU core.",
        routes=documented_routes,
    )
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    schemas["ProblemDetails"] = ProblemDetails.model_json_schema()
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    for route in documented_routes:
        for method in route.methods or ():
            operation = document["paths"][route.path_format][method.lower()]
            operation["responses"].pop("422", None)
            operation["responses"].update(_ERROR_RESPONSES)
            if route.roles is not None:
                operation["x-roles"] = list(route.roles)
                roles = f"Roles: {', '.join(route.roles)}."
                operation["description"] = f"{operation.get('description', '')}\n\n{roles}".strip()
    return document
