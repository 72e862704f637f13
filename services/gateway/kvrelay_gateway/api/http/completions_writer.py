"""Writes an Answer in OpenAI's completion or chat format, whole or streamed."""

import base64
import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import orjson

from kvrelay_gateway.api.answer import FINISH_NAMES, Answer, Delta, Score
from kvrelay_gateway.api.http import logprobs
from kvrelay_gateway.api.http.bodies import ChoicesOptions
from kvrelay_gateway.api.http.writer import (
    KEEP_ALIVE_COMMENT,
    Json,
    closing_fields,
    error_body,
    timing_fields,
)
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.text.calls.reader import CallPiece
from kvrelay_gateway.text.stops import TextStream
from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.worker_pb2 import Token

Columns = defaultdict[str, list[object]]


@dataclass
class _Choice:
    """The tokens of one choice that go into one response or chunk."""

    index: int
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[CallPiece] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: Columns = field(default_factory=lambda: defaultdict(list))
    finish: pb.FinishReason.ValueType = pb.FINISH_REASON_UNSPECIFIED
    stopped_by: str | int | None = None
    routed_experts: bytes = b""


@dataclass
class _Echo:
    """A prompt's logprobs so far."""

    columns: Columns
    offsets: logprobs.TextOffsets


class _ChoicesWriter:
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    logprob_fields: ClassVar[tuple[str, ...]]

    def __init__(self, answer: Answer, model: str, envelope: ChoicesOptions) -> None:
        self._answer, self._options = answer, answer.options
        self._stream_options = envelope.stream_options
        self._name = logprobs.namer(answer.tokenizer, envelope.return_tokens_as_token_ids)
        self.id = self.id_prefix + answer.id
        self._head: Json = {"id": self.id, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._text_only = self._options.logprobs is None and not (
            self._options.return_token_ids or self._stream_options.continuous_usage_stats
        )
        self._around_text: dict[int, tuple[bytes, bytes]] = {}
        self._prompt_logprobs = defaultdict[int, list[object]](lambda: [None])
        self._written_tokens = 0

    async def whole(self) -> Json:
        choices = [_Choice(index) for index in range(self._answer.choices)]
        async for items in self._answer:
            for item in items:
                if isinstance(item, Score):
                    self._add_score(item)
                else:
                    self._add(choices[item.choice], item)
        return self._body(self.whole_object, choices, streamed=False) | {"usage": self._usage()}

    def events(self, items: Sequence[Delta | Score]) -> bytes:
        events = []
        for item in items:
            if isinstance(item, Score):
                self._add_score(item)
            else:
                events.append(b"data: %b\n\n" % self._chunk(item))
        return b"".join(events)

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    def last_events(self, error: ApiError | None) -> bytes:
        last = error_body(error) if error else None
        if not error and self._stream_options.include_usage:
            last = self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage()}
        return (b"data: %b\n\n" % orjson.dumps(last) if last else b"") + b"data: [DONE]\n\n"

    def _text_fields(self, choice: _Choice, streamed: bool, first: bool) -> Json:
        raise NotImplementedError

    def _add_logprobs(self, choice: _Choice, delta: Delta) -> None:
        raise NotImplementedError

    def _chunk(self, delta: Delta) -> bytes:
        """Most of a choice's chunks differ only in their text, so the rest is encoded once."""
        plain = self._text_only and not (delta.finish or delta.reasoning or delta.calls)
        if not plain or delta.choice not in self._begun:
            return self._encode_chunk(delta)
        if not (around := self._around_text.get(delta.choice)):
            blank = self._encode_chunk(delta._replace(text=""))
            before, _, after = blank.rpartition(b'""')
            around = self._around_text[delta.choice] = before, after
        return orjson.dumps(delta.text).join(around)

    def _encode_chunk(self, delta: Delta) -> bytes:
        self._add(piece := _Choice(delta.choice), delta)
        body = self._body(self.chunk_object, [piece], streamed=True)
        if self._stream_options.continuous_usage_stats:
            self._written_tokens += len(piece.token_ids)
            body["usage"] = self._usage(self._written_tokens)
        return orjson.dumps(body)

    def _add_score(self, score: Score) -> None:
        if (count := self._options.prompt_logprobs) is not None:
            entry = logprobs.prompt_entry(self._name, score.token, count)
            self._prompt_logprobs[score.prompt].append(logprobs.encoded(entry))

    def _add(self, choice: _Choice, delta: Delta) -> None:
        choice.texts.append(delta.text)
        choice.reasoning.append(delta.reasoning)
        choice.calls += delta.calls
        choice.finish, choice.stopped_by = delta.finish, delta.stopped_by
        choice.routed_experts = delta.routed_experts
        if delta.token:
            choice.token_ids.append(delta.token.token_id)
        if self._options.logprobs is not None:
            self._add_logprobs(choice, delta)

    def _body(self, kind: str, choices: list[_Choice], streamed: bool) -> Json:
        self._head["system_fingerprint"] = self._answer.system_fingerprint or None
        head = self._head if self._begun else self._head | timing_fields(self._answer)
        if choices[-1].finish:
            head = head | closing_fields(self._answer)
        return head | {"object": kind, "choices": [self._render(c, streamed) for c in choices]}

    def _render(self, choice: _Choice, streamed: bool) -> Json:
        options, first = self._options, choice.index not in self._begun
        self._begun.add(choice.index)
        fields = {
            "index": choice.index,
            **self._text_fields(choice, streamed, first),
            "logprobs": None,
            "finish_reason": FINISH_NAMES.get(choice.finish),
        }
        if choice.finish:
            fields["stop_reason"] = choice.stopped_by
        if choice.routed_experts:
            fields["routed_experts"] = base64.b64encode(choice.routed_experts).decode()
        if options.logprobs is not None:
            fields["logprobs"] = {name: choice.logprobs[name] for name in self.logprob_fields}
        if options.return_token_ids:
            fields["prompt_token_ids"] = self._answer.prompt_of(choice.index).ids if first else None
            fields["token_ids"] = choice.token_ids
        if options.prompt_logprobs is not None and first:
            fields["prompt_logprobs"] = self._prompt_logprobs[choice.index // options.n]
        return fields

    def _usage(self, completion: int | None = None) -> Json:
        prompt = self._answer.prompt_tokens
        completion = self._answer.completion_tokens if completion is None else completion
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._answer.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._answer.reasoning_tokens},
        }


