"""A request's output as its caller sees it: tokens with their text, and why each choice ended."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import NamedTuple, Self

from kvrelay.runtime.tasks import Outbox
from kvrelay_gateway.api.timeline import DISCONNECTED, PromptTimeline, Timeline
from kvrelay_gateway.api.write_pacer import WritePacer
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.requests.dispatcher import Dispatcher
from kvrelay_gateway.requests.events import (
    NumericsChanged,
    RequestEvent,
    Served,
    Started,
)
from kvrelay_gateway.requests.input_processor import ProcessedRequest
from kvrelay_gateway.requests.lifecycle import Lifecycle
from kvrelay_gateway.requests.prompts import TokenizedPrompt
from kvrelay_gateway.text.calls.reader import CallPiece
from kvrelay_gateway.text.reply_parser import ReplyParser
from kvrelay_gateway.text.stops import TextStream
from kvrelay_gateway.text.tokenizer import Tokenizer
from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.worker_pb2 import PART_ANSWER, Event, Token

ITEMS_AT_ONCE = 64
PROMPTS_AT_ONCE = 64  # Later prompts of a long list wait here, so they delay no other caller.
FINISH_NAMES = {
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_STOP_TOKEN: "stop",
    pb.FINISH_REASON_STOP_STRING: "stop",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class Delta(NamedTuple):
    choice: int
    """The index among the choices of all the request's prompts."""
    token: Token | None
    """None only when max_tokens is 0."""
    text: str
    finish: pb.FinishReason.ValueType
    stopped_by: str | int | None = None
    """The caller's stop string or stop token."""
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()
    routed_experts: bytes = b""
    """With the finish, as in inference.proto."""


class Score(NamedTuple):
    """A prompt token's logprobs. All of a prompt's come before its first Delta."""

    prompt: int
    token: Token


