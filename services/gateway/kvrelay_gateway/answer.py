"""A request's output as its caller sees it: tokens with their text, and why each choice ended."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple, Self

from kvrelay.tasks import Outbox
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.request import Options
from kvrelay_gateway.text import TextStream
from kvrelay_gateway.tokenizer import Tokenizer
from kvrelay_proto.v1.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP_STRING,
    FINISH_REASON_STOP_TOKEN,
    FinishReason,
)
from kvrelay_proto.v1.worker_pb2 import Token

DELTAS_AT_ONCE = 64


class Delta(NamedTuple):
    choice: int
    token: Token | None
    """None only when max_tokens is 0."""
    text: str
    finish: FinishReason.ValueType


class Answer:
    """Iterate inside `with`: leaving the block aborts whatever is unfinished."""

    def __init__(
        self, request_id: str, prompt: Sequence[int], options: Options, tokenizer: Tokenizer
    ) -> None:
        self.id = request_id
        self.prompt = prompt
        self.options = options
        self.tokenizer = tokenizer
        self.completion_tokens = 0
        self.abort: Callable[[], None] = lambda: None
        self.on_close: Callable[[], None] = lambda: None
        self._silent_periods = 0
        tail = b"".join(map(tokenizer.bytes_of, prompt[-3:]))
        self._texts = [TextStream(options.stop, after=tail) for _ in range(options.n)]
        self._deltas = Outbox[Delta]()  # Bounded by n * max_tokens.
        self._ended = False
        self._error: ApiError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()
        self.on_close()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """Yields what has arrived since the last time. An empty list asks for a keep-alive."""
        while self._deltas or not self._ended:
            deltas = await self._deltas.take(DELTAS_AT_ONCE)
            self._silent_periods = 0
            if deltas or not self._ended:
                yield deltas
            if self._deltas:
                await asyncio.sleep(0)  # A reader that is catching up must not hold the loop.
        if self._error:
            raise self._error

    def tick(self, keepalive_periods: int) -> None:
        self._silent_periods += 1
        if self._silent_periods >= keepalive_periods:
            self._deltas.wake()

    def abandon(self, error: ApiError) -> None:
        """Ends the request, and lets go of whatever its caller has not read."""
        self.abort()
        self._deltas = Outbox[Delta]()
        self.on_end(error)

    def end_empty(self) -> None:
        for choice in range(self.options.n):
            self._deltas.put(Delta(choice, None, "", FINISH_REASON_LENGTH))
        self.on_end(None)

    def shown(self, token: Token) -> bytes:
        """What the token adds to its choice's text."""
        hidden = self.options.skip_special_tokens and token.token_id in self.tokenizer.special_ids
        if hidden or token.finish_reason == FINISH_REASON_STOP_TOKEN:
            return b""
        return self.tokenizer.bytes_of(token.token_id)

    def on_token(self, token: Token) -> bool:
        stream, finish = self._texts[token.choice], token.finish_reason
        may_stop = token.position - len(self.prompt) >= self.options.min_tokens
        text = stream.push(self.shown(token), may_stop=may_stop)
        if stream.stopped:
            finish = FINISH_REASON_STOP_STRING
        elif finish:
            text += stream.finish()
        self.completion_tokens += 1
        self._deltas.put(Delta(token.choice, token, text, finish))
        return bool(finish)

    def on_end(self, error: ApiError | None) -> None:
        self._ended, self._error = True, error
        self._deltas.wake()
