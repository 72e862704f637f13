"""The entry point that every API shares: admits a request, processes it, and submits it."""

import reprlib
import time
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from typing import NoReturn, TypeVar

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.media.format import takes_images
from kvrelay.runtime.keepalive import periods_in
from kvrelay_gateway.api.answer import Answer
from kvrelay_gateway.api.input_pool import Body, InputPool
from kvrelay_gateway.api.media_urls import MediaUrls
from kvrelay_gateway.api.metrics import GatewayMetrics
from kvrelay_gateway.api.timeline import Timeline
from kvrelay_gateway.cluster.cluster import Cluster
from kvrelay_gateway.errors import ApiError, Problem, at_most, invalid
from kvrelay_gateway.inputs.request import MAX_MEDIA_REQUEST_BYTES, MAX_REQUEST_BYTES, Chat, Request
from kvrelay_gateway.requests.input_processor import InputProcessor, ProcessedRequest
from kvrelay_gateway.routing.limits import Limits
from kvrelay_gateway.settings import GatewaySettings

T = TypeVar("T")
R = TypeVar("R")

INLINE_BYTES = 2000  # For a plain prompt up to this size, a thread costs more than the work.
MAX_HELD_MEDIA_BYTES = 2 << 30  # An open request keeps its files, since a resume may need them.


def most_request_bytes(checkpoint: Checkpoint) -> int:
    return MAX_MEDIA_REQUEST_BYTES if takes_images(checkpoint) else MAX_REQUEST_BYTES


class Frontend:
    def __init__(self, settings: GatewaySettings, checkpoint: Checkpoint, cluster: Cluster) -> None:
        self.model_names = [name.strip() for name in settings.served_model_name or [settings.model]]
        self.cluster = cluster
        self.settings = settings
        self.processor = InputProcessor(settings, checkpoint)
        self.answers: dict[str, Answer] = {}
        """The open answers, by request id."""
        self.input_pool = InputPool(most_request_bytes(checkpoint))
        self._urls = MediaUrls(settings.allowed_media_domains or ())
        self._media_bytes = 0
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

    async def prepare(self, work: Callable[[], T], size: int, *, has_video: bool = False) -> T:
        """Runs work on a body of `size` bytes off the event loop, so that streams go on."""
        self._check_capacity()
        self._preparing += 1
        try:
            return await self.input_pool.run(work, size, has_video=has_video)
        finally:
            self._preparing -= 1

    async def prepare_request(
        self, read: Callable[[], tuple[Request, T]], work: Callable[[Request, T], R], size: int
    ) -> R:
        """Reads a request and works on it in one job, unless it has URLs to fetch or videos."""
        limits_now, unfetched = self.limits_now(), list[tuple[Request, T]]()

        def read_and_work() -> list[R]:
            request, extra = read()
            sources = (source for each in request.attachments for source in each.sources)
            if not (_has_video(request) or any(isinstance(each, str) for each in sources)):
                return [work(request, extra)]
            self.processor.check_media(request, limits_now())
            unfetched.append((request, extra))
            return []

        if done := await self.prepare(read_and_work, size):
            return done[0]
        with Body(self.input_pool) as files:

            def count(more: int) -> None:
                total, most = size + files.size + more, files.most_bytes
                at_most(
                    "the request",
                    total,
                    most,
                    "with its URLs' files",
                    of="has a size in bytes of at least",
                )
                files.count(more)

            self._preparing += 1
            try:
                await self._urls.fetch(unfetched[0][0].attachments, count)
            finally:
                self._preparing -= 1
            has_video = _has_video(unfetched[0][0])
            return await self.prepare(
                partial(work, *unfetched.pop()), size + files.size, has_video=has_video
            )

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
            processed, extra = await self.prepare_request(read, process, size)
        elif _is_quick((asked := read())[0]):
            self._check_capacity()
            processed, extra = process(*asked)
        else:
            processed, extra = await self.prepare_request(lambda: asked, process, size)
        timeline.mark("tokenize")
        if (request_id := timeline.fields["request_id"]) in self.answers:
            raise invalid("request_id", "belongs to a request that is still running")
        held = sum(len(each.file) for prompt in processed.prompts for each in prompt.media)
        if held and self._media_bytes + held > MAX_HELD_MEDIA_BYTES:
            limit = f"{MAX_HELD_MEDIA_BYTES >> 30} GiB of images and video"
            raise ApiError(
                Problem.OVERLOADED, f"the gateway is at capacity: open requests hold {limit}"
            )
        answer = Answer(processed, self.processor.tokenizer, timeline, self.cluster.dispatcher)
        self.answers[request_id] = answer
        self._media_bytes += held
        answer.on_close = partial(self._forget, request_id, held)
        return answer, extra

    def _forget(self, request_id: str, media_bytes: int) -> None:
        del self.answers[request_id]
        self._media_bytes -= media_bytes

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


def _has_video(request: Request) -> bool:
    return any(each.kind == "video" for each in request.attachments)


def _raise(error: ApiError) -> NoReturn:
    raise error
