"""How callers' fields become frozen models, or an error that names the field, limit and value."""

import functools
import reprlib
from collections.abc import Iterable, Mapping, Sized
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetPydanticSchema,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticKnownError, core_schema

from kvrelay_gateway.errors import at_most, invalid
from kvrelay_gateway.inputs.foreign_fields import UnsupportedFields
from kvrelay_gateway.inputs.json_input import read_json_object
from kvrelay_gateway.inputs.unknown_fields import FieldError, known_fields


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticKnownError("int_type")
    return value


def _parse_text(value: object) -> object:
    return read_json_object(value.encode()) if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_no_bool)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_parse_text)]
"""Given as an object, or as its text."""
Model = TypeVar("Model", bound=BaseModel)
_UNKNOWN_TYPE = "unknown_type"


class RequestModel(BaseModel):
    """Null means unset, and unknown fields are left out."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    unsupported: ClassVar[UnsupportedFields] = {}

    @model_validator(mode="before")
    @classmethod
    def _keep_known(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if (ours := _names_of(cls)).issuperset(fields) and None not in fields.values():
            return fields  # As with nearly every message of a long chat.
        return known_fields(fields, ours, cls.unsupported)


def type_of(value: object) -> object:
    return value.get("type") if isinstance(value, dict) else getattr(value, "type", None)


def by_type(union: Any, unless_given: str = "") -> GetPydanticSchema:
    """Annotates a union of models, so that a value's `type` says which of them it must be."""
    models = {
        kind: model
        for model in get_args(union)
        for kind in get_args(model.model_fields["type"].annotation)
    }
    # Tags are in brackets, so that `validate` omits them from a field's path in errors.
    return GetPydanticSchema(
        lambda _, handler: core_schema.tagged_union_schema(
            {f"[{kind}]": handler.generate_schema(model) for kind, model in models.items()},
            lambda value: f"[{type_of(value) or unless_given}]",
            custom_error_type=_UNKNOWN_TYPE,
            custom_error_message=", ".join(models),
        )
    )


def known_to(
    models: Iterable[type[BaseModel]], fields: Mapping[str, Any], unsupported: UnsupportedFields
) -> dict[str, Any]:
    """Checks the names at a request's top level, where several models share out the fields."""
    try:
        return known_fields(fields, _names_of(*models), unsupported)
    except FieldError as error:
        raise invalid(error.name or "the request", str(error)) from None


@functools.cache
def _names_of(*models: type[BaseModel]) -> frozenset[str]:
    return frozenset(
        field.alias or name for model in models for name, field in model.model_fields.items()
    )


def check_length(field: str, entries: object, most: int) -> None:
    """Call this before walking a caller's collection."""
    if isinstance(entries, Sized) and not isinstance(entries, str):
        at_most(field, len(entries), most, "the most entries", of="has a length of")


def take(model: type[Model], fields: dict[str, Any]) -> Model:
    """Validates the model's own fields, and removes them."""
    return validate(
        model, {name: fields.pop(name) for name in model.model_fields if name in fields}
    )


def validate(model: type[Model], fields: Mapping[str, Any]) -> Model:
    for name, most in length_limits(model).items():
        check_length(name, fields.get(name), most)
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = max(error.errors(include_url=False)[:4], key=lambda each: len(each["loc"]))
    # A union's branches appear in the path, under the names of their types.
    steps = [str(step) for step in first["loc"]]
    if isinstance(cause := first.get("ctx", {}).get("error"), FieldError) and cause.name:
        steps.append(cause.name)
    path = ".".join(step for step in steps if "[" not in step and step != "str")[:100]
    field = path or "the request"
    if first["type"] == "missing":
        raise invalid(field, "is required")
    if first["type"] == "value_error":
        raise invalid(field, str(cause))
    if first["type"] == _UNKNOWN_TYPE:
        found = reprlib.repr(type_of(first["input"]))
        raise invalid(f"{field}.type", f"is {found}, but only these are served: {first['msg']}")
    reason = first["msg"][0].lower() + first["msg"][1:]
    raise invalid(field, f"is {reprlib.repr(first['input'])}: {reason}")


@functools.cache
def length_limits(model: type[BaseModel]) -> dict[str, int]:
    return {
        name: rule.max_length
        for name, field in model.model_fields.items()
        for rule in field.metadata
        if hasattr(rule, "max_length")
    }
