"""What every HTTP request passes: keys, CORS, its id, the reading of its body, and errors."""

import asyncio
import contextlib
import re
import uuid
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay.errors import StartupError
from kvrelay_gateway.errors import RETRY_SECONDS, ApiError, Problem, invalid, too_slow, unexpected
from kvrelay_gateway.http_api.connections import Connection
from kvrelay_gateway.http_api.writer import Json, error_body
from kvrelay_gateway.json_input import JsonReader, TooMuchJsonError
from kvrelay_gateway.keys import Keys
from kvrelay_gateway.request import MAX_REQUEST_BYTES
from kvrelay_gateway.timeline import client_request_id

OPEN_PATHS = ("/health", "/ready", "/metrics", "/openapi.json")  # They need no key.
REQUEST_ID = web.RequestKey("request_id", str)
TENANT = web.RequestKey("tenant", str)
_MEDIA_PART = re.compile(rb'"type": ?"((?:input_)?(?:image|audio|video|file)(?:_url)?)"')


class Guard:
    def __init__(self, keys: Keys, allowed_origins: str) -> None:
        self._keys = keys
        self._origins = _read_origins(allowed_origins)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._handle], client_max_size=MAX_REQUEST_BYTES)
        app.on_response_prepare.append(self._add_headers)
        return app

    @web.middleware
    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request[REQUEST_ID] = uuid.uuid4().hex
        connection = request.transport and request.transport.get_protocol()
        with (
            connection.serving() if isinstance(connection, Connection) else contextlib.nullcontext()
        ):
            try:
                if request.method == "OPTIONS" and self._allows(request):
                    return _preflight(request)
                self._check_origin(request)
                if request.path.rstrip("/") not in OPEN_PATHS:
                    request[TENANT] = self._keys.check(request.headers.get("Authorization", ""))
                return await handler(request)
            except ApiError as error:
                return _refusal(error)
            except web.HTTPClientError as error:  # An unknown route or method.
                problem = Problem.NOT_FOUND if error.status == 404 else Problem.INVALID
                message = f"{request.method} {request.path[:100]!r}: {error.reason}"
                response = json_response(error_body(ApiError(problem, message)), error.status)
                response.headers.extend({k: v for k, v in error.headers.items() if k == "Allow"})
                return response
            except Exception as error:
                if request.writer.output_size:
                    raise
                return _refusal(unexpected(error))

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        theirs = client_request_id(request.headers)
        response.headers["X-Request-Id"] = theirs or request.get(REQUEST_ID, "")
        if self._origins:
            response.headers["Vary"] = "Origin"
        if self._allows(request):
            origin = "*" if "*" in self._origins else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"

    def _check_origin(self, request: web.Request) -> None:
        """A browser asks before it sends JSON elsewhere, but any page may post a form unasked."""
        unasked = request.method == "POST" and request.content_type != "application/json"
        if unasked and "Origin" in request.headers and not self._allows(request):
            raise invalid(
                "Content-Type", "must be application/json, or Origin in --allowed-origins"
            )

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return bool(origin and self._origins & {"*", origin.lower()})


async def read_body(request: web.Request, seconds: float) -> Json:
    reader = JsonReader()
    try:
        _check_size(request.content_length or 0)
        async with asyncio.timeout(seconds):
            async for piece in request.content.iter_any():
                _check_size(request.content.total_bytes)
                reader.feed(piece)
        return reader.parse()
    except TimeoutError:
        raise too_slow(seconds) from None
    except web.RequestPayloadError as error:
        raise invalid("the body", f"cannot be read: {' '.join(str(error).split())}") from error
    except TooMuchJsonError as error:
        media = _MEDIA_PART.search(reader.data, 0, 1 << 20)
        hint = "messages, prompt, stop and the like have lower limits of their own"
        hint = f"it has {media[1].decode()!r} parts, and only text is served" if media else hint
        raise invalid("the body", f"{error} ({hint})") from None
    except ValueError as error:
        raise invalid("the body", str(error)) from None


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        message = f"the body has {size} bytes or more, above the limit of {MAX_REQUEST_BYTES}"
        raise ApiError(Problem.TOO_LARGE, message)


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def _refusal(error: ApiError) -> web.Response:
    response = json_response(error_body(error), error.problem.http_status)
    if error.problem in (Problem.OVERLOADED, Problem.UNAVAILABLE):
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    elif error.problem is Problem.UNAUTHENTICATED:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif error.problem in (Problem.TOO_SLOW, Problem.TOO_LARGE):
        response.force_close()
    return response


def _preflight(request: web.Request) -> web.Response:
    asked = request.headers.get("Access-Control-Request-Headers", "")
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": ", ".join(re.findall(r"[A-Za-z0-9_-]+", asked)),
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=allowed)


def _read_origins(text: str) -> set[str]:
    """vLLM's flag is a JSON list, which reads the same."""
    origins = {
        entry.lower().rstrip("/")
        for entry in re.findall(r"(?:\[[\da-f:]+\]|[^\s,;\[\]\"'])+", text)
    }
    for origin in origins - {"*"}:
        if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*]+", origin):
            raise StartupError(f"--allowed-origins has {origin!r}, not * or scheme://host[:port]")
    return origins
