"""The HTTP routes: OpenAI's, and those for operators."""

import asyncio
import codecs
import time
from collections.abc import Callable, Iterable
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay_gateway.answer import Answer
from kvrelay_gateway.errors import RETRY_SECONDS, ApiError, Problem, invalid
from kvrelay_gateway.frontend import Frontend
from kvrelay_gateway.openai_request import OpenAiRequest, read_chat, read_completion
from kvrelay_gateway.openai_response import ChatWriter, CompletionWriter, Json, Writer, error_body
from kvrelay_gateway.request import MAX_REQUEST_BYTES

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_NEVER_WAITS_BYTES = 16 << 10  # Too little to take an empty transport to its high-water mark.


class HttpApi:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._started = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_REQUEST_BYTES)
        for route, path, handler in (
            (web.post, "/v1/completions", self._completions),
            (web.post, "/v1/chat/completions", self._chat),
            (web.get, "/v1/models", self._models),
            (web.get, "/health", self._health),
            (web.get, "/ready", self._ready),
            (web.get, "/status", self._status),
        ):
            app.add_routes([route(path, handler), route(f"{path}/", handler)])
        return app

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, read_completion, CompletionWriter)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, read_chat, ChatWriter)

    async def _models(self, request: web.Request) -> web.StreamResponse:
        limits = self._frontend.cluster.router.limits()
        model = {
            "id": self._frontend.model_name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvrelay",
            "max_model_len": limits.context if limits else None,
        }
        return _json({"object": "list", "data": [model]})

    async def _health(self, request: web.Request) -> web.StreamResponse:
        return _json({"status": "alive"})

    async def _ready(self, request: web.Request) -> web.StreamResponse:
        if trouble := self._frontend.cluster.trouble():
            raise trouble
        return _json({"status": "ready"})

    async def _status(self, request: web.Request) -> web.StreamResponse:
        return _json({"model": self._frontend.model_name} | await self._frontend.cluster.status())

    async def _generate(
        self, request: web.Request, read: Callable[[Json], OpenAiRequest], writer_type: type[Writer]
    ) -> web.StreamResponse:
        asked = read(await _body(request))
        with await self._frontend.submit(asked.request) as answer:
            writer = writer_type(answer, self._frontend.model_name)
            reply = _Reply(request, self._frontend.settings.slow_client_seconds)
            reply.response.headers["X-Request-Id"] = answer.id
            try:
                if asked.stream:
                    await _stream(reply, answer, writer, asked.include_usage)
                else:
                    body = orjson.dumps(await writer.whole())
                    reply.response.content_type = "application/json"
                    reply.response.content_length = len(body)
                    await reply.write(body, last=True)
            except (ConnectionError, TimeoutError):  # The client left, or stopped reading.
                if request.transport:
                    request.transport.abort()
            return reply.response


class _Reply:
    """A response whose headers wait for its first write, and whose writes cannot wait for ever."""

    def __init__(self, request: web.Request, patience: float) -> None:
        self.response = web.StreamResponse()
        self._request = request
        self._patience = patience

    async def write(self, data: bytes, *, last: bool = False) -> None:
        transport = self._request.transport
        keeping_up = transport and not transport.get_write_buffer_size()
        if keeping_up and len(data) < _NEVER_WAITS_BYTES and self.response.prepared and not last:
            await self.response.write(data)  # A timer would cost more than the write.
            return
        async with asyncio.timeout(self._patience):
            await self.response.prepare(self._request)
            await (self.response.write_eof(data) if last else self.response.write(data))


async def _stream(reply: _Reply, answer: Answer, writer: Writer, usage: bool) -> None:
    """A failure before the first write still gets its own status."""
    reply.response.headers.update(_STREAM_HEADERS)
    try:
        async for deltas in answer:
            await reply.write(_events(map(writer.chunk, deltas)) or b": keep-alive\n\n")
        last = [orjson.dumps(writer.usage_chunk())] if usage else []
    except ApiError as error:
        if not reply.response.prepared:
            raise
        last = [orjson.dumps(error_body(error))]
    await reply.write(_events(last) + b"data: [DONE]\n\n", last=True)


def _events(chunks: Iterable[bytes]) -> bytes:
    return b"".join([b"data: %b\n\n" % chunk for chunk in chunks])


async def _body(request: web.Request) -> Json:
    try:
        body = orjson.loads((await request.read()).removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise invalid("the body", f"is not JSON in UTF-8: {error}") from error
    except web.RequestPayloadError as error:
        raise invalid("the body", f"cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(body, dict):
        raise invalid("the body", "is not a JSON object")
    return body


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        response = _json(error_body(error), error.problem.http_status)
        if error.problem in (Problem.OVERLOADED, Problem.UNAVAILABLE):
            response.headers["Retry-After"] = str(RETRY_SECONDS)
        return response
    except web.HTTPClientError as error:  # An unknown route or method, or too large a body.
        problem = Problem.NOT_FOUND if error.status == 404 else Problem.INVALID
        return _json(error_body(ApiError(problem, error.text or error.reason)), error.status)


def _json(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")
