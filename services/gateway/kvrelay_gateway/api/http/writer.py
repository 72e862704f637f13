"""What every way of writing an Answer over HTTP has in common."""

from collections.abc import Sequence
from typing import Any, Protocol

from kvrelay_gateway.api.answer import Answer, Delta, Score
from kvrelay_gateway.errors import ApiError

Json = dict[str, Any]


class Writer(Protocol):
    """Each token is encoded as it arrives, so that no large answer holds the event loop."""

    id: str

    async def whole(self) -> Json:
        """Reads the answer to its end."""

    def events(self, items: Sequence[Delta | Score]) -> bytes:
        """Server-sent events for what has just arrived. There may be none."""

    def last_events(self, error: ApiError | None) -> bytes: ...


def timing_fields(answer: Answer) -> Json:
    if not (timing := answer.timing):
        return {}
    stages = [{"name": stage.name, "ms": stage.ms} for stage in timing.stages]
    return {"timing": {"ttft_ms": timing.ttft_ms, "stages": stages, "trace_id": timing.trace_id}}


def closing_fields(answer: Answer) -> Json:
    return {"numerics_changed": True} if answer.numerics_changed else {}


def error_body(error: ApiError) -> Json:
    kind, code = error.problem.openai_type, error.code
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}
