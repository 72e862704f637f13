"""Sends an answer, whole or as events, to a client that may stop reading or leave."""

import asyncio

import orjson
from aiohttp import web

from kvrelay_gateway.answer import Answer
from kvrelay_gateway.errors import ApiError, too_slow_to_read
from kvrelay_gateway.http_api.writer import Writer

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_NEVER_WAITS_BYTES = 16 << 10  # Too little to take an empty transport to its high-water mark.


class Reply:
    """A response whose headers wait for its first write, and whose writes cannot wait for ever."""

    def __init__(self, request: web.Request, patience: float) -> None:
        self.response = web.StreamResponse()
        self._request = request
        self._patience = patience

    async def send(self, answer: Answer, writer: Writer, streamed: bool) -> web.StreamResponse:
        try:
            await (self._stream(answer, writer) if streamed else self._whole(writer))
        except (ConnectionError, TimeoutError) as error:  # The client left, or stopped reading.
            if isinstance(error, TimeoutError):
                answer.abandon(too_slow_to_read(self._patience))
            if self._request.transport:
                self._request.transport.abort()
        return self.response

    async def write(self, data: bytes, *, last: bool = False) -> None:
        transport = self._request.transport
        keeping_up = transport and not transport.get_write_buffer_size()
        if keeping_up and len(data) < _NEVER_WAITS_BYTES and self.response.prepared and not last:
            await self.response.write(data)  # A timer would cost more than the write.
            return
        async with asyncio.timeout(self._patience):
            await self.response.prepare(self._request)
            await (self.response.write_eof(data) if last else self.response.write(data))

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
