"""Receives a request's body, within the limits on its size and time, and parses it."""

import asyncio
import re
import reprlib
import zlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from aiohttp import web
from aiohttp.compression_utils import ZLibDecompressor

from kvrelay_gateway.api.frontend import Frontend
from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.api.input_pool import Body
from kvrelay_gateway.errors import ApiError, Problem, invalid, too_slow
from kvrelay_gateway.inputs.json_input import TooMuchJsonError, read_json_object
from kvrelay_gateway.tenants.tenant import Tenant

T = TypeVar("T")

ENCODINGS = "gzip, deflate"
PIECE_BYTES = 64 << 10
_MEDIA_PART = re.compile(rb'"type": ?"((?:input_)?(?:image|audio|video|file)(?:_url)?)"')


async def read_body(
    request: web.Request, frontend: Frontend, tenant: Tenant, read: Callable[[Json], T]
) -> T:
    """Receives it, and then parses and reads it on a thread."""
    with Body(frontend.input_pool, tenant) as body:
        await receive(request, body, frontend.settings.receive_seconds)
        return await frontend.prepare(lambda: read(parse(body)), body.size, tenant)


async def receive(request: web.Request, body: Body, seconds: float) -> None:
    _check_size(request.content_length or 0, body)
    encoding, pieces = _encoding_of(request), _pieces(request, body)
    try:
        async with asyncio.timeout(seconds):
            async for piece in _inflated(pieces, encoding) if encoding else pieces:
                _check_size(body.size + len(piece), body)
                await body.add(piece)
    except TimeoutError:
        raise too_slow(seconds) from None
    except web.RequestPayloadError as error:
        raise invalid("the body", f"cannot be read: {' '.join(str(error).split())}") from error


def parse(body: Body) -> Json:
    try:
        return read_json_object(data := body.take())
    except TooMuchJsonError as error:
        media = _MEDIA_PART.search(data, 0, 1 << 20)
        hint = "messages, prompt, stop and the like have lower limits of their own"
        hint = (
            f"it has {media[1].decode()!r} parts: send a file in base64, not as numbers"
            if media
            else hint
        )
        raise invalid("the body", f"{error} ({hint})") from None
    except ValueError as error:
        raise invalid("the body", str(error)) from None


def _encoding_of(request: web.Request) -> str:
    given = ", ".join(request.headers.getall("Content-Encoding", ()))
    encoding = given.strip().lower().removeprefix("x-")
    if encoding in ("", "identity"):
        return ""
    if encoding not in ENCODINGS.split(", "):
        message = f"Content-Encoding is {reprlib.repr(given)}: send no encoding, or {ENCODINGS}"
        raise ApiError(Problem.UNSUPPORTED_ENCODING, message, "Content-Encoding")
    return encoding


async def _pieces(request: web.Request, body: Body) -> AsyncIterator[bytes]:
    async for piece in request.content.iter_any():
        _check_size(request.content.total_bytes, body)
        yield piece


async def _inflated(pieces: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    inflater = None
    async for piece in pieces:
        # Some clients leave out the zlib header, whose first byte names the method 8.
        bare = encoding == "deflate" and piece[0] & 15 != zlib.DEFLATED
        inflater = inflater or ZLibDecompressor(encoding, suppress_deflate_header=bare)
        while piece or inflater.data_available:
            try:
                inflated, piece = inflater.decompress_sync(piece, PIECE_BYTES), b""
            except (zlib.error, ValueError):
                raise invalid("the body", f"is not {encoding}, as Content-Encoding says") from None
            yield inflated


def _check_size(size: int, body: Body) -> None:
    if size > body.most_bytes:
        message = f"the body has {size} bytes or more, above the limit of {body.most_bytes}"
        raise ApiError(Problem.TOO_LARGE, message)
