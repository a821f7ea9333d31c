"""Field types and the base model for request bodies, paths and queries."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any

from fastapi import Path
from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    model_validator,
)
from pydantic_core import CoreSchema

from corepair.placement.errors import format_unknown_name
from corepair.placement.validation import (
    MAX_DECIMAL_PLACES,
    MAX_LABELS,
    MAX_NAME_LENGTH,
    MAX_PRICE,
    validate_name,
)

ESCAPED_SLASH = "\ue000"
"""Replaces %2F in a path during routing. No valid name contains this character."""


def _validate_name(name: str) -> str:
    validate_name("the name", name)
    return name


def _validate_path_name(name: str) -> str:
    return _validate_name(name.replace(ESCAPED_SLASH, "/"))


def _require_time_string(value: object) -> object:
    # Pydantic would also accept a number or numeric string, as seconds or as milliseconds.
    if not isinstance(value, str) or ":" not in value:
        raise ValueError("write a time as text, such as 2027-01-31T12:00:00Z")
    return value


def _convert_to_utc(timestamp: datetime) -> datetime:
    if not 1970 <= timestamp.year <= 9000:
        raise ValueError("the year must be from 1970 to 9000")
    return timestamp.astimezone(UTC)


Name = Annotated[
    str, Field(min_length=1, max_length=MAX_NAME_LENGTH), AfterValidator(_validate_name)
]
"""A printable string that both databases can store. Use it for any short text in a request."""
PathName = Annotated[str, Path(max_length=MAX_NAME_LENGTH), AfterValidator(_validate_path_name)]
Labels = Annotated[list[Name], Field(max_length=MAX_LABELS)]
StrictBool = Annotated[bool, Field(strict=True)]
Time = Annotated[
    AwareDatetime, BeforeValidator(_require_time_string), AfterValidator(_convert_to_utc)
]
"""A timezone-aware time within the year range that both databases support."""
ExactDecimal = Annotated[Decimal, Field(ge=0, le=MAX_PRICE, decimal_places=MAX_DECIMAL_PLACES)]


def _enable_fail_fast(schema: object) -> None:
    """Make every collection in a pydantic core schema stop at its first invalid item."""
    if isinstance(schema, list | tuple):
        for child in schema:
            _enable_fail_fast(child)
    elif isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "set", "frozenset", "dict"):
            schema["fail_fast"] = True
        _enable_fail_fast([schema[key] for key in schema if key not in ("metadata", "default")])


class RequestBody(BaseModel):
    """A request body. Unknown keys are rejected, so a misspelt `boundary` cannot weaken a VM."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        """Enable fail-fast validation. Otherwise each invalid item allocates an error of 1 kB."""
        schema = handler(source)
        _enable_fail_fast(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and cls.model_config.get("extra") == "forbid":
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(
                        format_unknown_name("key", ascii(key[:100])[1:-1], cls.model_fields)
                    )
        return data


def build_examples_config(*bodies: dict[str, Any]) -> ConfigDict:
    """Return a `model_config` with example `bodies` for the OpenAPI document and its tests."""
    return ConfigDict(json_schema_extra={"examples": list(bodies)})
