"""The few HTTP calls that commands make to a gateway."""

import contextlib
import json
import ssl
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from http.client import BadStatusLine, HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError

import click

from kvrelay.runtime.credentials import Credential, credential_for
from kvrelay.runtime.flags import flag
from kvrelay.runtime.network import key_to_send


@dataclass(frozen=True, kw_only=True)
class AccessSettings:
    api_key: str | None = flag(
        None,
        "The gateway's API key. [default: $KVRELAY_API_KEY, for the gateway that it belongs to]",
        kind=str,
        secret=True,
        from_variable=False,
    )
    tls_ca: str | None = flag(
        None, "PEM authority of the gateway's certificate. [default: the system's]", kind=str
    )


@dataclass(frozen=True, kw_only=True)
class ClientSettings(AccessSettings):
    url: str = flag("http://127.0.0.1:8000", "The gateway's HTTP address.")


def call(
    url: str,
    body: object = None,
    timeout: float = 10,
    *,
    api_key: str | None = None,
    tls: ssl.SSLContext | None = None,
) -> HTTPResponse:
    """Raises OSError unless the status is 200. A proxy in the environment is not used."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    if key := key_to_send(api_key):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    response: HTTPResponse = urllib.request.build_opener(*handlers).open(request, timeout=timeout)
    return response


def trusting(path: str, flag_name: str) -> ssl.SSLContext:
    """Trusts the file's certificates, whether or not they are an authority's."""
    from kvrelay.runtime.tls import read_authority

    context = ssl.create_default_context(cadata=read_authority(path, flag_name).decode())
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def error_of(failure: Exception) -> dict[str, str]:
    """The gateway's error object, if it sent one."""
    if isinstance(failure, HTTPError):
        with failure, contextlib.suppress(OSError, ValueError, KeyError):
            return dict(json.load(failure)["error"])
    return {"message": "it does not speak HTTP" if type(failure) is BadStatusLine else str(failure)}


class NoAnswerError(click.ClickException):
    def __init__(self, url: str, cause: Exception, credential: Credential) -> None:
        reason = error_of(cause)["message"]
        if getattr(cause, "code", None) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            reason = f"{credential.explain(reason)}; --api-key gives a key"
        super().__init__(f"no answer from {url}: {reason}")
        self.reason = reason
        self.busy = getattr(cause, "code", None) == HTTPStatus.TOO_MANY_REQUESTS
        self.refused = isinstance(getattr(cause, "reason", None), ConnectionRefusedError)


def gateway_url(settings: ClientSettings) -> str:
    scheme = "" if "://" in settings.url else "https://" if settings.tls_ca else "http://"
    return scheme + settings.url.rstrip("/")


@contextlib.contextmanager
def call_gateway(
    settings: ClientSettings, path: str, body: object, timeout: float
) -> Iterator[HTTPResponse]:
    url = gateway_url(settings)
    tls = trusting(settings.tls_ca, "--tls-ca") if settings.tls_ca else None
    credential = credential_for(url, settings.api_key)
    try:
        with call(url + path, body, timeout, api_key=credential.key, tls=tls) as response:
            yield response
    except (OSError, ValueError, HTTPException) as error:
        raise NoAnswerError(url, error, credential) from error


def ask_gateway(
    settings: ClientSettings, path: str = "/status", body: object = None, timeout: float = 10
) -> Any:
    with call_gateway(settings, path, body, timeout) as response:
        return json.load(response)


def events(response: HTTPResponse) -> Iterator[Any]:
    """Yields a stream's server-sent events. An error event raises OSError."""
    for line in response:
        if line.startswith(b"data: {"):
            if error := (event := json.loads(line.removeprefix(b"data: "))).get("error"):
                raise OSError(error["message"])
            yield event
