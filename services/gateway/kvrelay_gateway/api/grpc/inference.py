"""The kvrelay.v1.Inference service."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import Message

from kvrelay_gateway.api.answer import Answer, Delta, Score
from kvrelay_gateway.api.frontend import Frontend
from kvrelay_gateway.api.grpc.call import Call
from kvrelay_gateway.api.grpc.middleware import Method
from kvrelay_gateway.api.grpc.protobuf_input import has_field, read_message
from kvrelay_gateway.api.input_pool import Body
from kvrelay_gateway.errors import at_most, invalid
from kvrelay_gateway.inputs.json_input import read_json_object
from kvrelay_gateway.inputs.request import (
    MAX_PROMPTS,
    Chat,
    Options,
    Prompt,
    Request,
    read_request_id,
)
from kvrelay_gateway.inputs.validation import check_length, length_limits, validate
from kvrelay_proto.v1 import inference_pb2 as pb

INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
MAX_PARAMETERS_CHARACTERS = 2 << 20  # Of all tools, since each is parsed on its own.
_SELECT_OPTIONS: tuple[Any, ...] = ("cache_salt", "priority")

T = TypeVar("T")


class InferenceService:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self.methods = {
            "Generate": Method(self._generate),
            "Select": Method(self._select),
            "Abort": Method(self._abort, pb.AbortRequest),
        }

    async def _generate(self, body: Body, call: Call) -> None:
        operation = (
            "chat" if has_field(pb.GenerateRequest, body.data, "chat") else "text_completion"
        )
        async with self._answer(call, operation, _read_generate, body) as (answer, _):
            async for response in _responses(answer):
                await call.write(response, answer)

    async def _select(self, body: Body, call: Call) -> pb.SelectResponse:
        async with self._answer(call, "select", _read_select, body) as (answer, request):
            scores = [pb.SelectResponse.Score() for _ in request.candidates]
            async for items in answer:
                for item in items:
                    if isinstance(item, Delta) and item.token:
                        scores[item.choice].logprob += item.token.logprob
                        scores[item.choice].token_count += 1
        merits = [each.logprob / (each.token_count if request.per_token else 1) for each in scores]
        best = merits.index(max(merits))
        return pb.SelectResponse(
            request_id=answer.id,
            index=best,
            text=request.candidates[best],
            scores=scores,
            usage=_usage(answer),
            numerics_changed=answer.numerics_changed,
            system_fingerprint=answer.system_fingerprint,
            weight_version=answer.weight_version,
        )

    async def _abort(self, request: pb.AbortRequest, call: Call) -> pb.AbortResponse:
        tenant, request_id = call.tenant(), read_request_id(request.request_id)
        self._frontend.cluster.dispatcher.abort(request_id, "" if tenant.admin else tenant.id)
        return pb.AbortResponse()

    @contextlib.asynccontextmanager
    async def _answer(
        self, call: Call, operation: str, read: Callable[[Body], tuple[Request, T]], body: Body
    ) -> AsyncIterator[tuple[Answer, T]]:
        frontend, tenant = self._frontend, call.tenant()
        with frontend.timeline(operation, call.headers, tenant) as timeline:
            with body:
                answer, extra = await frontend.submit(
                    partial(read, body), body.size, timeline, tenant
                )
            with answer:
                await call.announce(answer)
                yield answer, extra


def _read_generate(body: Body) -> tuple[Request, None]:
    request = read_message(pb.GenerateRequest, body.take())
    fields = _set_fields(request.options)
    if request.options.HasField("structured_outputs"):
        fields["structured_outputs"] = _set_fields(request.options.structured_outputs)
    return Request(request.model, _prompts(request), validate(Options, fields), _id(request)), None


def _read_select(body: Body) -> tuple[Request, pb.SelectRequest]:
    """Also returns a SelectRequest with only the candidates and `per_token`."""
    request = read_message(pb.SelectRequest, body.take())
    check_length("candidates", request.candidates, 1024)
    if not (candidates := request.candidates[:]) or not all(candidates):
        raise invalid("candidates", "needs one entry or more, and none that is empty")
    fields = {name: getattr(request, name) for name in _SELECT_OPTIONS if request.HasField(name)}
    options = validate(Options, fields | {"n": len(candidates), "logprobs": 0, "ignore_eos": True})
    kept = pb.SelectRequest(candidates=candidates, per_token=request.per_token)
    return Request(request.model, _prompts(request), options, _id(request), candidates), kept


def _id(request: pb.GenerateRequest | pb.SelectRequest) -> str | None:
    return read_request_id(request.request_id) if request.request_id else None


def _prompts(request: pb.GenerateRequest | pb.SelectRequest) -> Sequence[Prompt]:
    match request.WhichOneof("input"):
        case "prompt":
            return [request.prompt]
        case "prompt_token_ids":
            return [request.prompt_token_ids.ids[:]]
        case "chat":
            return [_chat(request.chat)]
        case "prompts" if isinstance(request, pb.GenerateRequest):
            texts, lists = request.prompts.texts, request.prompts.token_ids
            if bool(texts) == bool(lists):
                raise invalid("prompts", "needs texts or token_ids, and not both")
            check_length("prompts", texts or lists, MAX_PROMPTS)
            return texts[:] or [tokens.ids[:] for tokens in lists]
    raise invalid("input", "is required: a prompt, token ids or a chat")


def _chat(chat: pb.Chat) -> Chat:
    fields = _set_fields(chat)
    for name, most in length_limits(Chat).items():
        check_length(name, fields.get(name), most)
    fields["messages"] = list(map(_message, chat.messages))
    size = sum(len(tool.parameters) for tool in chat.tools)
    at_most("tools", size, MAX_PARAMETERS_CHARACTERS, "characters", of="has parameters of length")
    fields["tools"] = [{"function": _function(tool)} for tool in chat.tools]
    if "tool_name" in fields:
        fields["tool_choice"] = {"function": {"name": fields.pop("tool_name")}}
    return validate(Chat, fields)


def _message(message: pb.ChatMessage) -> dict[str, Any]:
    fields = _set_fields(message) | {"tool_calls": list(map(_tool_call, message.tool_calls))}
    if fields.pop("parts", None):
        if message.content:
            raise invalid("messages", "has one with both content and parts: give one of them")
        fields["content"] = list(map(_part, message.parts))
    return fields


def _part(part: pb.ContentPart) -> dict[str, Any]:
    """As the chat API spells it."""
    fields: dict[str, Any] = _set_fields(part) | {"type": part.WhichOneof("part")}
    if frames := fields.pop("frames", None):
        fields |= {"type": "video", "video": frames.images[:]}
    return fields


def _function(tool: pb.Tool) -> dict[str, Any]:
    try:
        parameters = read_json_object(tool.parameters.encode() or b"{}")
    except ValueError as error:
        raise invalid("tools", f"has {tool.name[:100]!r}, whose parameters {error}") from None
    return _set_fields(tool) | {"parameters": parameters}


def _tool_call(call: pb.ToolCall) -> dict[str, Any]:
    return {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}


def _set_fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


async def _responses(answer: Answer) -> AsyncIterator[pb.GenerateResponse]:
    unfinished, unbegun = answer.choices, set(range(answer.choices))
    async for items in answer:
        scored: dict[int, pb.GenerateResponse] = {}
        for item in items:
            if isinstance(item, Score):
                index = item.prompt * answer.options.n
                response = scored.setdefault(index, _response(answer, index))
                response.prompt_logprobs.add(**_set_fields(item.token))
        for response in scored.values() if items else [_response(answer, 0)]:
            yield response
        for delta in (item for item in items if isinstance(item, Delta)):
            response = _with_delta(_response(answer, delta.choice), delta)
            if delta.choice in unbegun and answer.options.return_token_ids:
                response.prompt_token_ids.extend(answer.prompt_of(delta.choice).ids)
            if len(unbegun) == answer.choices and answer.timing:
                response.timing.CopyFrom(answer.timing)
            unbegun.discard(delta.choice)
            unfinished -= bool(delta.finish)
            if not unfinished:
                response.usage.CopyFrom(_usage(answer))
                response.numerics_changed = answer.numerics_changed
                response.system_fingerprint = answer.system_fingerprint
                response.weight_version = answer.weight_version
            yield response


def _response(answer: Answer, index: int) -> pb.GenerateResponse:
    return pb.GenerateResponse(request_id=answer.id, index=index)


def _with_delta(response: pb.GenerateResponse, delta: Delta) -> pb.GenerateResponse:
    response.text, response.reasoning = delta.text, delta.reasoning
    response.finish_reason, response.routed_experts = delta.finish, delta.routed_experts
    if isinstance(delta.stopped_by, str):
        response.stop_string = delta.stopped_by
    elif delta.stopped_by is not None:
        response.stop_token_id = delta.stopped_by
    for piece in delta.calls:
        response.tool_calls.add(**vars(piece))
    if token := delta.token:
        response.token_id = token.token_id
        if token.HasField("logprob"):
            response.logprob = token.logprob
            response.top_logprobs.extend(token.top_logprobs)
    return response


def _usage(answer: Answer) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=answer.prompt_tokens,
        completion_tokens=answer.completion_tokens,
        cached_tokens=answer.cached_tokens,
        reasoning_tokens=answer.reasoning_tokens,
    )
