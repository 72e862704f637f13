"""Bounds how many HTTP connections there are, and how long each takes to send and to read."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import cast

import orjson

from kvrelay_gateway.api.http.delivery import WatchedTransport
from kvrelay_gateway.api.http.writer import error_body
from kvrelay_gateway.errors import RETRY_SECONDS, ApiError, Problem, too_slow
from kvrelay_gateway.settings import GatewaySettings

IDLE_SECONDS = 75.0  # Above load balancers' usual 60 s, so that they close idle connections first.
LINGER_SECONDS = 0.5  # Closing on unread bytes resets the connection, and the refusal is lost.


class Connections:
    def __init__(
        self, new_handler: Callable[[], asyncio.Protocol], most: int, settings: GatewaySettings
    ) -> None:
        self.new_handler = new_handler
        self.most = most
        self.settings = settings
        self.open: set[Connection] = set()

    def __call__(self) -> "Connection":
        return Connection(self)

    def is_sending(self) -> bool:
        """Whether any client has yet to receive bytes that were written."""
        return any(connection.transport.has_unsent_bytes() for connection in self.open)

    def close_idle(self) -> None:
        """Closes idle connections now, and each other one after its response."""
        for connection in self.open:
            connection.close_when_idle()


class Connection(asyncio.Protocol):
    """Wraps aiohttp's protocol, to add a connection limit and timeouts for reads and writes."""

    def __init__(self, connections: Connections) -> None:
        self._all = connections
        self._handler = asyncio.Protocol()  # It drops what a refused connection sends.
        self._admitted = self._serving = self._closing = False
        self._clock: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Suspends the header timeout during a request. The handler times the body itself."""
        self._stop_clock()
        self._serving = True
        try:
            yield
        finally:
            self._serving = False
            if self._closing:
                self._close_soon(0)

    def close_when_idle(self) -> None:
        self._closing = True
        if not (self._serving or self._clock):
            self._close_soon(0)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = WatchedTransport(transport, self._all.settings.slow_client_seconds)
        if len(self._all.open) >= self._all.most:
            message = f"{self._all.most} connections are open (--max-connections)"
            self._refuse(ApiError(Problem.UNAVAILABLE, message))
            return
        self._admitted = True
        self._all.open.add(self)
        self._handler = self._all.new_handler()
        self._handler.connection_made(cast(asyncio.Transport, self.transport))
        self.transport.watch()
        self._start_clock()

    def data_received(self, data: bytes) -> None:
        if not (self._serving or self._clock):
            self._start_clock()
        self._handler.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_clock()
        self.transport.forget()
        self._all.open.discard(self)
        self._handler.connection_lost(error)

    def eof_received(self) -> bool | None:
        return self._handler.eof_received()

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    def _start_clock(self) -> None:
        seconds = self._all.settings.receive_seconds
        self._clock = asyncio.get_running_loop().call_later(
            seconds, self._refuse, too_slow(seconds)
        )

    def _stop_clock(self) -> None:
        if self._clock:
            self._clock.cancel()
        self._clock = None

    def _refuse(self, error: ApiError) -> None:
        body, status = orjson.dumps(error_body(error)), HTTPStatus(error.problem.http_status)
        head = (
            f"HTTP/1.1 {status} {status.phrase}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\nRetry-After: {RETRY_SECONDS}\r\n"
            "Connection: close\r\n\r\n"
        )
        if not self.transport.is_closing():
            self.transport.write(head.encode() + body)
        self._close_soon(0 if self._admitted else LINGER_SECONDS)

    def _close_soon(self, seconds: float) -> None:
        self._clock = asyncio.get_running_loop().call_later(seconds, self.transport.close)
