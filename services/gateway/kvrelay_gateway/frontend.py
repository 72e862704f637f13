"""The way in that every API shares: tokenizes a request, checks that it fits, and submits it."""

import asyncio
import math
import reprlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from kvrelay.checkpoint import Checkpoint
from kvrelay.clock import steady_unix_ns
from kvrelay.keepalive import periods_in
from kvrelay.threads import deep_threads
from kvrelay_gateway.answer import Answer
from kvrelay_gateway.cluster import Cluster
from kvrelay_gateway.errors import ApiError, Problem, at_most, invalid
from kvrelay_gateway.lifecycle import Lifecycle
from kvrelay_gateway.metrics import GatewayMetrics
from kvrelay_gateway.orders import Orders
from kvrelay_gateway.progress import Audience
from kvrelay_gateway.prompts import (
    Encoded,
    Encoder,
    check_token_ids,
    field_of,
    most_characters,
    size_of,
)
from kvrelay_gateway.request import Chat, Request
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.tokenizer import Tokenizer
from kvrelay_gateway.timeline import Timeline

T = TypeVar("T")

INLINE_SIZE = 2000  # Larger input is worked on off the event loop, so that streams go on.
THREADS = 16
MAX_TOKENIZED_CHARACTERS = 1 << 20  # Or what could fit the context, if that is more.
MAX_DETOKENIZED_TOKENS = 1 << 18  # The same.


class Frontend:
    def __init__(self, settings: GatewaySettings, checkpoint: Checkpoint, cluster: Cluster) -> None:
        self.model_names = [name.strip() for name in settings.served_model_name or [settings.model]]
        self.cluster = cluster
        self.settings = settings
        self.tokenizer = tokenizer = Tokenizer(checkpoint)
        self.answers: dict[str, Answer] = {}
        """Those whose callers are still being written to."""
        self._encoder = Encoder(tokenizer, ChatTemplate(tokenizer, settings))
        self._orders = Orders(settings, checkpoint, tokenizer.eos_ids)
        self._threads = deep_threads(THREADS, "input")
        self._preparing = 0
        self.metrics = GatewayMetrics(cluster, lambda: self.open_requests)

    def tick(self) -> None:
        keepalive_periods = periods_in(self.settings.stream_keepalive_seconds)
        for answer in self.answers.values():
            answer.tick(keepalive_periods)

    @property
    def open_requests(self) -> int:
        return len(self.answers) + self._preparing

    def check_model(self, name: str | None) -> str:
        if name and name not in self.model_names:
            served = " or ".join(map(repr, self.model_names))
            message = f"model is {reprlib.repr(name)}, but only {served} is served"
            raise ApiError(Problem.NOT_FOUND, message, "model", "model_not_found")
        return name or self.model_names[0]

    async def prepare(self, work: Callable[[], T], size: float) -> T:
        """Runs work on a caller's input, which takes time in line with `size`."""
        if self.open_requests >= (most := self.settings.max_requests):
            message = f"the gateway is at capacity: {most} requests are open (--max-requests)"
            raise ApiError(Problem.OVERLOADED, message)
        if size <= INLINE_SIZE:
            return work()
        self._preparing += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(work))
        finally:
            self._preparing -= 1

    def timeline(self, operation: str, headers: Mapping[str, str]) -> Timeline:
        return Timeline(self.metrics, operation, self.model_names[0], headers)

    async def submit(self, request: Request, timeline: Timeline, tenant: str) -> Answer:
        """A request shares cached KV only with those of its own tenant."""
        timeline.mark("receive")
        request_id = request.id or timeline.fields["request_id"] or uuid.uuid4().hex
        timeline.fields["request_id"] = request_id
        timeline.span.set({"gen_ai.response.id": request_id})
        self.check_model(request.model)
        limits, options = self.cluster.limits(), request.options

        def encode() -> list[Encoded]:
            self._orders.check_options(request, limits)
            prompts = self._encoder.encode(request, limits)
            self._orders.check_prompts(options, prompts, limits)
            return prompts

        def start(prompt: Encoded, audience: Audience) -> Lifecycle | None:
            order = self._orders.start(options, prompt, limits, tenant)
            order.request_id, order.arrival_unix_ns = request_id, steady_unix_ns()
            order.trace_context.update(timeline.span.headers())
            timeline.describe(order.sampling, options.n)
            if order.sampling.max_tokens or order.score_from:
                return self.cluster.dispatcher.submit(order, audience)
            audience.on_end(None)
            return None

        prompts = await self.prepare(encode, _effort(request))
        timeline.mark("tokenize")
        if request_id in self.answers:
            raise invalid("request_id", "belongs to a request that is still running")
        answer = Answer(request_id, prompts, options, self.tokenizer, timeline, start)
        self.answers[request_id] = answer
        answer.on_close = lambda: self.answers.__delitem__(request_id)
        return answer

    async def tokenize(self, request: Request) -> Sequence[int]:
        """The prompt need not fit the context, since callers ask in order to find that out."""
        self.check_model(request.model)
        [prompt], limits = request.prompts, self.cluster.limits()
        most = max(MAX_TOKENIZED_CHARACTERS, most_characters(limits))

        def encode() -> Sequence[int]:
            size, counted = size_of(prompt), "has a length in characters of"
            at_most(field_of(prompt), size, most, "the most that is tokenized", of=counted)
            return self._encoder.tokenize(prompt, request.options)[0]

        return await self.prepare(encode, _effort(request))

    async def detokenize(self, model: str | None, ids: Sequence[int]) -> str:
        self.check_model(model)
        limits = self.cluster.limits()
        most = max(MAX_DETOKENIZED_TOKENS, limits.context)
        at_most("tokens", len(ids), most, "the most that is detokenized", of="has a length of")

        def decode() -> str:
            check_token_ids("tokens", ids, limits.vocabulary)
            return self.tokenizer.decode(ids)

        return await self.prepare(decode, len(ids))


def _effort(request: Request) -> float:
    """The input's size, where that alone bounds the work."""
    [first, *others] = request.prompts
    if others or request.candidates or request.options.structured_outputs:
        return math.inf
    if request.options.bad_words or request.options.allowed_token_ids:
        return math.inf
    if not isinstance(first, Chat):
        return len(first)
    if first.tools or first.chat_template_kwargs or len(first.messages) > 50:
        return math.inf
    fields = (value for message in first.messages for _, value in message if value)
    return sum(len(value) if isinstance(value, str) else math.inf for value in fields)
