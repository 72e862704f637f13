import contextlib
from collections.abc import Iterator

import grpc

from kvrelay.runtime.credentials import Credential


class KvrelayError(Exception):
    """The base of every error. An internal fault in the server raises this class itself."""


class InvalidRequestError(KvrelayError):
    """The request is wrong or too large. The message names the field."""


class AuthenticationError(KvrelayError):
    """The API key is missing or wrong."""


class NotFoundError(KvrelayError):
    """The server has no model of that name."""


class OverloadedError(KvrelayError):
    """A queue is full. Try again in a second."""


class UnavailableError(KvrelayError):
    """The gateway cannot be reached, or has no worker that can serve."""


class AbortedError(KvrelayError):
    """Someone aborted the request."""


class DeadlineExceededError(KvrelayError, TimeoutError):
    """The call's timeout passed. The workers have stopped computing the request."""


_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.FAILED_PRECONDITION: UnavailableError,
    grpc.StatusCode.CANCELLED: AbortedError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


@contextlib.contextmanager
def typed_errors(credential: Credential) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, details = error.code(), error.details() or ""
        if code is grpc.StatusCode.UNAUTHENTICATED:
            details = credential.explain(details)
        # gRPC gives an oversized message the status of a full queue, but no retry will help it.
        too_large = code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details
        kind = InvalidRequestError if too_large else _ERRORS.get(code, KvrelayError)
        raise kind(details) from None
