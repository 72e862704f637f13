"""The HTTP routes: OpenAI's, vLLM's for tokens, and those for operators."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiohttp import web

from kvrelay_gateway.answer import Answer
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.frontend import Frontend
from kvrelay_gateway.http_api import bodies, openapi
from kvrelay_gateway.http_api.completions_writer import ChatWriter, CompletionWriter
from kvrelay_gateway.http_api.guard import REQUEST_ID, TENANT, json_response, read_body
from kvrelay_gateway.http_api.responses_body import read_responses
from kvrelay_gateway.http_api.responses_writer import ResponsesWriter
from kvrelay_gateway.http_api.sending import Reply
from kvrelay_gateway.http_api.writer import Json, Writer
from kvrelay_gateway.status import status_of
from kvrelay_gateway.timeline import Timeline
from kvrelay_gateway.validation import validate

T = TypeVar("T")

_BYTES_PER_UNIT = 8  # Validating so many costs about what tokenizing one character does.


class Routes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._started = int(time.time())

    def add_to(self, app: web.Application) -> None:
        for route, path, handler in (
            (web.post, "/v1/completions", self._completions),
            (web.post, "/v1/chat/completions", self._chat),
            (web.post, "/v1/responses", self._responses),
            (web.post, "/tokenize", self._tokenize),
            (web.post, "/detokenize", self._detokenize),
            (web.get, "/v1/models", self._models),
            (web.get, "/v1/models/{model:.+}", self._model),
            (web.get, "/openapi.json", self._openapi),
            (web.get, "/health", self._health),
            (web.get, "/ready", self._ready),
            (web.get, "/status", self._status),
            (web.post, "/status/probe", self._probe),
            (web.get, "/metrics", self._frontend.metrics.serve),
        ):
            app.add_routes([route(path, handler), route(f"{path}/", handler)])

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        with self._timeline(request, "text_completion") as timeline:
            asked = await self._read(request, bodies.read_completion)
            new_writer = partial(CompletionWriter, envelope=asked.envelope)
            return await self._generate(request, timeline, asked, new_writer)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        with self._timeline(request, "chat") as timeline:
            asked = await self._read(request, bodies.read_chat)
            new_writer = partial(ChatWriter, envelope=asked.envelope)
            return await self._generate(request, timeline, asked, new_writer)

    async def _responses(self, request: web.Request) -> web.StreamResponse:
        with self._timeline(request, "chat") as timeline:
            asked, echo = await self._read(request, read_responses)
            new_writer = partial(ResponsesWriter, echo=echo, streamed=asked.envelope.stream)
            return await self._generate(request, timeline, asked, new_writer)

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        asked, with_strings = await self._read(request, bodies.read_tokenize)
        ids, frontend = await self._frontend.tokenize(asked), self._frontend
        body = {"count": len(ids), "max_model_len": self._context(), "tokens": ids}
        name_of, strings = frontend.tokenizer.backend.id_to_token, None
        if with_strings:
            strings = await frontend.prepare(lambda: [name_of(id_) for id_ in ids], len(ids))
        return json_response(body | {"token_strs": strings})

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        asked = await self._read(request, partial(validate, bodies.Detokenizing))
        return json_response({"prompt": await self._frontend.detokenize(asked.model, asked.tokens)})

    async def _models(self, request: web.Request) -> web.StreamResponse:
        models = list(map(self._describe, self._frontend.model_names))
        return json_response({"object": "list", "data": models})

    async def _model(self, request: web.Request) -> web.StreamResponse:
        name = request.match_info["model"]
        known = name in self._frontend.model_names
        name = name if known else self._frontend.check_model(name.removesuffix("/") or name)
        return json_response(self._describe(name))

    async def _openapi(self, request: web.Request) -> web.StreamResponse:
        return json_response(await self._frontend.prepare(openapi.document, float("inf")))

    async def _health(self, request: web.Request) -> web.StreamResponse:
        return json_response({"status": "alive"})

    async def _ready(self, request: web.Request) -> web.StreamResponse:
        if trouble := self._frontend.cluster.trouble():
            raise trouble
        return json_response({"status": "ready"})

    async def _status(self, request: web.Request) -> web.StreamResponse:
        status = await status_of(self._frontend.cluster)
        return json_response({"model": self._frontend.model_names[0]} | status)

    async def _probe(self, request: web.Request) -> web.StreamResponse:
        pair = await self._read(request, partial(validate, bodies.Pair))
        return json_response(await self._frontend.cluster.probe(pair.prefill, pair.decode))

    def _timeline(self, request: web.Request, operation: str) -> Timeline:
        timeline = self._frontend.timeline(operation, request.headers)
        timeline.fields["request_id"] = request[REQUEST_ID]
        return timeline

    async def _read(self, request: web.Request, read: Callable[[Json], T]) -> T:
        body = await read_body(request, self._frontend.settings.receive_seconds)
        size = request.content.total_bytes / _BYTES_PER_UNIT
        return await self._frontend.prepare(partial(read, body), size)

    async def _generate(
        self,
        request: web.Request,
        timeline: Timeline,
        asked: bodies.Asked,
        new_writer: Callable[[Answer, str], Writer],
    ) -> web.StreamResponse:
        frontend = self._frontend
        try:
            answer = await frontend.submit(asked.request, timeline, request[TENANT])
        except ApiError as error:
            raise error.renamed(asked.names) from None
        with answer:
            writer = new_writer(answer, frontend.check_model(asked.request.model))
            timeline.span.set({"gen_ai.response.id": writer.id})
            reply = Reply(request, frontend.settings.slow_client_seconds)
            return await reply.send(answer, writer, asked.envelope.stream)

    def _describe(self, name: str) -> Json:
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "kvrelay"}
        return model | {"max_model_len": self._context()}

    def _context(self) -> int | None:
        limits = self._frontend.cluster.router.limits
        return limits.context if limits else None
