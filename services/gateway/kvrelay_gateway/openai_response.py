"""Writes an Answer in OpenAI's shapes. A whole choice is built just as a streamed piece is."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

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


class Writer:
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, answer: Answer, model: str) -> None:
        self._answer = answer
        self._head = {"id": self.id_prefix + answer.id, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def whole(self, deltas: Sequence[Delta]) -> Json:
        by_choice: list[list[Delta]] = [[] for _ in range(self._answer.options.n)]
        for delta in deltas:
            by_choice[delta.choice].append(delta)
        choices = [self._choice(own, streamed=False) for own in by_choice]
        body = self._head | {
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }
        if self._answer.options.return_token_ids:
            body["prompt_token_ids"] = self._answer.prompt  # Where vLLM puts it for a chat.
        return body

    def chunks(self, deltas: Sequence[Delta]) -> Iterator[Json]:
        for delta in deltas:
            choices = [self._choice([delta], streamed=True)]
            yield self._head | {"object": self.chunk_object, "choices": choices}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage()}

    def _text_fields(self, text: str, streamed: bool, first: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        raise NotImplementedError

    def _choice(self, deltas: Sequence[Delta], streamed: bool) -> Json:
        options, index = self._answer.options, deltas[0].choice
        first = index not in self._begun
        self._begun.add(index)
        tokens = [delta.token for delta in deltas if delta.token]
        choice = {
            "index": index,
            **self._text_fields("".join(delta.text for delta in deltas), streamed, first),
            "logprobs": None if options.logprobs is None else self._logprobs(tokens),
            "finish_reason": _FINISH_REASONS[deltas[-1].finish],
        }
        if options.return_token_ids:
            choice["prompt_token_ids"] = self._answer.prompt if first else None
            choice["token_ids"] = [token.token_id for token in tokens]
        return choice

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

    def __init__(self, answer: Answer, model: str) -> None:
        super().__init__(answer, model)
        self._offsets = [0] * answer.options.n

    def _text_fields(self, text: str, streamed: bool, first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[token.choice])
            # Each character has one byte that is not a continuation byte.
            self._offsets[token.choice] += sum(b & 0xC0 != 0x80 for b in self._answer.shown(token))
        return {
            "tokens": [self._spell(token.token_id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, float]:
        """The likeliest tokens, and the sampled one whatever its rank."""
        entries: list[pb.TokenLogprob | Token] = [*token.top_logprobs, token]
        return {self._spell(entry.token_id): entry.logprob for entry in entries}

    def _spell(self, token_id: int) -> str:
        return _spell(self._answer.tokenizer.bytes_of(token_id))


class ChatWriter(Writer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _text_fields(self, text: str, streamed: bool, first: bool) -> Json:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return {"delta" if streamed else "message": message}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        content = [
            self._entry(token) | {"top_logprobs": [self._entry(top) for top in token.top_logprobs]}
            for token in tokens
        ]
        return {"content": content}

    def _entry(self, entry: pb.TokenLogprob | Token) -> Json:
        data = self._answer.tokenizer.bytes_of(entry.token_id)
        return {"token": _spell(data), "logprob": entry.logprob, "bytes": list(data)}


def _spell(data: bytes) -> str:
    """Part of a character is written as OpenAI writes it, which keeps such tokens distinct."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
