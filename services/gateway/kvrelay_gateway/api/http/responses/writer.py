"""Writes an Answer in the Responses format, where events open, fill and close each item."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay_gateway.api.answer import Answer, Delta, Score
from kvrelay_gateway.api.http.responses.body import ResponseContext
from kvrelay_gateway.api.http.responses.items import packed_reasoning
from kvrelay_gateway.api.http.responses.store import ResponseStore, item_id
from kvrelay_gateway.api.http.responses.tools import Callee
from kvrelay_gateway.api.http.writer import (
    Json,
    Part,
    closing_fields,
    exact_json,
    named_event,
    parts_of,
    timing_fields,
)
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.text.calls.reader import CallPiece
from kvrelay_proto.v1.inference_pb2 import FINISH_REASON_LENGTH


class _Kind(NamedTuple):
    id_prefix: str
    blank: Json
    events: str
    part: Json | None
    """The template of its one content part. A call has none."""


_KINDS = {
    Part.REASONING: _Kind(
        "rs", {"type": "reasoning", "summary": []}, "reasoning_text", {"type": "reasoning_text"}
    ),
    Part.TEXT: _Kind(
        "msg",
        {"type": "message", "role": "assistant"},
        "output_text",
        {"type": "output_text", "annotations": [], "logprobs": []},
    ),
    Part.CALL: _Kind(
        "fc", {"type": "function_call", "arguments": ""}, "function_call_arguments", None
    ),
}
_CUSTOM_CALL = _Kind(
    "ctc", {"type": "custom_tool_call", "input": ""}, "custom_tool_call_input", None
)


class ResponsesWriter:
    def __init__(
        self, store: ResponseStore, answer: Answer, model: str, context: ResponseContext
    ) -> None:
        self.id = f"resp_{answer.id}"
        self._store, self._answer, self._context = store, answer, context
        self._output: list[Json] = []
        repeated = {name: exact_json(value) for name, value in context.repeated.items()}
        self._response = repeated | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        self._open: Part | None = None
        self._held_call: tuple[Callee, str] | None = None
        """The open call and its id, if its item can be written only from its whole arguments."""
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
            for part, text, call in parts_of(delta):
                if call or part is not self._open:
                    self._begin(part, call)
                self._texts.append(text)
                if not self._held_call:
                    self._emit_text(_KINDS[part], "delta", delta=text)
            self._cut_short = delta.finish == FINISH_REASON_LENGTH
        events, self._events = self._events, []
        return b"".join(events)

    def keep_alive(self) -> bytes:
        """OpenAI sends this event too, although its reference does not list it."""
        return named_event({"type": "keepalive", "sequence_number": next(self._numbers)})

    def last_events(self, error: ApiError | None) -> bytes:
        if not (self._output or self._open):
            self._begin(Part.TEXT)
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
        if self._context.input_json and not error:
            self._store.add(answer.id, self._context.input_json, self._output)
        self._emit(status, response=self._response)
        return self.events(())

    def _begin(self, part: Part, call: CallPiece | None = None) -> None:
        self._close("completed")
        self._open, kind = part, _KINDS[part]
        if not call:
            self._add_item(kind, kind.blank | {"content": []})
            self._emit("content_part.added", **self._place(kind), part=self._part(kind, ""))
            return
        callee = self._context.callees.get(call.name) or Callee("function", call.name)
        if callee.type == "function":
            self._add_item(kind, kind.blank | callee.names | {"call_id": call.id})
        else:
            self._held_call = callee, call.id

    def _close(self, status: str) -> None:
        if not (part := self._open):
            return
        kind, text = _KINDS[part], "".join(self._texts)
        if self._held_call:
            self._add_held_call(*self._held_call, text)
        elif part is Part.CALL:
            self._output[-1]["arguments"] = text
            self._emit_text(kind, "done", name=self._output[-1]["name"], arguments=text)
        else:
            self._output[-1]["content"] = [content := self._part(kind, text)]
            self._emit_text(kind, "done", text=text)
            self._emit("content_part.done", **self._place(kind), part=content)
        if part is Part.REASONING and self._context.packs_reasoning:
            self._output[-1]["encrypted_content"] = packed_reasoning(text)
        self._open, self._held_call, self._texts = None, None, []
        self._output[-1]["status"] = status
        self._emit("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _add_held_call(self, callee: Callee, call_id: str, arguments: str) -> None:
        item = callee.item(arguments) | {"call_id": call_id}
        if callee.type != "custom":
            self._add_item(_KINDS[Part.CALL], item)
            return
        self._add_item(_CUSTOM_CALL, item | _CUSTOM_CALL.blank)
        self._output[-1] |= item
        self._emit_text(_CUSTOM_CALL, "delta", delta=item["input"])
        self._emit_text(_CUSTOM_CALL, "done", input=item["input"])

    def _add_item(self, kind: _Kind, fields: Json) -> None:
        id_ = item_id(kind.id_prefix, self._answer.id, index := len(self._output))
        self._output.append(item := fields | {"id": id_, "status": "in_progress"})
        self._emit("output_item.added", output_index=index, item=item)

    @staticmethod
    def _part(kind: _Kind, text: str) -> Json:
        return (kind.part or {}) | {"text": text}

    def _place(self, kind: _Kind) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return place | ({"content_index": 0, "logprobs": []} if kind.part else {})

    def _emit_text(self, kind: _Kind, stage: str, /, **fields: object) -> None:
        self._emit(f"{kind.events}.{stage}", **self._place(kind), **fields)

    def _emit(self, name: str, /, **fields: object) -> None:
        if self._context.stream:
            event = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
            self._events.append(named_event(event))
