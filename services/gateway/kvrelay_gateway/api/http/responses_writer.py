"""Writes an Answer in the Responses format, where events open, fill and close each item."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import orjson

from kvrelay_gateway.api.answer import Answer, Delta, Score
from kvrelay_gateway.api.http.responses_body import ResponseContext
from kvrelay_gateway.api.http.writer import Json, closing_fields, timing_fields
from kvrelay_gateway.errors import ApiError
from kvrelay_proto.v1.inference_pb2 import FINISH_REASON_LENGTH


class _Kind(NamedTuple):
    id_prefix: str
    blank: Json
    events: str
    part: Json | None
    """The template of its one content part. A call has none."""


_REASONING = _Kind(
    "rs", {"type": "reasoning", "summary": []}, "reasoning_text", {"type": "reasoning_text"}
)
_MESSAGE = _Kind(
    "msg",
    {"type": "message", "role": "assistant"},
    "output_text",
    {"type": "output_text", "annotations": [], "logprobs": []},
)
_CALL = _Kind("fc", {"type": "function_call"}, "function_call_arguments", None)


class ResponsesWriter:
    def __init__(self, answer: Answer, model: str, echo: ResponseContext) -> None:
        self.id = f"resp_{answer.id}"
        self._answer = answer
        self._streamed = echo.stream
        self._output: list[Json] = []
        self._namespaced = echo.namespaced
        self._response = echo.repeated | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "store": False,
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        self._open: _Kind | None = None
        self._texts: list[str] = []
        self._cut_short = False
        self._numbers = itertools.count()
        self._events: list[bytes] = []
        for name in ("created", "in_progress"):
            self._emit(name, response=self._response)

    async def whole(self) -> Json:
        async for items in self._answer:
            self.events(items)
        self.last_events(None)
        return self._response

    def events(self, items: Sequence[Delta | Score]) -> bytes:
        for delta in (item for item in items if isinstance(item, Delta)):
            # The rest of the open call comes first, since any other item closes it.
            self._add(_CALL, "".join(piece.arguments for piece in delta.calls if not piece.id))
            self._add(_REASONING, delta.reasoning)
            self._add(_MESSAGE, delta.text)
            for piece in delta.calls:
                if piece.id:
                    names = self._namespaced.get(piece.name, {"name": piece.name})
                    self._begin(_CALL, call_id=piece.id, **names, arguments="")
                    self._add(_CALL, piece.arguments)
            self._cut_short = delta.finish == FINISH_REASON_LENGTH
        events, self._events = self._events, []
        return b"".join(events)

    def last_events(self, error: ApiError | None) -> bytes:
        if not self._output:
            self._begin(_MESSAGE)
        status = "failed" if error else "incomplete" if self._cut_short else "completed"
        self._close("completed" if status == "completed" else "incomplete")
        answer = self._answer
        self._response |= timing_fields(answer) | closing_fields(answer)
        self._response |= {
            "status": status,
            "system_fingerprint": answer.system_fingerprint or None,
            "error": error and {"code": "server_error", "message": str(error)},
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut_short else None,
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": answer.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }
        self._emit(status, response=self._response)
        return self.events(())

    def _add(self, kind: _Kind, text: str) -> None:
        if text:
            if self._open is not kind:
                self._begin(kind)
            self._texts.append(text)
            self._emit(f"{kind.events}.delta", **self._place(kind), delta=text)

    def _begin(self, kind: _Kind, **fields: str) -> None:
        self._close("completed")
        self._open, index = kind, len(self._output)
        item = kind.blank | {"id": f"{kind.id_prefix}_{self._answer.id}_{index}", **fields}
        item |= {"status": "in_progress"} | ({"content": []} if kind.part else {})
        self._output.append(item)
        self._emit("output_item.added", output_index=index, item=item)
        if kind.part:
            self._emit("content_part.added", **self._place(kind), part=kind.part | {"text": ""})

    def _close(self, status: str) -> None:
        if not (kind := self._open):
            return
        item, text, place = self._output[-1], "".join(self._texts), self._place(kind)
        self._open, self._texts, item["status"] = None, [], status
        if kind.part:
            item["content"] = [kind.part | {"text": text}]
            self._emit(f"{kind.events}.done", **place, text=text)
            self._emit("content_part.done", **place, part=item["content"][0])
        else:
            item["arguments"] = text
            self._emit(f"{kind.events}.done", **place, name=item["name"], arguments=text)
        self._emit("output_item.done", output_index=place["output_index"], item=item)

    def _place(self, kind: _Kind) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return place | ({"content_index": 0, "logprobs": []} if kind.part else {})

    def _emit(self, name: str, /, **fields: object) -> None:
        if self._streamed:
            event = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
            self._events.append(
                b"event: response.%b\ndata: %b\n\n" % (name.encode(), orjson.dumps(event))
            )
