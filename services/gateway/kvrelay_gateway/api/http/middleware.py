"""Authenticates each HTTP request, gives it an id, applies CORS, and formats errors."""

import contextlib
import re
import uuid
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay.runtime.errors import StartupError
from kvrelay_gateway.api.http.connections import Connection
from kvrelay_gateway.api.http.messages.errors import anthropic_error_body
from kvrelay_gateway.api.http.receiving import ENCODINGS
from kvrelay_gateway.api.http.writer import error_body
from kvrelay_gateway.api.timeline import client_request_id
from kvrelay_gateway.errors import RETRY_SECONDS, ApiError, Problem, invalid, unexpected
from kvrelay_gateway.inputs.request import MAX_REQUEST_BYTES
from kvrelay_gateway.tenants.keys import ApiKeys
from kvrelay_gateway.tenants.tenant import Tenant

OPEN_PATHS = ("/health", "/ready", "/metrics", "/openapi.json")  # They need no key.
REQUEST_ID = web.RequestKey("request_id", str)
TENANT = web.RequestKey("tenant", Tenant)
"""On a path that needs no key, it is there only if the caller has shown one."""
_EXPOSED = ", ".join(
    ["X-Request-Id", "Retry-After"]
    + [
        f"X-RateLimit-{a}-{b}"
        for a in ("Limit", "Remaining", "Reset")
        for b in ("Requests", "Tokens")
    ]
)


class HttpMiddleware:
    def __init__(self, keys: ApiKeys, allowed_origins: str) -> None:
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
                is_open = request.path.rstrip("/") in OPEN_PATHS
                with contextlib.suppress(*[ApiError] * is_open):
                    request[TENANT] = self._tenant(request)
                return await handler(request)
            except ApiError as error:
                return _refusal(request, error)
            except web.HTTPClientError as error:  # An unknown route or method.
                problem = Problem.NOT_FOUND if error.status == 404 else Problem.INVALID
                message = f"{request.method} {request.path[:100]!r}: {error.reason}"
                response = _refusal(request, ApiError(problem, message))
                response.set_status(error.status)
                response.headers.extend({k: v for k, v in error.headers.items() if k == "Allow"})
                return response
            except Exception as error:
                if request.writer.output_size:
                    raise
                return _refusal(request, unexpected(error))

    def _tenant(self, request: web.Request) -> Tenant:
        """Anthropic's clients have their own header, and may send a placeholder in either."""
        authorization = request.headers.get("Authorization", "")
        if key := request.headers.get("X-Api-Key"):
            with contextlib.suppress(ApiError):
                return self._keys.check(f"Bearer {key}")
        return self._keys.check(authorization or (f"Bearer {key}" if key else ""))

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        theirs = client_request_id(request.headers)
        response.headers["X-Request-Id"] = theirs or request.get(REQUEST_ID, "")
        if is_anthropic(request):
            response.headers["Request-Id"] = response.headers["X-Request-Id"]
        if self._origins:
            response.headers["Vary"] = "Origin"
        if self._allows(request):
            origin = "*" if "*" in self._origins else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED

    def _check_origin(self, request: web.Request) -> None:
        """Refuses cross-origin form posts, which browsers send without a preflight."""
        unasked = request.method == "POST" and request.content_type != "application/json"
        if unasked and "Origin" in request.headers and not self._allows(request):
            raise invalid(
                "Content-Type", "must be application/json, or Origin in --allowed-origins"
            )

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return bool(origin and self._origins & {"*", origin.lower()})


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def is_anthropic(request: web.Request) -> bool:
    """Whether the caller expects the shapes of Anthropic's API."""
    path = request.path
    by_header = path.startswith("/v1/models") and "Anthropic-Version" in request.headers
    return by_header or path.startswith("/v1/messages")


def _refusal(request: web.Request, error: ApiError) -> web.Response:
    body = anthropic_error_body(error) if is_anthropic(request) else error_body(error)
    response = json_response(body, error.problem.http_status)
    if error.problem in (Problem.OVERLOADED, Problem.RATE_LIMITED, Problem.UNAVAILABLE):
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    elif error.problem is Problem.UNAUTHENTICATED:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif error.problem is Problem.UNSUPPORTED_ENCODING:
        response.headers["Accept-Encoding"] = ENCODINGS
    elif error.problem in (Problem.TOO_SLOW, Problem.TOO_LARGE):
        response.force_close()
    response.headers.update(error.headers)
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
    """Accepts a list with commas, or a JSON list as vLLM's flag does."""
    origins = {
        entry.lower().rstrip("/")
        for entry in re.findall(r"(?:\[[\da-f:]+\]|[^\s,;\[\]\"'])+", text)
    }
    for origin in origins - {"*"}:
        if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*]+", origin):
            raise StartupError(f"--allowed-origins has {origin!r}, not * or scheme://host[:port]")
    return origins
