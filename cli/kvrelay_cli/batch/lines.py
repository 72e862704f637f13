"""One line of a batch file, and the line of results that answers it, in OpenAI's formats."""

import json
from dataclasses import dataclass
from typing import Any

import orjson
from pydantic_core import to_json

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
ID_PREFIX = "batch_req_"
_SHOWN_CHARACTERS = 80


class BadLineError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Request:
    route: str
    body: dict[str, Any]

    def encode(self, priority: int) -> bytes:
        """A priority of the wrong type is left as it is, for the gateway to refuse."""
        own = self.body.get("priority")
        keep = own is not None and (type(own) not in (int, float) or own > priority)
        try:
            return to_json(self.body | {"priority": own if keep else priority})
        except ValueError:
            raise BadLineError("invalid_body", "body is nested beyond 254 levels") from None


@dataclass(frozen=True)
class Line:
    id: str
    """The same in every run, so that a later run can tell which lines have results."""
    number: int
    custom_id: str | None
    content: Request | BadLineError


@dataclass(frozen=True)
class Response:
    status_code: int
    request_id: str
    body: Any

    @property
    def error(self) -> dict[str, str] | None:
        """Reads both OpenAI's and Anthropic's shape of an error."""
        if self.status_code == 200:
            return None
        error = self.body.get("error") if isinstance(self.body, dict) else None
        error = error if isinstance(error, dict) else {}
        return {
            "code": str(error.get("code") or error.get("type") or f"http_{self.status_code}"),
            "message": str(error.get("message") or shown(self.body)),
        }


def parse_object(text: str) -> dict[str, Any]:
    try:
        orjson.loads(text.encode())  # It is strict, but would round integers of over 64 bits.
        fields = json.loads(text)
    except RecursionError:
        raise BadLineError("invalid_json_line", "it is nested too deeply") from None
    except UnicodeEncodeError as error:
        message = f"character {error.start + 1} is not UTF-8; save the file in that encoding"
        raise BadLineError("invalid_json_line", message) from None
    except orjson.JSONDecodeError as error:
        message = f"it is not JSON, at character {error.pos + 1}: {error.msg}"
        raise BadLineError("invalid_json_line", message) from None
    if not isinstance(fields, dict):
        raise BadLineError("invalid_json_line", f"it is {shown(fields)}, not a JSON object")
    return fields


def custom_id_of(fields: dict[str, Any]) -> str:
    if isinstance(custom_id := fields.get("custom_id"), str) and custom_id:
        return custom_id
    raise _wrong(fields, "custom_id", "a string of one character or more")


def request_of(fields: dict[str, Any]) -> Request:
    if str(fields.get("method")).upper() != "POST":
        raise _wrong(fields, "method", "POST")
    if fields.get("url") not in ROUTES:
        raise _wrong(fields, "url", f"one of {', '.join(ROUTES)}")
    if not isinstance(body := fields.get("body"), dict):
        raise _wrong(fields, "body", "a JSON object")
    if body.get("stream") not in (None, False):
        raise _wrong(body, "stream", "false, since a result is one line")
    return Request(fields["url"], body)


def result_of(line: Line, outcome: Response | BadLineError) -> dict[str, Any]:
    """`id` comes first, so that the start of a half-written result shows whose it is."""
    if isinstance(outcome, Response):
        response, error = vars(outcome), outcome.error
    else:
        response, error = None, {"code": outcome.code, "message": f"line {line.number}: {outcome}"}
    return {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}


def shown(value: object) -> str:
    """The value as JSON, cut to fit in a message."""
    try:
        text = to_json(value).decode()
    except ValueError:
        return "a deeply nested value"
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _wrong(fields: dict[str, Any], name: str, expected: str) -> BadLineError:
    found = shown(fields[name]) if name in fields else "missing"
    return BadLineError(f"invalid_{name}", f"{name} is {found}, and must be {expected}")
