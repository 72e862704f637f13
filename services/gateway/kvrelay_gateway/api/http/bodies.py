"""Reads the bodies of completions, chats and /tokenize into a Request.

A body's fields are shared out among a few models, and the OpenAPI document lists the same ones.
"""

import reprlib
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, PlainValidator

from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.errors import ApiError, invalid
from kvrelay_gateway.inputs import foreign_fields
from kvrelay_gateway.inputs.cache_control import with_retention
from kvrelay_gateway.inputs.request import (
    MAX_PROMPTS,
    Chat,
    Options,
    Prompt,
    Request,
    StructuredOutputs,
    TokenId,
)
from kvrelay_gateway.inputs.validation import (
    Integer,
    JsonObject,
    RequestModel,
    known_to,
    take,
    validate,
)


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _ids(value: object) -> object:
    if not _is_ids(value):
        raise ValueError(f"is {reprlib.repr(value)}, not a list of token ids")
    return value


def _prompts(value: object) -> list[object]:
    prompts = value if isinstance(value, list) and not _is_ids(value) else [value]
    if len(prompts) > MAX_PROMPTS:
        raise ValueError(f"is a list of {len(prompts)} prompts, above the limit of {MAX_PROMPTS}")
    if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in prompts):
        shown = reprlib.repr(value)
        raise ValueError(f"is {shown}, not a string or a list of token ids, or a list of those")
    return prompts


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelField(RequestModel):
    model: str | None = None


class ResponseOptions(ModelField):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class ChoicesOptions(ResponseOptions):
    return_tokens_as_token_ids: bool = False
    """In logprobs, a token is written as token_id:123."""


class _Prompts(RequestModel):
    prompt: Annotated[
        Sequence[Prompt],
        PlainValidator(
            _prompts, json_schema_input_type=str | list[TokenId] | list[str] | list[list[TokenId]]
        ),
    ]


class NamedSchema(RequestModel):
    name: str | None = None
    description: str | None = None
    schema_: JsonObject = Field(default={}, alias="schema")
    strict: bool | None = None
    """Every schema is enforced."""


class ResponseFormat(RequestModel):
    unsupported = foreign_fields.OF_RESPONSE_FORMATS

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class _Formats(RequestModel):
    """OpenAI's and older vLLM's ways to say `structured_outputs`."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    guided_json: JsonObject | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: list[str] | None = Field(None, max_length=10_000, fail_fast=True)


class _ChatSpellings(RequestModel):
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=20)
    max_completion_tokens: Integer | None = Field(None, ge=0)


class _Tokenizing(ModelField):
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class _Text(RequestModel):
    prompt: str


class Detokenizing(ModelField):
    tokens: Annotated[Sequence[int], PlainValidator(_ids, json_schema_input_type=list[TokenId])]


COMPLETION_MODELS = (_Prompts, ChoicesOptions, _Formats, Options)
CHAT_MODELS = (Chat, ChoicesOptions, _ChatSpellings, _Formats, Options)
TOKENIZE_MODELS: Sequence[Sequence[type[RequestModel]]] = (
    (_Text, _Tokenizing),
    (Chat, _Tokenizing),
)


def read_completion(fields: Json) -> tuple[Request, ChoicesOptions]:
    fields = _known(COMPLETION_MODELS, fields)
    if fields.get("logprobs") is False:
        del fields["logprobs"]
    return _finish(fields, take(_Prompts, fields).prompt, {})


def read_chat(fields: Json) -> tuple[Request, ChoicesOptions]:
    fields = _known(CHAT_MODELS, with_retention(fields))
    chat, spellings = take(Chat, fields), take(_ChatSpellings, fields)
    names = {"prompt": "messages", "logprobs": "top_logprobs"}
    if spellings.max_completion_tokens is not None:
        fields["max_tokens"] = spellings.max_completion_tokens  # SDKs may send both.
        names["max_tokens"] = "max_completion_tokens"
    if spellings.logprobs:
        fields["logprobs"] = spellings.top_logprobs
    elif spellings.top_logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    return _finish(fields, [chat], names)


def read_tokenize(fields: Json) -> tuple[Request, bool]:
    """Also returns whether the caller wants the tokens' strings."""
    is_chat = fields.get("messages") is not None
    fields = known_to(TOKENIZE_MODELS[is_chat], fields, foreign_fields.OF_PROMPTS)
    prompt = take(Chat, fields) if is_chat else take(_Text, fields).prompt
    asked = validate(_Tokenizing, fields)
    options = validate(Options, {"add_special_tokens": asked.add_special_tokens})
    return Request(asked.model, [prompt], options), asked.return_token_strs


def structure_in(response_format: ResponseFormat) -> Json | None:
    if response_format.type != "json_schema":
        return {"json_object": True} if response_format.type == "json_object" else None
    if response_format.json_schema is None:
        raise invalid("response_format.json_schema", "is required")
    return {"json": response_format.json_schema.schema_}


def _known(models: Sequence[type[RequestModel]], fields: Json) -> Json:
    if fields.get("best_of") == fields.get("n"):
        fields.pop("best_of", None)
    return known_to(models, fields, foreign_fields.OF_REQUESTS)


def _finish(
    fields: Json, prompts: Sequence[Prompt], names: dict[str, str]
) -> tuple[Request, ChoicesOptions]:
    envelope, formats = take(ChoicesOptions, fields), take(_Formats, fields)
    spellings: Json = {
        "structured_outputs": fields.get("structured_outputs"),
        "response_format": structure_in(formats.response_format),
    }
    for kind in ("json", "regex", "choice", "grammar"):
        if (value := getattr(formats, name := f"guided_{kind}")) is not None:
            try:
                spellings[name] = validate(StructuredOutputs, {kind: value})
            except ApiError as error:
                raise error.renamed({kind: name, "the request": name}) from None
    given = [name for name, structure in spellings.items() if structure is not None]
    if len(given) > 1:
        raise invalid(given[1], f"cannot go with {given[0]}: give one format")
    if given:
        fields["structured_outputs"] = spellings[given[0]]
        names["structured_outputs"] = given[0]
    return Request(envelope.model, prompts, validate(Options, fields), names=names), envelope
