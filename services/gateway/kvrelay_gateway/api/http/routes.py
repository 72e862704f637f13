"""The HTTP routes for callers: OpenAI's, Anthropic's, vLLM's for tokens, and the probes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from typing import TypeVar

import orjson
from aiohttp import web

from kvrelay_gateway.api.answer import Answer
from kvrelay_gateway.api.frontend import Frontend
from kvrelay_gateway.api.http import bodies, openapi
from kvrelay_gateway.api.http.admin import AdminRoutes, Route
from kvrelay_gateway.api.http.completions_writer import ChatWriter, CompletionWriter
from kvrelay_gateway.api.http.messages.body import read_messages
from kvrelay_gateway.api.http.messages.writer import MessagesWriter
from kvrelay_gateway.api.http.middleware import REQUEST_ID, TENANT, is_anthropic, json_response
from kvrelay_gateway.api.http.receiving import parse, read_body, receive
from kvrelay_gateway.api.http.responses import store
from kvrelay_gateway.api.http.responses.body import read_responses
from kvrelay_gateway.api.http.responses.writer import ResponsesWriter
from kvrelay_gateway.api.http.sending import send
from kvrelay_gateway.api.http.writer import Json, Writer
from kvrelay_gateway.api.input_pool import Body
from kvrelay_gateway.inputs.request import Request
from kvrelay_gateway.inputs.validation import validate
from kvrelay_gateway.routing.limits import Limits
from kvrelay_gateway.tenants.tenant import ANONYMOUS
from kvrelay_proto.v1.worker_pb2 import NamedAdapter

T = TypeVar("T")
E = TypeVar("E", bound=bodies.ResponseOptions)


class Routes:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._started = int(time.time())
        self._responses = store.StoredResponses()

    def add_to(self, app: web.Application, admin: AdminRoutes) -> None:
        complete = partial(
            self._generate, "text_completion", bodies.read_completion, CompletionWriter
        )
        chat = partial(self._generate, "chat", bodies.read_chat, ChatWriter)
        message = partial(self._generate, "chat", read_messages, MessagesWriter)
        routes: Sequence[Route] = (
            (web.post, "/v1/completions", complete),
            (web.post, "/v1/chat/completions", chat),
            (web.post, "/v1/responses", self._respond),
            (web.post, "/v1/messages", message),
            (web.post, "/v1/messages/count_tokens", self._count_tokens),
            (web.post, "/tokenize", self._tokenize),
            (web.post, "/detokenize", self._detokenize),
            (web.get, "/v1/models", self._models),
            (web.get, "/v1/models/{model:.+}", self._model),
            (web.get, "/openapi.json", self._openapi),
            (web.get, "/health", self._health),
            (web.get, "/ready", self._ready),
            *admin,
        )
        for route, path, handler in routes:
            app.add_routes([route(path, handler), route(f"{path}/", handler)])

    async def _respond(self, request: web.Request) -> web.StreamResponse:
        own = store.ResponseStore(
            self._responses, request[TENANT].id, self._frontend.input_pool.most_bytes
        )

        async def expand(body: Body) -> None:
            """From here on, stored items count toward every limit as if they had been sent."""
            if store.may_refer(body.data):
                whole = await self._frontend.prepare(
                    lambda: own.expanded(parse(body)), body.size, request[TENANT]
                )
                body.close()
                body.hold(whole)

        writer = partial(ResponsesWriter, own)
        return await self._generate("chat", read_responses, writer, request, expand)

    async def _count_tokens(self, request: web.Request) -> web.StreamResponse:
        return await self._answer_by_tokens(
            request, read_messages, lambda ids, *_: {"input_tokens": len(ids)}
        )

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        tokenizer = self._frontend.processor.tokenizer

        def describe(ids: Sequence[int], with_strings: bool, limits: Limits) -> Json:
            strings = list(map(cache(tokenizer.backend.id_to_token), ids)) if with_strings else None
            counts = {"count": len(ids), "max_model_len": limits.context}
            return counts | {"tokens": ids, "token_strs": strings}

        return await self._answer_by_tokens(request, bodies.read_tokenize, describe)

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        processor = self._frontend.processor
        limits = await self._frontend.limits_now(request[TENANT])

        def detokenize(fields: Json) -> Json:
            asked = validate(bodies.Detokenizing, fields)
            self._frontend.adapter_for(asked.model, request[TENANT])
            return {"prompt": processor.prompts.detokenize(asked.tokens, limits())}

        return await self._answer(request, detokenize)

    async def _models(self, request: web.Request) -> web.StreamResponse:
        adapters = self._frontend.adapters_of(request[TENANT])
        models = [self._describe(name, request) for name in self._frontend.model_names]
        models += [self._describe(each.name, request, each) for each in adapters]
        listed = {"object": "list", "data": models}
        page = {"has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}
        return json_response(listed | page if is_anthropic(request) else listed)

    async def _model(self, request: web.Request) -> web.StreamResponse:
        name = request.match_info["model"]
        name = name if name in self._frontend.model_names else name.removesuffix("/") or name
        adapter = self._frontend.adapter_for(name, request[TENANT])
        return json_response(self._describe(name, request, adapter))

    async def _openapi(self, request: web.Request) -> web.StreamResponse:
        return json_response(await self._frontend.prepare(openapi.document, 0, ANONYMOUS))

    async def _health(self, request: web.Request) -> web.StreamResponse:
        return json_response({"status": "alive"})

    async def _ready(self, request: web.Request) -> web.StreamResponse:
        if readiness_error := self._frontend.cluster.readiness_error():
            raise readiness_error
        return json_response({"status": "ready"})

    async def _answer(self, request: web.Request, work: Callable[[Json], Json]) -> web.Response:
        text = await read_body(
            request, self._frontend, request[TENANT], lambda fields: orjson.dumps(work(fields))
        )
        return web.Response(body=text, content_type="application/json")

    async def _answer_by_tokens(
        self,
        request: web.Request,
        read: Callable[[Json], tuple[Request, T]],
        describe: Callable[[Sequence[int], T, Limits], Json],
    ) -> web.Response:
        frontend, limits = self._frontend, await self._frontend.limits_now(request[TENANT])

        def work(asked: Request, extra: T) -> bytes:
            frontend.adapter_for(asked.model, request[TENANT])
            ids = frontend.processor.tokenize(asked, limits(), request[TENANT].id)
            return orjson.dumps(describe(ids, extra, limits()))

        with Body(frontend.input_pool, request[TENANT]) as body:
            await receive(request, body, frontend.settings.receive_seconds)
            text = await frontend.prepare_request(
                lambda: read(parse(body)), work, body.size, request[TENANT], limits
            )
        return web.Response(body=text, content_type="application/json")

    async def _generate(
        self,
        operation: str,
        read: Callable[[Json], tuple[Request, E]],
        new_writer: Callable[[Answer, str, E], Writer],
        request: web.Request,
        expand: Callable[[Body], Awaitable[None]] | None = None,
    ) -> web.StreamResponse:
        frontend = self._frontend
        with frontend.timeline(operation, request.headers, request[TENANT]) as timeline:
            timeline.fields["request_id"] = request[REQUEST_ID]
            with Body(frontend.input_pool, request[TENANT]) as body:
                await receive(request, body, frontend.settings.receive_seconds)
                if expand:
                    await expand(body)
                answer, wanted = await frontend.submit(
                    lambda: read(parse(body)), body.size, timeline, request[TENANT]
                )
            with answer:
                writer = new_writer(answer, wanted.model or frontend.model_names[0], wanted)
                timeline.span.set({"gen_ai.response.id": writer.id})
                return await send(request, answer, writer, wanted.stream, frontend.settings)

    def _describe(
        self, name: str, request: web.Request, adapter: NamedAdapter | None = None
    ) -> Json:
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "kvrelay"}
        if adapter:
            model |= {"parent": self._frontend.model_names[0], "created": adapter.stamp // 10**9}
        if is_anthropic(request):
            created = datetime.fromtimestamp(self._started, UTC)
            model |= {"type": "model", "display_name": name, "created_at": created}
        limits = self._frontend.cluster.router.limits
        return model | {"max_model_len": limits.context if limits else None}
