"""The HTTP routes: OpenAI's, vLLM's for tokens, and those for operators."""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

import orjson
from aiohttp import web

from kvrelay_gateway.answer import Answer
from kvrelay_gateway.frontend import Frontend
from kvrelay_gateway.http_api import bodies, openapi
from kvrelay_gateway.http_api.completions_writer import ChatWriter, CompletionWriter
from kvrelay_gateway.http_api.guard import REQUEST_ID, TENANT, json_response
from kvrelay_gateway.http_api.receiving import parse, receive
from kvrelay_gateway.http_api.responses_body import read_responses
from kvrelay_gateway.http_api.responses_writer import ResponsesWriter
from kvrelay_gateway.http_api.sending import Reply
from kvrelay_gateway.http_api.writer import Json, Writer
from kvrelay_gateway.intake import Body
from kvrelay_gateway.request import Request
from kvrelay_gateway.status import status_of
from kvrelay_gateway.validation import validate

T = TypeVar("T")
E = TypeVar("E", bound=bodies.Envelope)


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
        read = bodies.read_completion
        return await self._generate(request, "text_completion", read, CompletionWriter)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, "chat", bodies.read_chat, ChatWriter)

    async def _responses(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, "chat", read_responses, ResponsesWriter)

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        frontend = self._frontend

        def tokenize(fields: Json) -> Json:
            asked, with_strings = bodies.read_tokenize(fields)
            ids, strings = frontend.tokenize(asked, limits()), None
            if with_strings:
                strings = list(map(cache(frontend.tokenizer.backend.id_to_token), ids))
            counts = {"count": len(ids), "max_model_len": limits().context}
            return counts | {"tokens": ids, "token_strs": strings}

        limits = frontend.limits_now()
        return await self._answer(request, tokenize)

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        def detokenize(fields: Json) -> Json:
            asked = validate(bodies.Detokenizing, fields)
            return {"prompt": self._frontend.detokenize(asked.model, asked.tokens, limits())}

        limits = self._frontend.limits_now()
        return await self._answer(request, detokenize)

    async def _models(self, request: web.Request) -> web.StreamResponse:
        models = list(map(self._describe, self._frontend.model_names))
        return json_response({"object": "list", "data": models})

    async def _model(self, request: web.Request) -> web.StreamResponse:
        name = request.match_info["model"]
        known = name in self._frontend.model_names
        name = name if known else self._frontend.check_model(name.removesuffix("/") or name)
        return json_response(self._describe(name))

    async def _openapi(self, request: web.Request) -> web.StreamResponse:
        return json_response(await self._frontend.prepare(openapi.document, 0))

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

    async def _read(self, request: web.Request, read: Callable[[Json], T]) -> T:
        with Body(self._frontend.intake) as body:
            await receive(request, body, self._frontend.settings.receive_seconds)
            return await self._frontend.prepare(lambda: read(parse(body)), body.size)

    async def _answer(self, request: web.Request, work: Callable[[Json], Json]) -> web.Response:
        text = await self._read(request, lambda fields: orjson.dumps(work(fields)))
        return web.Response(body=text, content_type="application/json")

    async def _generate(
        self,
        request: web.Request,
        operation: str,
        read: Callable[[Json], tuple[Request, E]],
        new_writer: Callable[[Answer, str, E], Writer],
    ) -> web.StreamResponse:
        frontend = self._frontend
        with frontend.timeline(operation, request.headers) as timeline:
            timeline.fields["request_id"] = request[REQUEST_ID]
            with Body(frontend.intake) as body:
                await receive(request, body, frontend.settings.receive_seconds)
                answer, envelope = await frontend.submit(
                    lambda: read(parse(body)), body.size, timeline, request[TENANT]
                )
            with answer:
                writer = new_writer(answer, frontend.check_model(envelope.model), envelope)
                timeline.span.set({"gen_ai.response.id": writer.id})
                reply = Reply(request, frontend.settings.slow_client_seconds)
                return await reply.send(answer, writer, envelope.stream)

    def _describe(self, name: str) -> Json:
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "kvrelay"}
        return model | {"max_model_len": self._context()}

    def _context(self) -> int | None:
        limits = self._frontend.cluster.router.limits
        return limits.context if limits else None
