"""The entry point that every API shares: admits a request, processes it, and submits it."""

import reprlib
import time
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from typing import NoReturn, TypeVar

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.runtime.keepalive import periods_in
from kvrelay_gateway.api.answer import Answer
from kvrelay_gateway.api.input_pool import InputPool
from kvrelay_gateway.api.metrics import GatewayMetrics
from kvrelay_gateway.api.timeline import Timeline
from kvrelay_gateway.cluster.cluster import Cluster
from kvrelay_gateway.errors import ApiError, Problem, invalid
from kvrelay_gateway.inputs.request import Chat, Request
from kvrelay_gateway.requests.input_processor import InputProcessor, ProcessedRequest
from kvrelay_gateway.routing.limits import Limits
from kvrelay_gateway.settings import GatewaySettings

T = TypeVar("T")

INLINE_BYTES = 2000  # For a plain prompt up to this size, a thread costs more than the work.


class Frontend:
    def __init__(self, settings: GatewaySettings, checkpoint: Checkpoint, cluster: Cluster) -> None:
        self.model_names = [name.strip() for name in settings.served_model_name or [settings.model]]
        self.cluster = cluster
        self.settings = settings
        self.processor = InputProcessor(settings, checkpoint)
        self.answers: dict[str, Answer] = {}
        """The open answers, by request id."""
        self.input_pool = InputPool()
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
        """Snapshots the limits for a thread. With no workers, calling the result raises."""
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
            return await self.input_pool.run(work, size)
        finally:
            self._preparing -= 1

    def timeline(self, operation: str, headers: Mapping[str, str]) -> Timeline:
        return Timeline(self.metrics, operation, self.model_names[0], headers)

    async def submit(
        self, read: Callable[[], tuple[Request, T]], size: int, timeline: Timeline, tenant: str
    ) -> tuple[Answer, T]:
        """`read` parses a body of `size` bytes. Its second result is for the API's own use.

        The parsed request is freed once it has been tokenized.
        """
        timeline.mark("receive")
        limits_now = self.limits_now()

        def process(request: Request, extra: T) -> tuple[ProcessedRequest, T]:
            request_id = request.id or timeline.fields["request_id"] or uuid.uuid4().hex
            timeline.fields["request_id"] = request_id
            self.check_model(request.model)
            try:
                return self.processor.process(request, limits_now(), tenant), extra
            except ApiError as error:
                raise error.renamed(request.names) from None

        if size > INLINE_BYTES:
            processed, extra = await self.prepare(lambda: process(*read()), size)
        elif _is_quick((asked := read())[0]):
            self._check_capacity()
            processed, extra = process(*asked)
        else:
            processed, extra = await self.prepare(partial(process, *asked), size)
        timeline.mark("tokenize")
        if (request_id := timeline.fields["request_id"]) in self.answers:
            raise invalid("request_id", "belongs to a request that is still running")
        answer = Answer(processed, self.processor.tokenizer, timeline, self.cluster.dispatcher)
        self.answers[request_id] = answer
        answer.on_close = lambda: self.answers.__delitem__(request_id)
        return answer, extra

    def _check_capacity(self) -> None:
        """Up to --max-requests unread answers do not count, so at most twice as many are open."""
        most = self.settings.max_requests
        if self.open_requests - min(self._unread, most) >= most:
            message = f"the gateway is at capacity: {most} requests are open (--max-requests)"
            raise ApiError(Problem.OVERLOADED, message)


def _is_quick(request: Request) -> bool:
    """Whether it is cheap enough for the event loop. A template or a grammar may take seconds."""
    [first, *others], options = request.prompts, request.options
    constrained = options.structured_outputs or options.bad_words or options.allowed_token_ids
    return not (others or request.candidates or constrained or isinstance(first, Chat))


def _raise(error: ApiError) -> NoReturn:
    raise error
