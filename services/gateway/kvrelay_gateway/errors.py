"""Why a request is refused, and how each API says so."""

import logging
import traceback
from collections.abc import Mapping
from enum import Enum

log = logging.getLogger(__name__)

RETRY_SECONDS = 1
CONTEXT_EXCEEDED = "context_length_exceeded"


class Problem(Enum):
    """The HTTP status, the gRPC status, and OpenAI's error type."""

    INVALID = 400, "INVALID_ARGUMENT", "invalid_request_error"
    UNAUTHENTICATED = 401, "UNAUTHENTICATED", "authentication_error"
    FORBIDDEN = 403, "PERMISSION_DENIED", "permission_error"
    NOT_FOUND = 404, "NOT_FOUND", "invalid_request_error"
    TOO_SLOW = 408, "DEADLINE_EXCEEDED", "invalid_request_error"
    TOO_LARGE = 413, "RESOURCE_EXHAUSTED", "invalid_request_error"
    UNSUPPORTED_ENCODING = 415, "UNIMPLEMENTED", "invalid_request_error"
    OVERLOADED = 429, "RESOURCE_EXHAUSTED", "rate_limit_error"
    RATE_LIMITED = 429, "RESOURCE_EXHAUSTED", "rate_limit_exceeded"
    ABORTED = 499, "CANCELLED", "request_aborted"
    FAILED = 500, "INTERNAL", "server_error"
    UNAVAILABLE = 503, "UNAVAILABLE", "server_error"
    MISMATCHED = 503, "FAILED_PRECONDITION", "server_error"

    def __init__(self, http_status: int, grpc_status: str, openai_type: str) -> None:
        self.http_status = http_status
        self.grpc_status = grpc_status
        self.openai_type = openai_type


class ApiError(Exception):
    def __init__(
        self,
        problem: Problem,
        message: str,
        field: str | None = None,
        code: str | None = None,
        overflow: tuple[int, int] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`code` is OpenAI's, for the few errors that clients tell apart.

        `overflow` is how many tokens a request needs at least, and the context that it exceeds.
        """
        super().__init__(message)
        self.problem = problem
        self.field = field
        self.code = code or problem.name.lower()
        self.overflow = overflow
        self.headers = headers or {}

    def copy(self) -> "ApiError":
        """The same error without its traceback, which refers to the locals of every frame."""
        return ApiError(self.problem, str(self), self.field, self.code, self.overflow, self.headers)

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """`names` maps a field to what the caller called it, where that differs."""
        if not self.field or (outer := self.field.partition(".")[0]) not in names:
            return self
        name = names[outer] + self.field.removeprefix(outer)
        message = name + str(self).removeprefix(self.field)
        return ApiError(self.problem, message, name, self.code, self.overflow)


def invalid(field: str, complaint: str) -> ApiError:
    return ApiError(Problem.INVALID, f"{field} {complaint}", field)


def beyond_context(field: str, complaint: str, context: int, tokens: int = 0) -> ApiError:
    """Clients trim a chat and try again when they see these words, or this code."""
    message = f"{field} {complaint}. This model's maximum context length is {context} tokens"
    return ApiError(
        Problem.INVALID, message, field, CONTEXT_EXCEEDED, (max(tokens, context + 1), context)
    )


def unexpected(error: Exception) -> ApiError:
    """Logs where it came from, but not its message, which may quote a prompt."""
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(Problem.FAILED, f"the gateway met an unexpected {type(error).__name__}")


def too_slow(seconds: float) -> ApiError:
    message = f"the request did not arrive within the limit of {seconds:g} s (--receive-seconds)"
    return ApiError(Problem.TOO_SLOW, message)


def too_slow_to_read(seconds: float) -> ApiError:
    return ApiError(
        Problem.ABORTED, f"the client read nothing for {seconds:g} s", code="slow_client"
    )


def at_most(field: str, value: int, limit: int, because: str, *, of: str = "is") -> None:
    if value > limit:
        raise invalid(field, f"{of} {value}, above the limit of {limit} ({because})")