class Answer:
    """A request's output stream. Iterate inside `with`, which aborts it if left unfinished."""

    def __init__(
        self,
        request: ProcessedRequest,
        tokenizer: Tokenizer,
        timeline: Timeline,
        to: Dispatcher,
        pacer: WritePacer,
    ) -> None:
        self.id = request.shared.request_id = str(timeline.fields["request_id"])
        request.shared.trace_context.update(timeline.span.headers())
        timeline.span.set({"gen_ai.response.id": self.id})
        self.prompts, self.options = request.prompts, request.options
        self.tokenizer = tokenizer
        self.timeline = timeline
        self.choices = len(self.prompts) * self.options.n
        self.prompt_tokens = sum(len(prompt.ids) for prompt in self.prompts)
        self.served_prompt_tokens = 0
        """Those of the prompts that a worker has got through."""
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.numerics_changed = False
        self.system_fingerprint = ""
        """That of the workers that gave tokens. Different ones are joined with a plus sign."""
        self.weight_version = ""
        self.headers: Mapping[str, str] = {}
        """Its tenant's rate limits."""
        self.writing_since = math.inf
        """When the gRPC write that is in progress began, if there is one."""
        self.on_close: Callable[[], None] = lambda: None
        self._request, self._dispatcher, self._pacer = request, to, pacer
        self._submitted = 0
        self._running: dict[int, Lifecycle | None] = {}
        self._items = Outbox[Delta | Score]()  # Bounded by the running prompts and their answers.
        self._error: ApiError | None = None
        self._silent_periods = 0
        self._finishes: list[str] = []
        self._submit_more()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.fail(ApiError(*DISCONNECTED))
        self.timeline.error, self.timeline.delivered = self._error, not self._items
        self.timeline.count(
            self.served_prompt_tokens, self.cached_tokens, self.completion_tokens, self._finishes
        )
        self.timeline.note("weight_version", self.weight_version)
        self.on_close()

    async def __aiter__(self) -> AsyncIterator[list[Delta | Score]]:
        """Yields what has arrived since the last time. An empty list asks for a keep-alive."""
        while self._items or self.is_generating:
            if not self._items:
                self._submit_more()
            items = await self._items.take(ITEMS_AT_ONCE)
            self._silent_periods = 0
            if items or self._running:
                yield items
            if self._items:
                await asyncio.sleep(0)  # A reader that is catching up must not hold the loop.
        if self._error:
            raise self._error.copy()  # The original's traceback would refer back to this answer.

    @property
    def is_generating(self) -> bool:
        return bool(self._running) or self._submitted < len(self.prompts)

    @property
    def timing(self) -> pb.Timing | None:
        """None unless the caller asked for timing and the first token has arrived."""
        return self.timeline.timing if self.options.return_timing else None

    def tokens_used(self) -> int:
        """For its tenant's limit. A prompt that its caller gave up on may have been computed."""
        gave_up = self._error and self._error.problem is Problem.ABORTED
        return (
            self.prompt_tokens if gave_up else self.served_prompt_tokens
        ) + self.completion_tokens

    def prompt_of(self, choice: int) -> TokenizedPrompt:
        return self.prompts[choice // self.options.n]

    def shown(self, prompt: TokenizedPrompt, token: Token) -> bytes:
        """What the token adds to its choice's text."""
        stops = token.finish_reason == pb.FINISH_REASON_STOP_TOKEN
        if token.token_id in prompt.hidden_ids or (
            stops and not self.options.include_stop_str_in_output
        ):
            return b""
        return self.tokenizer.bytes_of(token.token_id)

    def spelling_if_special(self, prompt: TokenizedPrompt, token: Token) -> str:
        id_ = token.token_id
        special = id_ in prompt.hidden_ids or id_ in self.tokenizer.special_ids
        return self.tokenizer.bytes_of(id_).decode(errors="replace") if special else ""

    def tick(self, keepalive_periods: int) -> None:
        self._silent_periods += 1
        if self._silent_periods >= keepalive_periods:
            self._items.wake()

    def fail(self, error: ApiError) -> None:
        """Ends the request. Its caller still gets what had arrived."""
        if self.is_generating:
            self._error = error
            self._cancel()

    def abandon(self, error: ApiError) -> None:
        """Ends the request, and lets go of whatever its caller has not read."""
        self._error, self._items = error, Outbox[Delta | Score]()
        self._cancel()

    def _submit_more(self) -> None:
        while self._submitted < len(self.prompts) and len(self._running) < PROMPTS_AT_ONCE:
            index, self._submitted = self._submitted, self._submitted + 1
            self._running[index] = None
            start, output = self._request.start(index), _PromptOutputHandler(self, index)
            self.timeline.describe(start.sampling, self.options.n)
            if not (start.sampling.max_tokens or start.score_from):  # No worker is needed.
                output.on_end(None)
                continue
            lifecycle = self._dispatcher.submit(start, output, self.prompts[index].media)
            if index in self._running:  # It may have ended already.
                self._running[index] = lifecycle

    def _cancel(self) -> None:
        running, self._running, self._submitted = self._running, {}, len(self.prompts)
        for lifecycle in filter(None, running.values()):
            lifecycle.end()
        self._items.wake()


class _PromptOutputHandler:
    """Detokenizes one prompt's tokens, applies stop strings, and parses reasoning and calls."""

    def __init__(self, answer: Answer, index: int) -> None:
        self._answer = answer
        self._index = index
        self._prompt = prompt = answer.prompts[index]
        options, tail = answer.options, b"".join(map(answer.tokenizer.bytes_of, prompt.ids[-3:]))
        keep_stop, choices = options.include_stop_str_in_output, range(options.n)
        self._texts = [TextStream(options.stop, tail, keep_stop) for _ in choices]
        self._parsers = [ReplyParser(prompt.form) for _ in choices if prompt.form.markers]
        self._timeline = PromptTimeline(answer.timeline)
        self._prefills, self._served = 0, False
        self._prompt_experts, self._experts = bytearray(), defaultdict[int, bytearray](bytearray)

    def on_progress(self, news: RequestEvent) -> None:
        if isinstance(news, Started):
            self._prefills += news.part != PART_ANSWER
        elif isinstance(news, Served):
            known = {*self._answer.system_fingerprint.split("+"), news.system_fingerprint}
            self._answer.system_fingerprint = "+".join(sorted(known - {""}))
            self._answer.weight_version = news.weight_version
            self._answer.served_prompt_tokens += 0 if self._served else len(self._prompt.ids)
            self._served = True
        elif isinstance(news, NumericsChanged):
            self._answer.numerics_changed = True
        elif isinstance(news, Event.Prefilled) and self._prefills == 1:
            self._answer.cached_tokens += news.cached_tokens  # A resume's hits do not count.
        self._timeline.on_progress(news)

    def on_scored(self, token: Token) -> None:
        options = self._answer.options
        self._prompt_experts += token.experts
        token.ClearField("experts")
        if options.prompt_logprobs is not None or (options.echo and options.logprobs is not None):
            self._answer._items.put(Score(self._index, token))

    def on_token(self, token: Token) -> bool:
        self._timeline.on_token(token.choice)
        answer, prompt, stream = self._answer, self._prompt, self._texts[token.choice]
        options, finish = answer.options, token.finish_reason
        earlier = token.position - len(prompt.ids)
        shown = answer.shown(prompt, token)
        skipped = "" if shown else answer.spelling_if_special(prompt, token)
        text = stream.push(shown, may_stop=earlier >= options.min_tokens, skipped=skipped)
        stopped_by: str | int | None = stream.stopped_by
        if stopped_by:
            finish = pb.FINISH_REASON_STOP_STRING
        elif finish:
            text += stream.finish()
            stopped_by = token.token_id if token.token_id in options.stop_token_ids else None
        delta = Delta(self._index * options.n + token.choice, token, text, finish, stopped_by)
        if self._parsers:
            delta = _parsed(delta, self._parsers[token.choice])
            answer.reasoning_tokens += bool(delta.reasoning)
        if prompt.echo and not earlier:
            delta = delta._replace(text=prompt.echo + delta.text)
        if options.return_routed_experts:
            self._experts[token.choice] += token.experts
            token.ClearField("experts")
            if options.logprobs is None:  # Workers need them to report experts.
                token.ClearField("logprob")
            if delta.finish:
                experts = self._prompt_experts + self._experts.pop(token.choice)
                delta = delta._replace(routed_experts=bytes(experts))
        answer.completion_tokens += 1
        if earlier:
            answer._items.put_quietly(delta)
            answer._pacer.wake_soon(answer._items)
        else:  # A first token never waits.
            answer._items.put(delta)
        if delta.finish:
            answer._finishes.append(FINISH_NAMES[delta.finish])
        return bool(delta.finish)

    def on_end(self, error: ApiError | None) -> None:
        answer, n = self._answer, self._answer.options.n
        self._timeline.on_end()
        if error:
            answer.fail(error)
        elif self._index in answer._running:
            del answer._running[self._index]
            for choice in range(n) if answer.options.max_tokens == 0 else ():
                text, finish = self._prompt.echo, pb.FINISH_REASON_LENGTH
                answer._items.put(Delta(self._index * n + choice, None, text, finish))
            answer._items.wake()


def _parsed(delta: Delta, parser: ReplyParser) -> Delta:
    finish = delta.finish
    new = parser.push(delta.text, last=bool(finish), cut=finish == pb.FINISH_REASON_LENGTH)
    ended_itself = finish in (pb.FINISH_REASON_STOP_TOKEN, pb.FINISH_REASON_STOP_STRING)
    if parser.called and (ended_itself or parser.done):
        finish = pb.FINISH_REASON_TOOL_CALLS
    return delta._replace(text=new.content, finish=finish, reasoning=new.reasoning, calls=new.calls)
