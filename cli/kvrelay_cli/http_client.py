"""The few HTTP calls that commands make to a gateway."""

import contextlib
import json
import ssl
import urllib.request
from dataclasses import dataclass
from http.client import HTTPResponse
from urllib.error import HTTPError

from kvrelay.flags import flag
from kvrelay.network import key_to_send


@dataclass(frozen=True, kw_only=True)
class AccessSettings:
    api_key: str | None = flag(None, "The gateway's API key.", kind=str, secret=True)
    tls_ca: str | None = flag(
        None, "PEM authority of the gateway's certificate. [default: the system's]", kind=str
    )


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
    from kvrelay.tls import read_authority

    context = ssl.create_default_context(cadata=read_authority(path, flag_name).decode())
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def error_of(failure: OSError) -> dict[str, str]:
    """The gateway's error object, if it sent one."""
    if isinstance(failure, HTTPError):
        with failure, contextlib.suppress(OSError, ValueError, KeyError):
            return dict(json.load(failure)["error"])
    return {"message": str(failure)}
