"""The few HTTP calls that commands make to a gateway."""

import contextlib
import json
import urllib.request
from http.client import HTTPResponse
from urllib.error import HTTPError


def call(url: str, body: object = None, timeout: float = 10) -> HTTPResponse:
    """Raises OSError unless the status is 200. A proxy in the environment is not used."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    response: HTTPResponse = opener.open(request, timeout=timeout)
    return response


def error_of(failure: OSError) -> dict[str, str]:
    """The gateway's error object, if it sent one."""
    if isinstance(failure, HTTPError):
        with failure, contextlib.suppress(OSError, ValueError, KeyError):
            return dict(json.load(failure)["error"])
    return {"message": str(failure)}
