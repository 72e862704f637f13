"""Sends a batch's requests, and retries those that fail for a reason that may pass."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable

import aiohttp
from pydantic_core import from_json

from kvrelay.runtime.credentials import credential_for
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.network import allow_sockets
from kvrelay_cli.batch.lines import Response
from kvrelay_cli.batch.settings import BatchSettings
from kvrelay_cli.http_client import gateway_url
from kvrelay_cli.http_session import KEY_REFUSED, http_session
from kvrelay_cli.terminal import safe_message

CONNECT_SECONDS = 10
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 10.0
_SPARE_FILES = 64
# These say nothing about the request itself. A proxy sends 502 or 504 while its gateway is away.
_PASSING = (408, 429, 499, 502, 503, 504)


class UnansweredError(Exception):
    """The request has no result yet, and a later run should send it again."""


class _PassingError(Exception):
    def __init__(self, reason: str, retry_after: str = "") -> None:
        super().__init__(reason)
        self.least_pause = float(retry_after) if retry_after.isdecimal() else 0


class Gateway:
    """A failure that every request would meet, such as a refused key, raises StartupError."""

    def __init__(self, settings: BatchSettings, tell: Callable[[str], None]) -> None:
        self._settings, self._tell = settings, tell
        if any(sign in settings.url for sign in "@?#"):  # Not shown, since it may hold a secret.
            raise StartupError(
                "--url cannot have credentials or a query; give a key with --api-key"
            )
        self._url = gateway_url(settings).removesuffix("/v1")
        self._credential = credential_for(self._url, settings.api_key)
        self._told_of_retries = False

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Checks the address first, or a wrong one would turn every line into an error."""
        settings = self._settings
        allow_sockets(settings.concurrency + _SPARE_FILES)
        key = self._credential.key
        async with http_session(key, settings.tls_ca, CONNECT_SECONDS) as self._http:
            if (status := (await self.send("/v1/models", None)).status_code) != 200:
                raise StartupError(
                    f"--url is no gateway: {self._url}/v1/models gives HTTP {status}"
                )
            yield

    async def send(self, route: str, body: bytes | None) -> Response:
        """Retries until --retry-seconds after the first failure, then raises UnansweredError."""
        limit, pause, deadline = self._settings.retry_seconds, FIRST_PAUSE_SECONDS, None
        while True:
            try:
                return await self._attempt(route, body)
            except _PassingError as error:
                problem = f"no answer from {self._url}: {self._safe(str(error))}"
                deadline = deadline or time.monotonic() + limit
                if (left := deadline - time.monotonic()) <= 0:
                    raise UnansweredError(f"{problem}, after --retry-seconds {limit:g}") from None
                if not self._told_of_retries:
                    self._told_of_retries = True
                    self._tell(f"Retrying for up to {limit:g} s: {problem}")
                # The random part keeps requests that failed together from returning together.
                wait = max(error.least_pause, pause) * random.uniform(1, 1.25)
                await asyncio.sleep(min(wait, left))
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    async def _attempt(self, route: str, body: bytes | None) -> Response:
        method, seconds = "GET" if body is None else "POST", self._settings.timeout_seconds
        try:
            async with (
                asyncio.timeout(seconds),
                self._http.request(
                    method, self._url + route, data=body, allow_redirects=False
                ) as reply,
            ):
                data = await reply.read()
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            url = self._settings.url
            raise StartupError(f"--url is {url!r}, not http[s]://HOST[:PORT][/PATH]") from None
        except aiohttp.ClientSSLError as error:
            raise StartupError(f"no TLS with {self._url} (see --tls-ca): {error}") from None
        except aiohttp.ClientResponseError:
            raise StartupError(f"no answer from {self._url}: it does not speak HTTP") from None
        except aiohttp.ClientError as error:
            raise _PassingError(str(error) or type(error).__name__) from None
        except TimeoutError:
            message = f"no answer from {self._url} within --timeout-seconds {seconds:g}"
            raise UnansweredError(message) from None
        return self._read(reply, data)

    def _read(self, reply: aiohttp.ClientResponse, data: bytes) -> Response:
        try:
            content = from_json(data, allow_inf_nan=False)
        except ValueError:
            if reply.status == 200:
                raise _PassingError("HTTP 200, with a body that is not JSON") from None
            content = data.decode(errors="replace")
        request_id = reply.headers.get("X-Request-Id", "")
        response = Response(reply.status, request_id if request_id.isascii() else "", content)
        if error := response.error:
            reason = f"HTTP {reply.status}: {error['message']}"
            # A 429 has that header if the request alone is above its tenant's limit.
            if reply.status in _PASSING and reply.headers.get("X-Should-Retry") != "false":
                raise _PassingError(reason, reply.headers.get("Retry-After", ""))
            if reply.status in KEY_REFUSED:
                reason = self._credential.explain(self._safe(reason))
                raise StartupError(f"no answer from {self._url}: {reason}; --api-key gives a key")
            if 300 <= reply.status < 400:
                raise StartupError(f"{self._url} redirects (HTTP {reply.status}); give that --url")
        return response

    def _safe(self, message: str) -> str:
        return safe_message(message, self._credential.key)
