"""Reads the bodies of /v1/completions and /v1/chat/completions into a Request."""

import reprlib
from dataclasses import dataclass
from typing import Any

from kvrelay_gateway.errors import invalid
from kvrelay_gateway.request import (
    MAX_FIELDS,
    MAX_MESSAGES,
    Chat,
    Options,
    Request,
    Validated,
    check_length,
    validate,
)

# Fields that cannot change an answer here. No KV is shared between requests, so a salt holds.
_HARMLESS = {"user", "metadata", "safety_identifier", "prompt_cache_key", "cache_salt"}

# Features that are not offered, each with the values that do not ask for it.
_UNUSED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "tools": ([],),
    "tool_calls": ([],),
    "annotations": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
}


class _StreamOptions(Validated):
    include_usage: bool = False


class _Envelope(Validated):
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class _WantsLogprobs(Validated):
    logprobs: bool = False


@dataclass(frozen=True)
class OpenAiRequest:
    request: Request
    stream: bool
    include_usage: bool


def read_completion(body: dict[str, Any]) -> OpenAiRequest:
    fields = _fields_that_ask(body)
    prompt = fields.pop("prompt", None)
    if prompt is None:
        raise invalid("prompt", "is required")
    if isinstance(prompt, list) and prompt and all(isinstance(p, str | list) for p in prompt):
        if len(prompt) > 1:
            raise invalid("prompt", f"is a list of {len(prompt)} prompts, above the limit of 1")
        [prompt] = prompt
    is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
    if not is_ids and not isinstance(prompt, str):
        raise invalid("prompt", f"is {reprlib.repr(prompt)}, not a string or a list of token ids")
    return _finish(fields, prompt, {})


def read_chat(body: dict[str, Any]) -> OpenAiRequest:
    fields = _fields_that_ask(body)
    chat = _take(fields, "messages")
    check_length("messages", chat.get("messages"), MAX_MESSAGES)
    if isinstance(chat.get("messages"), list):
        chat["messages"] = [_read_message(*entry) for entry in enumerate(chat["messages"])]

    names = {"logprobs": "top_logprobs"}
    if "max_completion_tokens" in fields:  # It replaces max_tokens, which SDKs may still send.
        fields["max_tokens"] = fields.pop("max_completion_tokens")
        names["max_tokens"] = "max_completion_tokens"
    top_logprobs = fields.pop("top_logprobs", 0)
    if validate(_WantsLogprobs, _take(fields, "logprobs")).logprobs:
        fields["logprobs"] = top_logprobs
    elif top_logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    return _finish(fields, validate(Chat, chat), names)


def _finish(fields: dict[str, Any], prompt: Any, names: dict[str, str]) -> OpenAiRequest:
    if isinstance(fields.get("stream_options"), dict):
        fields["stream_options"] = _fields_that_ask(fields["stream_options"])
    envelope = validate(_Envelope, _take(fields, *_Envelope.model_fields))
    request = Request(envelope.model, prompt, validate(Options, fields, names))
    return OpenAiRequest(request, envelope.stream, envelope.stream_options.include_usage)


def _read_message(index: int, message: object) -> object:
    if not isinstance(message, dict):
        return message
    fields = _fields_that_ask(message)
    if isinstance(parts := fields.get("content"), list):
        for number, part in enumerate(parts):
            kind = part.get("type") if isinstance(part, dict) else part
            if (
                kind != "text"
                or not isinstance(part, dict)
                or not isinstance(part.get("text"), str)
            ):
                field = f"messages.{index}.content.{number}"
                raise invalid(field, f"is a {reprlib.repr(kind)} part; only text parts are served")
        fields["content"] = "\n".join(part["text"] for part in parts)
    return fields


def _fields_that_ask(body: dict[str, Any]) -> dict[str, Any]:
    """Null means unset. Whatever is left must be understood, or it is refused."""
    check_length("an object", body, MAX_FIELDS)
    return {
        name: value
        for name, value in body.items()
        if value is not None and name not in _HARMLESS and value not in _UNUSED.get(name, ())
    }


def _take(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: fields.pop(name) for name in names if name in fields}
