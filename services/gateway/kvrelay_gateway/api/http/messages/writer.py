"""Writes an Answer as one of Anthropic's messages, where events open, fill and close each block."""

from collections.abc import Sequence
from typing import NamedTuple

import orjson

from kvrelay_gateway.api.answer import Answer, Delta, Score
from kvrelay_gateway.api.http.messages.body import MessageContext
from kvrelay_gateway.api.http.messages.errors import anthropic_error_body
from kvrelay_gateway.api.http.writer import (
    Json,
    Part,
    closing_fields,
    named_event,
    parts_of,
    timing_fields,
)
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.inputs.json_input import read_json_object
from kvrelay_proto.v1 import inference_pb2 as pb

# Clients drop thinking that has no signature. It is not checked when the block comes back.
_SIGNATURE = "a3ZyZWxheQ=="
_STOP_REASONS = {
    pb.FINISH_REASON_LENGTH: "max_tokens",
    pb.FINISH_REASON_STOP_TOKEN: "end_turn",
    pb.FINISH_REASON_STOP_STRING: "stop_sequence",
    pb.FINISH_REASON_TOOL_CALLS: "tool_use",
}


class _Kind(NamedTuple):
    blank: Json
    delta_type: str
    delta_field: str


_KINDS = {
    Part.REASONING: _Kind(
        {"type": "thinking", "thinking": "", "signature": ""}, "thinking_delta", "thinking"
    ),
    Part.TEXT: _Kind({"type": "text", "text": ""}, "text_delta", "text"),
    Part.CALL: _Kind({"type": "tool_use", "input": {}}, "input_json_delta", "partial_json"),
}


class MessagesWriter:
    def __init__(self, answer: Answer, model: str, context: MessageContext) -> None:
        self.id = f"msg_{answer.id}"
        self._answer, self._context = answer, context
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}
        self._blocks: list[Json] = []
        self._open: Part | None = None
        self._texts: list[str] = []
        self._started = False
        self._events: list[bytes] = []

    async def whole(self) -> Json:
        async for items in self._answer:
            self.events(items)
        self._close()
        return self._message(self._answer.completion_tokens) | closing_fields(self._answer)

    def events(self, items: Sequence[Delta | Score]) -> bytes:
        for delta in (item for item in items if isinstance(item, Delta)):
            if not self._started:  # Only with the first token is it known how much was cached.
                self._started = True
                self._emit("message_start", message=self._message(output_tokens=0))
            for part, text, call in parts_of(delta):
                if part is Part.REASONING and not self._context.shows_thinking:
                    continue
                if call or part is not self._open:
                    self._begin(part, {"id": call.id, "name": call.name} if call else {})
                self._texts.append(text)
                self._emit_delta(_KINDS[part].delta_type, {_KINDS[part].delta_field: text})
            if delta.finish:
                self._stop = self._stop_fields(delta)
        return self._take_events()

    def keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def last_events(self, error: ApiError | None) -> bytes:
        if error:
            return named_event(anthropic_error_body(error))
        self._close()
        usage = self._usage(self._answer.completion_tokens)
        self._emit("message_delta", delta=self._stop, usage=usage, **closing_fields(self._answer))
        self._emit("message_stop")
        return self._take_events()

    def _message(self, output_tokens: int) -> Json:
        fields = {"content": self._blocks, **self._stop, "usage": self._usage(output_tokens)}
        return self._head | fields | timing_fields(self._answer)

    def _usage(self, output_tokens: int) -> Json:
        """Unlike OpenAI's, its count of input tokens leaves out those that were cached."""
        return {
            "input_tokens": self._answer.prompt_tokens - self._answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self._answer.cached_tokens,
            "output_tokens": output_tokens,
        }

    def _stop_fields(self, last: Delta) -> Json:
        reason, asked = _STOP_REASONS[last.finish], self._answer.options.max_tokens
        if reason == "max_tokens" and asked and self._answer.completion_tokens < asked:
            reason = "model_context_window_exceeded"
        sequence = last.stopped_by if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _begin(self, part: Part, fields: Json) -> None:
        self._close()
        self._open, block = part, _KINDS[part].blank | fields
        self._emit("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)

    def _close(self) -> None:
        if not (part := self._open):
            return
        block, text = self._blocks[-1], "".join(self._texts)
        self._open, self._texts = None, []
        block |= {"input": _as_input(text)} if part is Part.CALL else {block["type"]: text}
        if part is Part.REASONING:
            block["signature"] = _SIGNATURE
            self._emit_delta("signature_delta", {"signature": _SIGNATURE})
        self._emit("content_block_stop", index=len(self._blocks) - 1)

    def _emit_delta(self, kind: str, fields: Json) -> None:
        self._emit(
            "content_block_delta", index=len(self._blocks) - 1, delta={"type": kind} | fields
        )

    def _emit(self, kind: str, **fields: object) -> None:
        if self._context.stream:
            self._events.append(named_event({"type": kind, **fields}))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _as_input(arguments: str) -> object:
    """It must be an object, so arguments that were cut or garbled are wrapped in one."""
    try:
        read_json_object(arguments.encode())
    except ValueError:
        return {"arguments": arguments}
    return orjson.Fragment(arguments)
