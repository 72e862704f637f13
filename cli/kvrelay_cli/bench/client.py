"""What a load needs from a protocol, and the choice of protocol by URL."""

import contextlib
from collections.abc import AsyncIterator, Collection
from typing import Any, Protocol
from urllib.parse import SplitResult, urlsplit

from kvrelay.credentials import credential_for
from kvrelay.errors import StartupError
from kvrelay.network import allow_sockets
from kvrelay_cli.bench.results import Result
from kvrelay_cli.bench.workload import Spec

CONNECT_SECONDS = 10
_OPEN_FILES = 65536


class RequestError(Exception):
    """The message is safe to print and to keep."""


class Client(Protocol):
    model: str | None
    max_model_len: int | None

    def prepare(self, spec: Spec) -> Any:
        """Does all the work that can be done before the request is due."""

    async def stream(self, prepared: Any, result: Result) -> None:
        """Adds events and counts to the result, or raises RequestError. Cancelling hangs up."""


@contextlib.asynccontextmanager
async def connect(
    url: str,
    *,
    model: str | None = None,
    chat: bool = False,
    api_key: str | None = None,
    omit_fields: Collection[str] = (),
    tls_ca: str | None = None,
) -> AsyncIterator[Client]:
    """Raises StartupError if nothing answers there."""
    address = parse_url(url)
    allow_sockets(_OPEN_FILES)
    if tls_ca and address.scheme == "http":
        raise StartupError("--tls-ca needs an https:// or grpc:// --url")
    if address.scheme == "grpc":
        if omit_fields:
            raise StartupError("--omit-fields cannot be used with a grpc:// --url")
        from kvrelay_cli.bench.grpc_client import connect_grpc

        credential = credential_for(f"{'https' if tls_ca else 'http'}://{address.netloc}", api_key)
        opening = connect_grpc(address.netloc, model, chat, credential, tls_ca)
    else:
        from kvrelay_cli.bench.openai_client import connect_openai

        credential = credential_for(address.geturl(), api_key, openai=True)
        opening = connect_openai(address.geturl(), model, chat, credential, omit_fields, tls_ca)
    async with opening as client:
        yield client


def parse_url(url: str) -> SplitResult:
    if "@" in url or "?" in url or "#" in url:  # Not echoed: these are where secrets go.
        raise StartupError("--url cannot have credentials or a query; give a key with --api-key")
    with contextlib.suppress(ValueError):
        address = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address
        if address.scheme == "grpc" and address.hostname and address.port:
            return address
    raise StartupError(f"--url is {url!r}, not http[s]://HOST[:PORT][/PATH] or grpc://HOST:PORT")


def printable(text: str) -> str:
    """One line, with nothing that a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
