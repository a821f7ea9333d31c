"""The context of one dashboard request: its principal, its form fields and response builders."""

import csv
import hmac
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlencode

import jinja2
from pydantic import ValidationError
from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from corepair import __version__
from corepair.api.dashboard import glossary
from corepair.api.pagination import PageRequest
from corepair.control.auth.tokens import Principal
from corepair.control.errors import Problem
from corepair.control.service import Service
from corepair.control.settings import SettingsSection
from corepair.formats import cells
from corepair.placement.errors import InputError
from corepair.placement.validation import validate_name
from corepair.reports.core_map import get_domain_letter
from corepair.reports.core_map_html import assign_color_classes, render_core_map
from corepair.reports.html_page import render_fragment
from corepair.reports.markup import InlineCodeText

Number = TypeVar("Number", int, float)

DASHBOARD_ROOT = "/ui"
PAGE_SIZE = 100
CLIENT_ERRORS = (Problem, InputError, ValidationError)
"""Exceptions caused by the request. Their messages are shown on the page."""


class DashboardSettings(SettingsSection):
    dashboard_banner: str = ""
    """Shown on every page, to identify the deployment."""


def describe_client_error(error: Exception) -> tuple[int, str]:
    if isinstance(error, ValidationError):
        first_error = error.errors()[0]
        location = "".join(f"{segment}: " for segment in first_error["loc"][:1])
        return 422, location + first_error["msg"].removeprefix("Value error, ")
    return error.status if isinstance(error, Problem) else 422, str(error)


def build_url(path: str, **query: object) -> str:
    """Build a dashboard URL. Names go in `query`, where slashes and dots are harmless."""
    query_string = urlencode(
        {key: value for key, value in query.items() if value not in (None, "")}
    )
    return f"{DASHBOARD_ROOT}/{path}" + (f"?{query_string}" if query_string else "")


@dataclass(frozen=True, slots=True)
class DashboardRequestContext:
    request: Request
    service: Service
    principal: Principal | None
    secret: str
    """The session secret or, before sign-in, a cookie value used only to derive the CSRF token."""
    fields: ImmutableMultiDict[str, Any]
    """The form of a POST, or the query of a GET."""

    @property
    def caller(self) -> Principal:
        assert self.principal is not None
        return self.principal

    @property
    def csrf_token(self) -> str:
        return hmac.digest(self.secret.encode(), b"form", "sha256").hex()

    def _get_roles(self, operation: str) -> tuple[str, ...]:
        roles: Mapping[str, tuple[str, ...]] = self.request.app.state.roles
        return roles[operation]

    def can_call(self, operation: str) -> bool:
        """Whether the principal's role may call the API operation with id `operation`."""
        return self.principal is not None and self.principal.role in self._get_roles(operation)

    def require_permission(self, operation: str) -> None:
        if not self.can_call(operation):
            raise Problem(
                "forbidden", f"this needs the role {' or '.join(self._get_roles(operation))}"
            )

    def get_text(self, field: str) -> str | None:
        return str(self.fields.get(field, "")).strip() or None

    def get_name(self, field: str = "name") -> str:
        if (name := self.get_optional_name(field)) is None:
            raise InputError(f"{field} is missing")
        return name

    def get_optional_name(self, field: str) -> str | None:
        validate_name(field, name := self.get_text(field))
        return name

    def get_names(self, field: str) -> list[str]:
        """Parse `field` as one CSV row, so a name that contains a comma must be double-quoted."""
        try:
            row = next(csv.reader([self.get_text(field) or ""], skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise InputError(f"{field} is not a comma-separated list: {error}") from None
        return [name.strip() for name in row if name.strip()]

    def get_integer(self, field: str) -> int | None:
        return self._parse_number(field, cells.parse_integer)

    def get_float(self, field: str) -> float | None:
        return self._parse_number(field, lambda text, mark: float(cells.parse_decimal(text, mark)))

    def _parse_number(self, field: str, parse: Callable[[str, str], Number]) -> Number | None:
        """Browsers send a number field with a decimal point, whatever their locale shows."""
        try:
            return None if (text := self.get_text(field)) is None else parse(text, ",")
        except InputError as error:
            raise InputError(f"{field} {error}") from None

    def get_row_id(self, field: str = "id") -> int:
        if not 0 < (number := self.get_integer(field) or 0) < 2**31:
            raise InputError(f"{field} is missing or out of range")
        return number

    def get_page_request(self, limit: int = PAGE_SIZE) -> PageRequest:
        return PageRequest(limit, self.get_text("after") and self.get_name("after"))

    def build_current_url(self, **changes: object) -> str:
        """Return this page's URL with the query parameters in `changes` replaced."""
        path = self.request.url.path.removeprefix(DASHBOARD_ROOT + "/")
        return build_url(path, **{**self.request.query_params, **changes})

    def render_page(self, template: str, status: int = 200, /, **values: Any) -> Response:
        banner = self.service.get_settings(DashboardSettings).dashboard_banner
        html = (
            _get_template_environment()
            .get_template(template)
            .render(values, context=self, banner=banner)
        )
        return HTMLResponse(html, status)

    def redirect_to(self, path: str, **query: object) -> Response:
        return RedirectResponse(build_url(path, **query), 303)


def _format_timestamp(timestamp: datetime | None) -> str:
    return "" if timestamp is None else timestamp.strftime("%Y-%m-%d %H:%M UTC")


@cache
def _get_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=lambda value: "" if value is None else value,
    )
    environment.globals.update(build_url=build_url, version=__version__, glossary=glossary)
    environment.filters.update(
        format_integer="{:,}".format,
        format_signed=lambda number: f"{number:+,}" if number else "0",
        format_gigabytes=lambda megabytes: f"{round(megabytes / 1024, 1):,.10g} GB",
        format_timestamp=_format_timestamp,
        mark_inline_code=InlineCodeText,
        format_identifier=lambda name: name.replace("_", " "),
        get_domain_letter=get_domain_letter,
        assign_color_classes=assign_color_classes,
        render_core_map=render_core_map,
        render_fragment=render_fragment,
    )
    return environment