class CompletionWriter(_ChoicesWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    logprob_fields = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def __init__(self, answer: Answer, model: str, envelope: ChoicesOptions) -> None:
        super().__init__(answer, model, envelope)
        self._offsets: dict[int, logprobs.TextOffsets] = {}
        self._echoes: dict[int, _Echo] = {}

    def _text_fields(self, choice: _Choice, streamed: bool, first: bool) -> Json:
        return {"text": "".join(choice.texts)}

    def _add_score(self, score: Score) -> None:
        super()._add_score(score)
        if self._options.echo and self._options.logprobs is not None:
            echo = self._echo_of(score.prompt)
            offset = echo.offsets.add(self._answer.tokenizer.bytes_of(score.token.token_id))
            self._add_row(echo.columns, score.token, offset)

    def _add_logprobs(self, choice: _Choice, delta: Delta) -> None:
        prompt = self._answer.prompt_of(choice.index)
        if choice.index not in self._offsets:
            tail = b"".join(map(self._answer.tokenizer.bytes_of, prompt.ids[-3:]))
            self._offsets[choice.index] = logprobs.TextOffsets(len(prompt.echo), tail)
            if self._options.echo:
                for name, column in self._echo_of(choice.index // self._options.n).columns.items():
                    choice.logprobs[name] += column
        if delta.token:
            offset = self._offsets[choice.index].add(self._answer.shown(prompt, delta.token))
            self._add_row(choice.logprobs, delta.token, offset)

    def _echo_of(self, index: int) -> _Echo:
        """Nothing predicts a prompt's first token, so its row has no logprob."""
        if index not in self._echoes:
            prompt = self._answer.prompts[index]
            first = self._answer.tokenizer.bytes_of(prompt.ids[0])
            row = zip(self.logprob_fields, (self._name(prompt.ids[0]), None, None, 0), strict=True)
            columns: Columns = defaultdict(list, {name: [entry] for name, entry in row})
            self._echoes[index] = echo = _Echo(columns, logprobs.TextOffsets())
            # The tokenizer may have added this token (a BOS), or the space that it starts with.
            forms = (first, first.removeprefix(b" "))
            echoed = (each for each in forms if prompt.echo.startswith(TextStream(()).push(each)))
            echo.offsets.add(next(echoed, b""))
        return self._echoes[index]

    def _add_row(self, columns: Columns, token: Token, offset: int) -> None:
        top = logprobs.completion_top(self._name, token, self._options.logprobs or 0)
        row = (self._name(token.token_id), token.logprob, logprobs.encoded(top), offset)
        for name, entry in zip(self.logprob_fields, row, strict=True):
            columns[name].append(entry)


class ChatWriter(_ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    logprob_fields = ("content",)

    def _body(self, kind: str, choices: list[_Choice], streamed: bool) -> Json:
        body = super()._body(kind, choices, streamed)
        first = body["choices"][0]
        # vLLM puts these at the top for a chat.
        if first.get("prompt_token_ids"):
            body["prompt_token_ids"] = first["prompt_token_ids"]
        for choice in body["choices"]:
            if "prompt_logprobs" in choice:
                body["prompt_logprobs"] = choice.pop("prompt_logprobs")
        return body

    def _text_fields(self, choice: _Choice, streamed: bool, first: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        text, reasoning = "".join(choice.texts), "".join(choice.reasoning)
        message["content"] = text if text or not (choice.calls or reasoning) else None
        if reasoning:  # Clients know it by either name.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if choice.calls:
            calls = itertools.groupby(choice.calls, lambda piece: piece.index)
            message["tool_calls"] = [_call(list(pieces), streamed) for _, pieces in calls]
        return {"delta" if streamed else "message": message}

    def _add_logprobs(self, choice: _Choice, delta: Delta) -> None:
        if delta.token:
            entry = logprobs.chat_entry(self._answer.tokenizer, self._name, delta.token)
            choice.logprobs["content"].append(logprobs.encoded(entry))


def _call(pieces: list[CallPiece], streamed: bool) -> Json:
    first, function = pieces[0], {"arguments": "".join(piece.arguments for piece in pieces)}
    call: Json = {"index": first.index} if streamed else {}
    if not first.id:
        return call | {"function": function}
    return call | {"id": first.id, "type": "function", "function": {"name": first.name, **function}}
