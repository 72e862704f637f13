"""Chooses a client by the URL's scheme."""

import contextlib
from collections.abc import Collection
from urllib.parse import SplitResult, urlsplit

from kvrelay.runtime.credentials import credential_for
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.network import allow_sockets
from kvrelay_cli.bench.client import Client
from kvrelay_cli.bench.openai_client import OpenAiClient

_OPEN_FILES = 65536


def connect(
    url: str,
    *,
    model: str | None = None,
    chat: bool = False,
    api_key: str | None = None,
    omit_fields: Collection[str] = (),
    tls_ca: str | None = None,
) -> contextlib.AbstractAsyncContextManager[Client]:
    """Entering it raises StartupError if nothing answers there."""
    address = parse_url(url)
    allow_sockets(_OPEN_FILES)
    if tls_ca and address.scheme == "http":
        raise StartupError("--tls-ca needs an https:// or grpc:// --url")
    if address.scheme != "grpc":
        credential = credential_for(address.geturl(), api_key, openai=True)
        return OpenAiClient(model, chat, credential, omit_fields).open(address.geturl(), tls_ca)
    if omit_fields:
        raise StartupError("--omit-fields cannot be used with a grpc:// --url")
    from kvrelay_cli.bench.grpc_client import GrpcClient

    credential = credential_for(f"{'https' if tls_ca else 'http'}://{address.netloc}", api_key)
    return GrpcClient(model, chat, credential).open(address.netloc, tls_ca)


def parse_url(url: str) -> SplitResult:
    if "@" in url or "?" in url or "#" in url:  # The URL is not shown, since it may hold a secret.
        raise StartupError("--url cannot have credentials or a query; give a key with --api-key")
    with contextlib.suppress(ValueError):
        address = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address
        if address.scheme == "grpc" and address.hostname and address.port:
            return address
    raise StartupError(f"--url is {url!r}, not http[s]://HOST[:PORT][/PATH] or grpc://HOST:PORT")
