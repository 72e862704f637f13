"""How callers' fields become frozen models, or an error that names the field, limit and value."""

import functools
import reprlib
from collections.abc import Mapping, Sized
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticKnownError

from kvrelay_gateway.errors import at_most, invalid
from kvrelay_gateway.json_input import read_json_object

MAX_FIELDS = 256  # Of one object, counted before any of them is looked at.

# Labels and hints that cannot change an answer, and what SDKs add to a reply that they send back.
_HARMLESS = {
    *("user", "metadata", "safety_identifier", "service_tier", "request_id", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("session_id", "provider_specific_fields", "encrypted_content"),
    *("include_obfuscation", "id", "index", "status", "annotations", "parsed", "parsed_arguments"),
}
# Features that are not offered, each with the values that do not ask for it.
_UNUSED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "store": (False,),
    "background": (False,),
    "truncation": ("disabled",),
    "include": ([], ["reasoning.encrypted_content"]),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "refusal": ("",),
    "thinking_blocks": ([],),
    "reasoning_details": ([],),
    "summary": ("auto",),
    "defer_loading": (False,),
    "include_reasoning": (True,),
    "return_tokens_as_token_ids": (False,),
    "guided_decoding_backend": ("auto", "guidance"),
    "disable_any_whitespace": (False, True),
    "disable_fallback": (False, True),
    "disable_additional_properties": (False,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "spaces_between_special_tokens": (False, True),
}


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


class Validated(BaseModel):
    """Null means unset. Any other field must be understood or harmless, or it is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keep_what_asks(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"has {len(fields)} fields, above the limit of {MAX_FIELDS}")
        known = cls.__pydantic_fields__
        return {
            name: value
            for name, value in fields.items()
            if value is not None
            if name in known or not (name in _HARMLESS or value in _UNUSED.get(name, ()))
        }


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
    path = ".".join(step for step in steps if "[" not in step and step != "str")[:100]
    field = path or "the request"
    if first["type"] == "extra_forbidden":
        raise invalid(field, "is not supported")
    if first["type"] == "missing":
        raise invalid(field, "is required")
    if first["type"] == "value_error":
        raise invalid(field, str(first["ctx"]["error"]))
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
