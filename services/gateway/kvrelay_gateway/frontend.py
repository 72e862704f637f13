"""The way in that every API shares: tokenizes a request, checks that it fits, and submits it."""

import reprlib
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn, TypeVar

from kvrelay.checkpoint import Checkpoint
from kvrelay.clock import steady_unix_ns
from kvrelay.keepalive import periods_in
from kvrelay_gateway.answer import Answer
from kvrelay_gateway.cluster import Cluster
from kvrelay_gateway.errors import ApiError, Problem, at_most, invalid
from kvrelay_gateway.intake import Intake
from kvrelay_gateway.lifecycle import Lifecycle
from kvrelay_gateway.limits import Limits
from kvrelay_gateway.metrics import GatewayMetrics
from kvrelay_gateway.orders import Orders
from kvrelay_gateway.progress import Audience
from kvrelay_gateway.prompts import (
    Encoded,
    Encoder,
    check_chat,
    check_token_ids,
    field_of,
    most_characters,
    size_of,
)
from kvrelay_gateway.request import Chat, Options, Request
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.pieces import stopping_after
from kvrelay_gateway.text.tokenizer import Tokenizer
from kvrelay_gateway.timeline import Timeline

T = TypeVar("T")

INLINE_BYTES = 2000  # For a plain prompt up to this size, a thread costs more than the work.
MAX_TOKENIZED_CHARACTERS = 1 << 20  # Or what could fit the context, if that is more.
MAX_TOKENIZED_TOKENS = 1 << 22  # The same.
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
        self.intake = Intake()
        self._preparing = 0
        self._unread = 0  # Answers with a write that has been blocked for --slow-client-seconds.
        self.metrics = GatewayMetrics(cluster, lambda: self.open_requests)

    def tick(self) -> None:
        keepalive_periods = periods_in(self.settings.stream_keepalive_seconds)
        for answer in self.answers.values():
            answer.tick(keepalive_periods)
        long_ago = time.monotonic() - self.settings.slow_client_seconds
        self._unread = sum(answer.writing_since < long_ago for answer in self.answers.values())

    @property
    def open_requests(self) -> int:
        return len(self.answers) + self._preparing

    def check_model(self, name: str | None) -> str:
        if name and name not in self.model_names:
            served = " or ".join(map(repr, self.model_names))
            message = f"model is {reprlib.repr(name)}, but only {served} is served"
            raise ApiError(Problem.NOT_FOUND, message, "model", "model_not_found")
        return name or self.model_names[0]

    def limits_now(self) -> Callable[[], Limits]:
        """For a thread, which may not look at the cluster. With no workers, the result raises."""
        try:
            limits = self.cluster.limits()
        except ApiError as error:
            return partial(_raise, error.copy())
        return lambda: limits

    async def prepare(self, work: Callable[[], T], size: int) -> T:
        """Runs work on a body of `size` bytes off the event loop, so that streams go on."""
        self._check_capacity()
        self._preparing += 1
        try:
            return await self.intake.run(work, size)
        finally:
            self._preparing -= 1

    def timeline(self, operation: str, headers: Mapping[str, str]) -> Timeline:
        return Timeline(self.metrics, operation, self.model_names[0], headers)

    async def submit(
        self, read: Callable[[], tuple[Request, T]], size: int, timeline: Timeline, tenant: str
    ) -> tuple[Answer, T]:
        """`read` parses a body of `size` bytes. Its second result is for the API's own use.

        The parsed request does not outlive the job that tokenizes it. It shares cached KV only with
        requests of its own tenant.
        """
        timeline.mark("receive")
        limits_now = self.limits_now()

        def encode(request: Request, extra: T) -> tuple[Options, list[Encoded], T]:
            request_id = request.id or timeline.fields["request_id"] or uuid.uuid4().hex
            timeline.fields["request_id"] = request_id
            self.check_model(request.model)
            limits = limits_now()
            try:
                self._orders.check_options(request, limits)
                prompts = self._encoder.encode(request, limits)
                self._orders.check_prompts(request.options, prompts, limits)
            except ApiError as error:
                raise error.renamed(request.names) from None
            return request.options, prompts, extra

        def start(prompt: Encoded, audience: Audience) -> Lifecycle | None:
            order = self._orders.start(options, prompt, limits_now(), tenant)
            order.request_id, order.arrival_unix_ns = request_id, steady_unix_ns()
            order.trace_context.update(timeline.span.headers())
            timeline.describe(order.sampling, options.n)
            if order.sampling.max_tokens or order.score_from:
                return self.cluster.dispatcher.submit(order, audience)
            audience.on_end(None)
            return None

        if size > INLINE_BYTES:
            options, prompts, extra = await self.prepare(lambda: encode(*read()), size)
        elif _is_quick((asked := read())[0]):
            self._check_capacity()
            options, prompts, extra = encode(*asked)
        else:
            options, prompts, extra = await self.prepare(partial(encode, *asked), size)
        timeline.mark("tokenize")
        request_id: str = timeline.fields["request_id"]
        timeline.span.set({"gen_ai.response.id": request_id})
        if request_id in self.answers:
            raise invalid("request_id", "belongs to a request that is still running")
        answer = Answer(request_id, prompts, options, self.tokenizer, timeline, start)
        self.answers[request_id] = answer
        answer.on_close = lambda: self.answers.__delitem__(request_id)
        return answer, extra

    def tokenize(self, request: Request, limits: Limits) -> Sequence[int]:
        """The prompt need not fit the context, since callers ask in order to find that out."""
        self.check_model(request.model)
        [prompt], because = request.prompts, "the most that is tokenized"
        most, field = max(MAX_TOKENIZED_CHARACTERS, most_characters(limits)), field_of(prompt)
        at_most(field, size_of(prompt), most, because, of="has a length in characters of")
        if isinstance(prompt, Chat):
            check_chat(prompt, most, limits)
        most = max(MAX_TOKENIZED_TOKENS, limits.context)
        with stopping_after(most) as limit:
            ids = self._encoder.tokenize(prompt, request.options)[0]
        if limit.reached or len(ids) > most:
            raise invalid(field, f"has more tokens than the limit of {most} ({because})")
        return ids

    def detokenize(self, model: str | None, ids: Sequence[int], limits: Limits) -> str:
        self.check_model(model)
        most = max(MAX_DETOKENIZED_TOKENS, limits.context)
        at_most("tokens", len(ids), most, "the most that is detokenized", of="has a length of")
        check_token_ids("tokens", ids, limits.vocabulary)
        return self.tokenizer.decode(ids)

    def _check_capacity(self) -> None:
        """Up to --max-requests unread answers do not count, so at most twice as many are open."""
        most = self.settings.max_requests
        if self.open_requests - min(self._unread, most) >= most:
            message = f"the gateway is at capacity: {most} requests are open (--max-requests)"
            raise ApiError(Problem.OVERLOADED, message)


def _is_quick(request: Request) -> bool:
    """Whether its size alone bounds the work. A template or a grammar may take seconds."""
    [first, *others], options = request.prompts, request.options
    constrained = options.structured_outputs or options.bad_words or options.allowed_token_ids
    return not (others or request.candidates or constrained or isinstance(first, Chat))


def _raise(error: ApiError) -> NoReturn:
    raise error
