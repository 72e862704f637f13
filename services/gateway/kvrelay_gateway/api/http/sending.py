"""Sends an answer, whole or as events, to a client that may stop reading or leave."""

import time
from typing import cast

import orjson
from aiohttp import web

from kvrelay_gateway.api.answer import Answer
from kvrelay_gateway.api.http.delivery import WatchedTransport
from kvrelay_gateway.api.http.writer import KEEP_ALIVE_COMMENT, Writer
from kvrelay_gateway.errors import ApiError, too_slow_to_read
from kvrelay_gateway.settings import GatewaySettings

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
# Large bodies are written in pieces, since TLS and the transport copy them.
_PIECE_BYTES = 256 << 10


async def send(
    request: web.Request, answer: Answer, writer: Writer, streamed: bool, settings: GatewaySettings
) -> web.StreamResponse:
    """Headers wait for the first write, so that a failure before it still gets its own status."""
    response = web.StreamResponse(headers=answer.headers)
    transport = cast(WatchedTransport | None, request.transport)

    async def write(data: bytes, *, last: bool = False) -> None:
        if not response.prepared:
            await response.prepare(request)
        final = max(len(data) - 1, 0) // _PIECE_BYTES * _PIECE_BYTES
        for at in range(0, final, _PIECE_BYTES):
            await response.write(data[at : at + _PIECE_BYTES])
        await (response.write_eof if last else response.write)(data[final:])

    async def stream() -> bytes:
        """Returns the last events, which are yet to be written."""
        response.headers.update(_STREAM_HEADERS)
        last_event = time.monotonic()
        try:
            async for items in answer:
                events, now = writer.events(items), time.monotonic()
                # Tokens may come for long and make no event, as those of hidden thinking do.
                if not items or now - last_event >= settings.stream_keepalive_seconds:
                    events = events or writer.keep_alive()
                last_event = now if events else last_event
                await write(events or KEEP_ALIVE_COMMENT)
        except ApiError as error:
            if not response.prepared:
                raise
            return writer.last_events(error)
        return writer.last_events(None)

    if transport:
        transport.on_stall = lambda: answer.abandon(too_slow_to_read(settings.slow_client_seconds))
    try:
        rest = await stream() if streamed else orjson.dumps(await writer.whole())
        if not streamed:
            response.content_type, response.content_length = "application/json", len(rest)
        await write(rest, last=True)
    except ConnectionError:  # The client left, or was dropped.
        if transport:
            transport.abort()
    finally:
        if transport:
            transport.on_stall = None
    return response
