"""Sends an answer, whole or as events, to a client that may stop reading or leave."""

from typing import cast

import orjson
from aiohttp import web

from kvrelay_gateway.answer import Answer
from kvrelay_gateway.errors import ApiError, too_slow_to_read
from kvrelay_gateway.http_api.delivery import WatchedTransport
from kvrelay_gateway.http_api.writer import Writer

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_PIECE_BYTES = 256 << 10  # TLS and the transport would each copy a whole answer.


class Reply:
    """A response whose headers wait for its first write."""

    def __init__(self, request: web.Request, patience: float) -> None:
        self.response = web.StreamResponse()
        self._request = request
        self._patience = patience

    async def send(self, answer: Answer, writer: Writer, streamed: bool) -> web.StreamResponse:
        transport = self._request.transport
        watched = cast(WatchedTransport | None, transport)
        if watched:
            watched.on_stall = lambda: answer.abandon(too_slow_to_read(self._patience))
        try:
            await (self._stream(answer, writer) if streamed else self._whole(writer))
        except ConnectionError:  # The client left, or was dropped.
            if transport:
                transport.abort()
        finally:
            if watched:
                watched.on_stall = None
        return self.response

    async def write(self, data: bytes, *, last: bool = False) -> None:
        if not self.response.prepared:
            await self.response.prepare(self._request)
        final = max(len(data) - 1, 0) // _PIECE_BYTES * _PIECE_BYTES
        for at in range(0, final, _PIECE_BYTES):
            await self.response.write(data[at : at + _PIECE_BYTES])
        await (self.response.write_eof if last else self.response.write)(data[final:])

    async def _whole(self, writer: Writer) -> None:
        body = orjson.dumps(await writer.whole())
        self.response.content_type = "application/json"
        self.response.content_length = len(body)
        await self.write(body, last=True)

    async def _stream(self, answer: Answer, writer: Writer) -> None:
        """A failure before the first write still gets its own status."""
        self.response.headers.update(_STREAM_HEADERS)
        failure = None
        try:
            async for items in answer:
                await self.write(writer.events(items) or b": keep-alive\n\n")
        except ApiError as error:
            if not self.response.prepared:
                raise
            failure = error
        await self.write(writer.last_events(failure), last=True)
