"""The one request type that both APIs validate into."""

import reprlib
import uuid
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import PydanticKnownError

from kvrelay_gateway.errors import at_most, invalid

MAX_REQUEST_BYTES = 16 << 20
MAX_MESSAGES = 10_000

MAX_FIELDS = 256  # Of one object, counted before any of them is looked at.
MAX_LOGIT_BIAS = 4096


def _no_bool(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticKnownError("int_type")
    return value


Integer = Annotated[int, BeforeValidator(_no_bool)]
TokenId = Annotated[int, Field(ge=0)]
Model = TypeVar("Model", bound=BaseModel)


class Validated(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Options(Validated):
    """`GenerateOptions` in inference.proto says what each field means."""

    max_tokens: Integer | None = Field(None, ge=0)
    min_tokens: Integer = Field(0, ge=0)
    n: Integer = Field(1, ge=1, le=1024)
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float = Field(1, ge=0, le=100)
    top_k: Integer = Field(0, ge=-1)
    top_p: float = Field(1, ge=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({})
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    stop_token_ids: list[TokenId] = Field([], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: Integer | None = Field(None, ge=0, le=20)
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop


class Message(Validated):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None


class Chat(Validated):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)


@dataclass(frozen=True)
class Request:
    model: str | None
    prompt: str | Sequence[int] | Chat
    options: Options
    id: str | None = None


def read_request_id(text: str) -> str:
    """The id in a UUID of any spelling, or in an HTTP response's id."""
    try:
        parsed = uuid.UUID(text.strip().removeprefix("chatcmpl-").removeprefix("cmpl-"))
    except ValueError:
        parsed = None
    if parsed is None or parsed.version != 4:
        complaint = "not a random (version 4) UUID, which is what keeps others from guessing it"
        raise invalid("request_id", f"is {reprlib.repr(text)}, {complaint}")
    return parsed.hex


def check_length(field: str, entries: object, most: int) -> None:
    """Call this before walking a caller's collection, which would hold the event loop."""
    if isinstance(entries, Sized) and not isinstance(entries, str):
        at_most(field, len(entries), most, "the most entries", of="has a length of")


def validate(
    model: type[Model], fields: Mapping[str, Any], names: Mapping[str, str] | None = None
) -> Model:
    """`names` maps a field to what the caller called it, where that differs."""
    check_length("logit_bias", fields.get("logit_bias"), MAX_LOGIT_BIAS)
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        path = ".".join(map(str, first["loc"]))[:100]
        field = (names or {}).get(path, path)
        if first["type"] == "extra_forbidden":
            raise invalid(field, "is not supported") from None
        if first["type"] == "missing":
            raise invalid(field, "is required") from None
        reason = first["msg"][0].lower() + first["msg"][1:]
        raise invalid(field, f"is {reprlib.repr(first['input'])}: {reason}") from None
