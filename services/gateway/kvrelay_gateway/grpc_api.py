"""The kvrelay.v1.Inference service."""

from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf.message import Message

from kvrelay.rpc import Context
from kvrelay_gateway.answer import Answer, Delta
from kvrelay_gateway.errors import ApiError, invalid
from kvrelay_gateway.frontend import Frontend
from kvrelay_gateway.request import Chat, Options, Request, validate
from kvrelay_proto.v1 import inference_pb2 as pb


class InferenceService:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        try:
            with await self._frontend.submit(_read(request)) as answer:
                await _write(answer, context)
        except ApiError as error:
            await context.abort(grpc.StatusCode[error.problem.grpc_status], str(error))


def _read(request: pb.GenerateRequest) -> Request:
    prompt: str | Sequence[int] | Chat
    match request.WhichOneof("input"):
        case "prompt":
            prompt = request.prompt
        case "prompt_token_ids":
            prompt = list(request.prompt_token_ids.ids)
        case "chat":
            prompt = validate(Chat, {"messages": list(map(_set_fields, request.chat.messages))})
        case _:
            raise invalid("input", "is required: one of prompt, prompt_token_ids and chat")
    return Request(request.model, prompt, validate(Options, _set_fields(request.options)))


def _set_fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


async def _write(answer: Answer, context: Context) -> None:
    unfinished, first = answer.options.n, True
    async for deltas in answer:
        for delta in deltas:
            response = _response(answer.id, delta)
            if first and answer.options.return_token_ids:
                response.prompt_token_ids.extend(answer.prompt)
            first = False
            unfinished -= bool(delta.finish)
            if not unfinished:
                response.usage.prompt_tokens = len(answer.prompt)
                response.usage.completion_tokens = answer.completion_tokens
            await context.write(response)


def _response(request_id: str, delta: Delta) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        request_id=request_id, index=delta.choice, text=delta.text, finish_reason=delta.finish
    )
    if token := delta.token:
        response.token_id = token.token_id
        if token.HasField("logprob"):
            response.logprob = token.logprob
            response.top_logprobs.extend(token.top_logprobs)
    return response
