"""What every public gRPC call passes: keys, the reading of its request, and errors as statuses."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import Message

from kvrelay.rpc import Context, quiet_on_hangup
from kvrelay_gateway.answer import Answer
from kvrelay_gateway.errors import (
    RETRY_SECONDS,
    ApiError,
    Problem,
    at_most,
    invalid,
    too_slow,
    too_slow_to_read,
    unexpected,
)
from kvrelay_gateway.grpc_api.protobuf_input import read_message
from kvrelay_gateway.keys import Keys
from kvrelay_gateway.settings import GatewaySettings

MAX_KEYLESS_BYTES = 4096


class Call:
    """The way back to a caller."""

    def __init__(self, context: Context, patience: float) -> None:
        metadata: Any = context.invocation_metadata()
        self.headers: dict[str, str] = dict(metadata or ())
        self.tenant = ""
        self._context = context
        self._patience = patience
        self._writing = asyncio.Lock()

    async def announce(self, answer: Answer) -> None:
        await self._context.send_initial_metadata([("x-request-id", answer.id)])

    async def write(self, response: Message, answer: Answer | None = None) -> None:
        """A server cannot take a write back, so a stuck one drops everything else of its answer."""

        def give_up() -> None:
            if answer:
                answer.abandon(too_slow_to_read(self._patience))

        timer = asyncio.get_running_loop().call_later(self._patience, give_up)
        try:
            async with self._writing:
                await self._context.write(response.SerializeToString())
        finally:
            timer.cancel()


@dataclass(frozen=True)
class Method:
    serve: Callable[[Any, Call], Awaitable[Message | None]]
    """Returns its one response, or writes any number."""
    request_type: type[Message]
    streams_in: bool = False
    needs_key: bool = True


class Guard:
    """Each method is served as a two-way stream, so that nothing is read before the key is good."""

    def __init__(self, keys: Keys, settings: GatewaySettings) -> None:
        self._keys = keys
        self._settings = settings

    def add(self, server: grpc.aio.Server, service: str, methods: Mapping[str, Method]) -> None:
        handlers = {name: self._handler(method) for name, method in methods.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])

    def _handler(self, method: Method) -> "grpc.RpcMethodHandler[bytes, bytes]":
        @quiet_on_hangup
        async def handle(messages: AsyncIterator[bytes], context: Context) -> None:
            try:
                await self._serve(method, messages, context)
                return
            except ApiError as error:
                refusal = error
            except grpc.aio.BaseError:
                raise
            except Exception as error:
                refusal = unexpected(error)
            if refusal.problem is Problem.OVERLOADED:
                pushback = ("grpc-retry-pushback-ms", str(1000 * RETRY_SECONDS))
                context.set_trailing_metadata([pushback])
            await context.abort(grpc.StatusCode[refusal.problem.grpc_status], str(refusal))

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _serve(
        self, method: Method, messages: AsyncIterator[bytes], context: Context
    ) -> None:
        call = Call(context, self._settings.slow_client_seconds)
        if method.needs_key:
            call.tenant = self._keys.check(call.headers.get("authorization", ""))
        requests = _read(method, messages)
        request: object = requests
        if not method.streams_in:
            try:
                async with asyncio.timeout(self._settings.receive_seconds):
                    request = await anext(requests)
            except TimeoutError:
                raise too_slow(self._settings.receive_seconds) from None
            except StopAsyncIteration:
                raise invalid("the request", "is missing") from None
        if (response := await method.serve(request, call)) is not None:
            await call.write(response)


async def _read(method: Method, messages: AsyncIterator[bytes]) -> AsyncIterator[Message]:
    async for data in messages:
        if not method.needs_key:
            at_most("the request", len(data), MAX_KEYLESS_BYTES, "bytes", of="has a size of")
        yield await read_message(method.request_type, data)
