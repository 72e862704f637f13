"""What every way of writing an Answer over HTTP has in common."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, Protocol

import orjson
from pydantic_core import to_json

from kvrelay_gateway.api.answer import Answer, Delta, Score
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.text.calls.reader import CallPiece

Json = dict[str, Any]

KEEP_ALIVE_COMMENT = b": keep-alive\n\n"


class Writer(Protocol):
    """Each token is encoded as it arrives, so that no large answer holds the event loop."""

    id: str

    async def whole(self) -> Json:
        """Reads the answer to its end."""

    def events(self, items: Sequence[Delta | Score]) -> bytes:
        """Server-sent events for what has just arrived. There may be none."""

    def keep_alive(self) -> bytes:
        """An event, if the API has one for this, since some clients do not count a comment."""

    def last_events(self, error: ApiError | None) -> bytes: ...


class Part(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


def parts_of(delta: Delta) -> Iterator[tuple[Part, str, CallPiece | None]]:
    """For the APIs whose replies are lists of parts: each new text, and the call that it begins."""
    # The rest of the open call comes first, since any other part closes it.
    rest = "".join(piece.arguments for piece in delta.calls if not piece.id)
    texts = {Part.CALL: rest, Part.REASONING: delta.reasoning, Part.TEXT: delta.text}
    yield from ((part, text, None) for part, text in texts.items() if text)
    yield from ((Part.CALL, piece.arguments, piece) for piece in delta.calls if piece.id)


def named_event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event))


def timing_fields(answer: Answer) -> Json:
    if not (timing := answer.timing):
        return {}
    stages = [{"name": stage.name, "ms": stage.ms} for stage in timing.stages]
    return {"timing": {"ttft_ms": timing.ttft_ms, "stages": stages, "trace_id": timing.trace_id}}


def closing_fields(answer: Answer) -> Json:
    fields = {"numerics_changed": answer.numerics_changed, "weight_version": answer.weight_version}
    return {name: value for name, value in fields.items() if value}


def error_body(error: ApiError) -> Json:
    kind, code = error.problem.openai_type, error.code
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}


def exact_json(value: object) -> orjson.Fragment:
    """For a caller's or a model's value, which may have an integer that is too large for orjson."""
    return orjson.Fragment(to_json(value))
