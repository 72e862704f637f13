"""The kvrelay.v1.Inference service."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from google.protobuf.message import Message

from kvrelay.rpc import Context, quiet_on_hangup
from kvrelay_gateway.answer import Answer, Delta
from kvrelay_gateway.errors import RETRY_SECONDS, ApiError, Problem, invalid
from kvrelay_gateway.frontend import Frontend
from kvrelay_gateway.request import (
    MAX_MESSAGES,
    Chat,
    Options,
    Request,
    check_length,
    read_request_id,
    validate,
)
from kvrelay_proto.v1 import inference_pb2 as pb


class InferenceService:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    @quiet_on_hangup
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        patience = self._frontend.settings.slow_client_seconds
        async with _errors_as_status(context):
            with await self._frontend.submit(_read(request)) as answer:
                await context.send_initial_metadata([("x-request-id", answer.id)])
                too_slow = ApiError(Problem.ABORTED, f"the client read nothing for {patience:g} s")
                async for response in _responses(answer):
                    # A server cannot take a write back, so it drops everything except that write.
                    timer = asyncio.get_running_loop().call_later(
                        patience, answer.abandon, too_slow
                    )
                    try:
                        await context.write(response)
                    finally:
                        timer.cancel()

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        async with _errors_as_status(context):
            self._frontend.cluster.dispatcher.abort(read_request_id(request.request_id))
        return pb.AbortResponse()


@contextlib.asynccontextmanager
async def _errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except ApiError as error:
        if error.problem is Problem.OVERLOADED:
            context.set_trailing_metadata([("grpc-retry-pushback-ms", str(1000 * RETRY_SECONDS))])
        await context.abort(grpc.StatusCode[error.problem.grpc_status], str(error))


def _read(request: pb.GenerateRequest) -> Request:
    prompt: str | Sequence[int] | Chat
    match request.WhichOneof("input"):
        case "prompt":
            prompt = request.prompt
        case "prompt_token_ids":
            prompt = list(request.prompt_token_ids.ids)
        case "chat":
            check_length("messages", request.chat.messages, MAX_MESSAGES)
            prompt = validate(Chat, {"messages": list(map(_set_fields, request.chat.messages))})
        case _:
            raise invalid("input", "is required: one of prompt, prompt_token_ids and chat")
    options = validate(Options, _set_fields(request.options))
    request_id = read_request_id(request.request_id) if request.request_id else None
    return Request(request.model, prompt, options, request_id)


def _set_fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


async def _responses(answer: Answer) -> AsyncIterator[pb.GenerateResponse]:
    unfinished, first = answer.options.n, True
    async for deltas in answer:
        if not deltas:
            yield pb.GenerateResponse(request_id=answer.id)
        for delta in deltas:
            response = _response(answer.id, delta)
            if first and answer.options.return_token_ids:
                response.prompt_token_ids.extend(answer.prompt)
            first = False
            unfinished -= bool(delta.finish)
            if not unfinished:
                response.usage.prompt_tokens = len(answer.prompt)
                response.usage.completion_tokens = answer.completion_tokens
            yield response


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
