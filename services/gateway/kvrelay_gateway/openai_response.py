"""Writes an Answer in OpenAI's shapes. A whole choice is built just as a streamed piece is."""

import time
from dataclasses import dataclass, field
from typing import Any, ClassVar

import orjson

from kvrelay_gateway.answer import Answer, Delta
from kvrelay_gateway.errors import ApiError
from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.worker_pb2 import Token

Json = dict[str, Any]

_FINISH_REASONS = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_STOP_TOKEN: "stop",
    pb.FINISH_REASON_STOP_STRING: "stop",
}


def error_body(error: ApiError) -> Json:
    kind, code = error.problem.openai_type, error.problem.name.lower()
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}


@dataclass
class _Choice:
    """Some or all of one choice's tokens, as JSON will want them."""

    index: int
    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[str, list[object]] = field(default_factory=dict)
    finish: pb.FinishReason.ValueType = pb.FINISH_REASON_UNSPECIFIED


class Writer:
    """Each token is encoded as it arrives, so that no large answer holds the event loop."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    logprob_fields: ClassVar[tuple[str, ...]]

    def __init__(self, answer: Answer, model: str) -> None:
        self._answer = answer
        self._head = {"id": self.id_prefix + answer.id, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._text_only = answer.options.logprobs is None and not answer.options.return_token_ids
        self._around_text: dict[int, tuple[bytes, bytes]] = {}

    async def whole(self) -> Json:
        choices = [_Choice(index) for index in range(self._answer.options.n)]
        async for deltas in self._answer:
            for delta in deltas:
                self._add(choices[delta.choice], delta)
        body = self._head | {
            "object": self.whole_object,
            "choices": [self._render(choice, streamed=False) for choice in choices],
            "usage": self._usage(),
        }
        if self._answer.options.return_token_ids:
            body["prompt_token_ids"] = self._answer.prompt  # Where vLLM puts it for a chat.
        return body

    def chunk(self, delta: Delta) -> bytes:
        """Most of a choice's chunks differ only in their text, so the rest is encoded once."""
        if not self._text_only or delta.finish or delta.choice not in self._begun:
            return self._encode_chunk(delta)
        if not (around := self._around_text.get(delta.choice)):
            blank = self._encode_chunk(delta._replace(text=""))
            before, _, after = blank.rpartition(b'""')
            around = self._around_text[delta.choice] = before, after
        return orjson.dumps(delta.text).join(around)

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage()}

    def _text_fields(self, text: str, streamed: bool, first: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, token: Token) -> tuple[object, ...]:
        """The token's entry in each of `logprob_fields`."""
        raise NotImplementedError

    def _encode_chunk(self, delta: Delta) -> bytes:
        self._add(piece := _Choice(delta.choice), delta)
        choices = [self._render(piece, streamed=True)]
        return orjson.dumps(self._head | {"object": self.chunk_object, "choices": choices})

    def _add(self, choice: _Choice, delta: Delta) -> None:
        choice.texts.append(delta.text)
        choice.finish = delta.finish
        if delta.token:
            choice.token_ids.append(delta.token.token_id)
            if self._answer.options.logprobs is not None:
                for name, entry in zip(
                    self.logprob_fields, self._logprobs(delta.token), strict=True
                ):
                    choice.logprobs.setdefault(name, []).append(
                        orjson.Fragment(orjson.dumps(entry).decode())
                    )

    def _render(self, choice: _Choice, streamed: bool) -> Json:
        options, first = self._answer.options, choice.index not in self._begun
        self._begun.add(choice.index)
        fields = {
            "index": choice.index,
            **self._text_fields("".join(choice.texts), streamed, first),
            "logprobs": None,
            "finish_reason": _FINISH_REASONS[choice.finish],
        }
        if options.logprobs is not None:
            fields["logprobs"] = {
                name: choice.logprobs.get(name, []) for name in self.logprob_fields
            }
        if options.return_token_ids:
            fields["prompt_token_ids"] = self._answer.prompt if first else None
            fields["token_ids"] = choice.token_ids
        return fields

    def _usage(self) -> Json:
        prompt, completion = len(self._answer.prompt), self._answer.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


class CompletionWriter(Writer):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    logprob_fields = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def __init__(self, answer: Answer, model: str) -> None:
        super().__init__(answer, model)
        self._offsets = [0] * answer.options.n

    def _text_fields(self, text: str, streamed: bool, first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, token: Token) -> tuple[object, ...]:
        offset = self._offsets[token.choice]
        # Each character has one byte that is not a continuation byte.
        self._offsets[token.choice] += sum(b & 0xC0 != 0x80 for b in self._answer.shown(token))
        # The sampled token is listed whatever its rank.
        entries: list[pb.TokenLogprob | Token] = [*token.top_logprobs, token]
        top = {self._spell(entry.token_id): entry.logprob for entry in entries}
        return self._spell(token.token_id), token.logprob, top, offset

    def _spell(self, token_id: int) -> str:
        return _spell(self._answer.tokenizer.bytes_of(token_id))


class ChatWriter(Writer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    logprob_fields = ("content",)

    def _text_fields(self, text: str, streamed: bool, first: bool) -> Json:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return {"delta" if streamed else "message": message}

    def _logprobs(self, token: Token) -> tuple[object, ...]:
        return (self._entry(token) | {"top_logprobs": list(map(self._entry, token.top_logprobs))},)

    def _entry(self, entry: pb.TokenLogprob | Token) -> Json:
        data = self._answer.tokenizer.bytes_of(entry.token_id)
        return {"token": _spell(data), "logprob": entry.logprob, "bytes": list(data)}


def _spell(data: bytes) -> str:
    """Part of a character is written as OpenAI writes it, which keeps such tokens distinct."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
