"""Errors in the shape, and with the words, that Anthropic's clients act on."""

from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.errors import ApiError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def anthropic_error_body(error: ApiError) -> Json:
    message = str(error)
    if overflow := error.overflow:  # Claude Code compacts its history when it reads this.
        tokens, most = overflow
        message = f"prompt is too long: {tokens} tokens > {most} maximum ({message})"
    kind = _TYPES.get(error.problem.http_status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
