"""A request's options, and their conversion to protobuf. The names are the HTTP API's."""

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from kvrelay.client.content import content_fields
from kvrelay.client.errors import InvalidRequestError
from kvrelay_proto.v1 import inference_pb2 as pb

Json = Mapping[str, Any]
Prompt = str | Sequence[int]
T = TypeVar("T")


class StructuredOutputs(TypedDict, total=False):
    json: Json | str
    json_object: bool
    regex: str
    choice: Sequence[str]
    grammar: str


class SelectOptions(TypedDict, total=False):
    cache_salt: str
    priority: int


class Options(SelectOptions, total=False):
    """docs/api.md gives each one's default and range."""

    max_tokens: int
    min_tokens: int
    n: int
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    include_stop_str_in_output: bool
    ignore_eos: bool
    add_special_tokens: bool
    skip_special_tokens: bool
    echo: bool
    logprobs: int
    prompt_logprobs: int
    return_token_ids: bool
    return_timing: bool
    structured_outputs: StructuredOutputs
    truncate_prompt_tokens: int
    bad_words: Sequence[str]
    allowed_token_ids: Sequence[int]
    prompt_cache_key: str
    prompt_cache_retention: str
    logprobs_mode: str
    return_routed_experts: bool


class ChatOptions(Options, total=False):
    tools: Sequence[Json]
    """As OpenAI's API takes them."""
    tool_choice: str | Json
    parallel_tool_calls: bool
    chat_template_kwargs: Json
    reasoning_effort: str
    add_generation_prompt: bool
    continue_final_message: bool


def generate_request(prompt: Prompt | Sequence[Prompt], options: Json) -> pb.GenerateRequest:
    return _build(pb.GenerateRequest, **_input(prompt), options=_options(options))


def chat_request(messages: Sequence[Json], options: Json) -> pb.GenerateRequest:
    own = {name: value for name, value in options.items() if name not in Options.__annotations__}
    others = {name: value for name, value in options.items() if name not in own}
    return _build(pb.GenerateRequest, chat=_chat(messages, own), options=_options(others))


def select_request(
    prompt: Prompt | Sequence[Json], candidates: Sequence[str], per_token: bool, options: Json
) -> pb.SelectRequest:
    _check_list("candidates", candidates)
    messages = [each for each in prompt if isinstance(each, Mapping)]
    given = {"chat": _chat(messages, {})} if messages else _input(prompt)
    return _build(pb.SelectRequest, **given, **options, candidates=candidates, per_token=per_token)


def _input(prompt: Sequence[Any]) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if len(prompt) and isinstance(prompt[0], str):
        return {"prompts": {"texts": prompt}}
    if len(prompt) and isinstance(prompt[0], Sequence):
        return {"prompts": {"token_ids": [{"ids": ids} for ids in prompt]}}
    return {"prompt_token_ids": {"ids": prompt}}


def _options(options: Json) -> dict[str, Any]:
    fields = dict(options)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    _check_list("bad_words", fields.get("bad_words"))
    if structure := fields.get("structured_outputs"):
        _check_list("choice", structure.get("choice"))
        fields["structured_outputs"] = _with_text(structure, "json")
    return fields


def _chat(messages: Sequence[Json], options: Json) -> dict[str, Any]:
    chat = _with_text(options, "chat_template_kwargs")
    if isinstance(choice := chat.get("tool_choice"), Mapping):
        del chat["tool_choice"]
        chat["tool_name"] = choice.get("function", choice).get("name", "")
    tools = (tool.get("function", tool) for tool in chat.get("tools") or ())
    chat["tools"] = [_with_text(tool, "parameters") for tool in tools]
    if not all(isinstance(message, Mapping) for message in messages):
        raise InvalidRequestError('messages is not a list such as [{"role": …, "content": …}]')
    return chat | {"messages": [_message(each, index) for index, each in enumerate(messages)]}


def _message(given: Json, index: int) -> dict[str, Any]:
    fields = {name: value for name, value in given.items() if value not in (None, [])}
    if isinstance(fields.get("content"), list):
        parts = fields.pop("content")
        fields |= content_fields(parts, f"messages.{index}.content")
    if "reasoning_content" in fields:
        fields["reasoning"] = fields.pop("reasoning_content")
    return fields | {"tool_calls": list(map(_call, fields.get("tool_calls", ())))}


def _check_list(name: str, value: object) -> None:
    """protobuf would take a string as a list of its characters."""
    if isinstance(value, str):
        raise InvalidRequestError(f"{name} is one string, not a list of them")


def _call(call: Json) -> dict[str, Any]:
    return {"id": call.get("id"), **_with_text(call.get("function", {}), "arguments")}


def _with_text(fields: Json, name: str) -> dict[str, Any]:
    """Serializes the named field if it is a mapping, since the protocol carries JSON as text."""
    value = fields.get(name)
    return {**fields, name: json.dumps(value)} if isinstance(value, Mapping) else {**fields}


def _build(request_type: type[T], **fields: Any) -> T:
    try:
        return request_type(**fields | {"request_id": uuid.uuid4().hex})
    except (TypeError, ValueError) as error:
        culprit = _culprit(request_type, fields)
        raise InvalidRequestError(f"{culprit} cannot be sent: {error}") from None


def _culprit(request_type: type, fields: Json) -> str:
    """protobuf does not say which field it refused, so each is tried alone."""
    for name, value in fields.items():
        parts = value.items() if isinstance(value, dict) else [(name, None)]
        for part, each in parts:
            try:
                request_type(**{name: {part: each} if isinstance(value, dict) else value})
            except (TypeError, ValueError):
                return str(part)
    return "the request"
