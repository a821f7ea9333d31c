"""Derives request-model fields from the entry schemas that fleet files use."""

from collections.abc import Collection
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, create_model

from corepair.api.fields import Labels, Name, RequestBody, StrictBool
from corepair.placement.validation import MAX_DECIMAL_PLACES, EntryField, EntrySchema

BodyT = TypeVar("BodyT", bound=RequestBody)


def build_range_constraint(field: EntryField) -> Any:
    """Return the pydantic constraint of a numeric `field`, for use in `Annotated`."""
    bounds: dict[str, Any] = {
        "gt" if field.excludes_minimum else "ge": field.minimum,
        "le": field.maximum,
    }
    if field.type == "decimal":
        return Field(decimal_places=MAX_DECIMAL_PLACES, **bounds)
    return Field(strict=True, **bounds)


def _build_annotation(field: EntryField) -> Any:
    match field.type:
        case "name":
            return Name
        case "name_set":
            return Labels
        case "name_list":
            return Name | Labels
        case "integer":
            return Annotated[int, build_range_constraint(field)]
        case "float":
            return Annotated[float, build_range_constraint(field)]
        case "decimal":
            return Annotated[Decimal, build_range_constraint(field)]
        case "boolean":
            return StrictBool
        case "choice":
            return Literal[field.choices]


class EntryFields:
    """The keys of `schema` that a request body has: all but `excluded_keys`.

    Pydantic checks each key's type and range. The `validate_*` functions of `placement.validation`
    check the rules that span keys.
    """

    def __init__(self, schema: EntrySchema, excluded_keys: Collection[str]) -> None:
        self._schema = schema
        self._fields = {
            key: field for key, field in schema.fields.items() if key not in excluded_keys
        }

    def extend_model(self, model: type[BodyT]) -> type[BodyT]:
        """Class decorator that adds these fields to `model`."""
        definitions: dict[str, Any] = {key: self._define_field(key) for key in self._fields}
        return create_model(
            model.__name__,
            __base__=model,
            __module__=model.__module__,
            __doc__=model.__doc__,
            **definitions,
        )

    def _define_field(self, key: str) -> tuple[Any, Any]:
        field = self._fields[key]
        annotation, default = _build_annotation(field), self._schema.defaults.get(key)
        if key in self._schema.required_keys:
            return annotation, Field(description=field.description)
        if field.type == "name_set":
            return annotation, Field(default_factory=list, description=field.description)
        if default is None or field.type == "name_list":
            return annotation | None, Field(None, description=field.description)
        return annotation, Field(default, description=field.description)

    def get_attributes(self, body: RequestBody) -> dict[str, Any]:
        """Return these fields of `body`, with the attribute names and types of the dataclass."""
        attributes = {}
        for key, field in self._fields.items():
            value = getattr(body, key)
            if field.type == "name_set":
                value = frozenset(value)
            elif field.type == "name_list":
                value = (value,) if isinstance(value, str) else tuple(value or ())
            attributes[self._schema.attributes[key]] = value
        return attributes
