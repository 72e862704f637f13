"""Authenticates each public gRPC call, reads its request, and maps errors to statuses."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import Message

from kvrelay.runtime.rpc import Context, quiet_on_hangup
from kvrelay_gateway.api.grpc.call import Call
from kvrelay_gateway.api.grpc.protobuf_input import read_message
from kvrelay_gateway.api.grpc.read_gate import WINDOW_BYTES, ReadGate
from kvrelay_gateway.api.input_pool import Body, InputPool
from kvrelay_gateway.errors import (
    RETRY_SECONDS,
    ApiError,
    Problem,
    at_most,
    invalid,
    too_slow,
    unexpected,
)
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tenants.keys import ApiKeys

MAX_QUERY_BYTES = 4096
# The most calls that may wait at one ReadGate. Each may buffer WINDOW_BYTES.
MAX_UNREAD_PROMPTS, MAX_UNREAD_OTHERS = 4096, 1024
STUCK_SECONDS = 5
KEYLESS_STUCK_SECONDS = 0.25  # A health probe may wait behind such a call, and allows a second.
MAX_KEYLESS_CALLS = 1024  # That are open, besides the first of each connection.
MAX_STALLED_BYTES = 64 << 20  # Each stalled call counts as its unsent message and WINDOW_BYTES.


@dataclass(frozen=True)
class Method:
    serve: Callable[[Any, Call], Awaitable[Message | None]]
    """Returns its one response, or writes any number."""
    query_type: type[Message] | None = None
    """A small request's type. Without one, `serve` gets a Body, which it parses on a thread."""
    streams_in: bool = False
    """`serve` answers each small request in turn. Others it gets as an iterator of bytes."""
    needs_key: bool = True


class GrpcMiddleware:
    """Serves every method as a two-way stream, so that nothing is read before the key check."""

    def __init__(self, keys: ApiKeys, settings: GatewaySettings, input_pool: InputPool) -> None:
        self._keys = keys
        self._settings = settings
        self._input_pool = input_pool
        self._calls: set[Call] = set()
        self._stalled_bytes = Counter[str]()  # By connection.
        self._keyless_calls = Counter[str]()  # By connection.
        self._bodies = ReadGate(8, MAX_UNREAD_PROMPTS, STUCK_SECONDS)
        # Queries have their own gates, so prompts and callers with no key cannot delay an Abort.
        self._queries = {
            needs_key: ReadGate(2, MAX_UNREAD_OTHERS, seconds)
            for needs_key, seconds in ((True, STUCK_SECONDS), (False, KEYLESS_STUCK_SECONDS))
        }
        # A stream of queries holds its turn while it is silent, until others need one.
        self._query_streams = ReadGate(8, MAX_UNREAD_OTHERS, seconds=1)
        # A stream of prompts may stay silent, so this gate only staggers their first reads.
        self._streams = ReadGate(8, MAX_UNREAD_OTHERS, seconds=0.1, refuses=False)

    def is_sending(self) -> bool:
        """Whether a write to a caller is still in progress."""
        return any(call.unsent_bytes for call in self._calls)

    def add(self, server: grpc.aio.Server, service: str, methods: Mapping[str, Method]) -> None:
        handlers = {name: self._handler(method) for name, method in methods.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])

    def _handler(self, method: Method) -> "grpc.RpcMethodHandler[bytes, bytes]":
        @quiet_on_hangup
        async def handle(_: AsyncIterator[bytes], context: Context) -> None:
            call = Call(context, self._settings.slow_client_seconds, self._keys)
            self._calls.add(call)
            try:
                with self._admitted(method, call):
                    await self._serve(method, call)
                return
            except ApiError as error:
                refusal = error.copy()
            except grpc.aio.BaseError:
                raise
            except Exception as error:
                refusal = unexpected(error)
            finally:
                self._calls.remove(call)
            if refusal.problem in (Problem.OVERLOADED, Problem.RATE_LIMITED):
                headers = {name.lower(): value for name, value in refusal.headers.items()}
                pushback = str(1000 * int(headers.pop("retry-after", RETRY_SECONDS)))
                context.set_trailing_metadata(
                    [("grpc-retry-pushback-ms", pushback), *headers.items()]
                )
            # gRPC cannot cancel a blocked write, and sends the status only after it.
            held = Counter({call.peer: call.unsent_bytes + WINDOW_BYTES} if call.stalled else {})
            self._stalled_bytes.update(held)
            try:
                await context.abort(grpc.StatusCode[refusal.problem.grpc_status], str(refusal))
            finally:
                if held:
                    self._stalled_bytes -= held

        return grpc.stream_stream_rpc_method_handler(handle)

    @contextlib.contextmanager
    def _admitted(self, method: Method, call: Call) -> Iterator[None]:
        """Checks the key. Calls that need none are counted, since each may buffer WINDOW_BYTES."""
        if method.needs_key:
            call.tenant()
            yield
            return
        calls, peer = self._keyless_calls, call.peer
        if peer in calls and calls.total() - len(calls) >= MAX_KEYLESS_CALLS:
            message = f"the gateway is at capacity: {calls.total()} calls with no key are open"
            raise ApiError(Problem.OVERLOADED, message)
        calls[peer] += 1
        try:
            yield
        finally:
            calls[peer] -= 1
            if not calls[peer]:
                del calls[peer]

    async def _serve(self, method: Method, call: Call) -> None:
        if method.query_type and method.streams_in:
            await self._serve_each(method, method.query_type, call)
            return
        if method.query_type:
            data = await self._read(self._queries[method.needs_key], call)
            response = await method.serve(_query(method.query_type, data), call)
        elif call.peer in self._stalled_bytes and self._stalled_bytes.total() > MAX_STALLED_BYTES:
            message = "this connection has left calls unread: read or cancel them, or connect again"
            raise ApiError(Problem.OVERLOADED, message)
        elif method.streams_in:
            response = await method.serve(self._read_all(call), call)
        else:
            with Body(self._input_pool, call.tenant()) as body:
                body.hold(await self._read(self._bodies, call))
                response = await method.serve(body, call)
        if response is not None:
            await call.write(response)

    async def _serve_each(self, method: Method, query_type: type[Message], call: Call) -> None:
        """Each is its own peer, or silent ones would hold up their connection's others for good."""
        while (data := await self._query_streams.read(call, call.receive)) is not None:
            if (response := await method.serve(_query(query_type, data), call)) is not None:
                await call.write(response)

    async def _read(self, gate: ReadGate, call: Call) -> bytes:
        """--receive-seconds is counted from when the gate lets the call be read."""
        seconds = self._settings.receive_seconds
        try:
            data = await gate.read(call.peer, lambda: asyncio.wait_for(call.receive(), seconds))
        except TimeoutError:
            raise too_slow(seconds) from None
        if data is None:
            raise invalid("the request", "is missing")
        return data

    async def _read_all(self, call: Call) -> AsyncIterator[bytes]:
        data = await self._streams.read(call.peer, call.receive)
        while data is not None:
            yield data
            del data  # The stream may now be idle for hours.
            data = await call.receive()


def _query(query_type: type[Message], data: bytes) -> Message:
    at_most("the request", len(data), MAX_QUERY_BYTES, "bytes", of="has a size of")
    return read_message(query_type, data)
