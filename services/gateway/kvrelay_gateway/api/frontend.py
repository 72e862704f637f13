"""The entry point that every API shares: admits a request, processes it, and submits it."""

import reprlib
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.media.format import takes_images
from kvrelay.runtime.expiring import drop_all_expired
from kvrelay.runtime.keepalive import periods_in
from kvrelay.runtime.occupancy import Occupancy
from kvrelay.worker.names import SWITCHING_ROLES
from kvrelay_gateway.api.answer import Answer
from kvrelay_gateway.api.input_pool import Body, InputPool
from kvrelay_gateway.api.media_urls import MediaUrls
from kvrelay_gateway.api.metrics import GatewayMetrics
from kvrelay_gateway.api.timeline import Timeline
from kvrelay_gateway.api.weights_holds import WeightsHolds
from kvrelay_gateway.api.write_pacer import WritePacer
from kvrelay_gateway.cluster.adapters import check_room
from kvrelay_gateway.cluster.cluster import Cluster
from kvrelay_gateway.errors import ApiError, Problem, at_most, invalid
from kvrelay_gateway.inputs.request import MAX_MEDIA_REQUEST_BYTES, MAX_REQUEST_BYTES, Chat, Request
from kvrelay_gateway.requests.input_processor import InputProcessor, ProcessedRequest
from kvrelay_gateway.routing.limits import Limits
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tenants.limits import TenantLimits
from kvrelay_gateway.tenants.tenant import Tenant
from kvrelay_proto.v1 import worker_pb2 as pb

T = TypeVar("T")
R = TypeVar("R")

INLINE_BYTES = 2000  # For a plain prompt up to this size, a thread costs more than the work.
MAX_HELD_MEDIA_BYTES = 2 << 30  # An open request keeps its files, since a resume may need them.


def most_request_bytes(checkpoint: Checkpoint) -> int:
    return MAX_MEDIA_REQUEST_BYTES if takes_images(checkpoint) else MAX_REQUEST_BYTES


class Frontend:
    def __init__(self, settings: GatewaySettings, checkpoint: Checkpoint, cluster: Cluster) -> None:
        self.model_names = settings.model_names
        self.cluster = cluster
        self.settings = settings
        self.processor = InputProcessor(settings, checkpoint)
        self.answers: dict[tuple[str, str], Answer] = {}
        """The open answers, by their tenant's id and their own."""
        self.input_pool = InputPool(most_request_bytes(checkpoint))
        self._urls = MediaUrls(settings.allowed_media_domains or ())
        self._requests, self._media_bytes = (
            Occupancy(settings.max_requests),
            Occupancy(MAX_HELD_MEDIA_BYTES),
        )
        self._tenant_limits = TenantLimits(cluster.router.workers.values())
        self._weights = WeightsHolds(cluster.catalog)
        self._pacer = WritePacer()
        self._unread = 0  # Answers with a write that has been blocked for --slow-client-seconds.
        self.metrics = GatewayMetrics(cluster, lambda: self.open_requests)

    def tick(self) -> None:
        self._tenant_limits.tick()
        self._weights.tick()
        drop_all_expired()
        if self.open_requests:
            self.cluster.demand.want(*SWITCHING_ROLES)
        keepalive_periods = periods_in(self.settings.stream_keepalive_seconds)
        for answer in self.answers.values():
            answer.tick(keepalive_periods)
        long_ago = time.monotonic() - self.settings.slow_client_seconds
        self._unread = sum(answer.writing_since < long_ago for answer in self.answers.values())

    @property
    def open_requests(self) -> int:
        return self._requests.total

    def adapters_of(self, tenant: Tenant) -> list[pb.NamedAdapter]:
        entries = sorted(self.cluster.catalog.adapters.items())
        return [entry for name, entry in entries if tenant.may_use(name)]

    def adapter_for(self, model: str | None, tenant: Tenant) -> pb.NamedAdapter | None:
        """None for the base model. Another tenant's adapter is refused as an unknown name is."""
        if not model or model in self.model_names:
            return None
        if (entry := self.cluster.catalog.adapters.get(model)) and tenant.may_use(model):
            return entry
        served = " or ".join(map(repr, self.model_names))
        message = f"model is {reprlib.repr(model)}, but only {served} is served"
        message += ", with the adapters that /v1/models lists" * bool(self.cluster.catalog.adapters)
        raise ApiError(Problem.NOT_FOUND, message, "model", "model_not_found")

    async def limits_now(self, tenant: Tenant) -> Callable[[], Limits]:
        """Snapshots the limits for a thread. With no workers, calling the result raises.

        It may wait for a first worker, so a request calls it only once.
        """
        self.cluster.demand.want(*SWITCHING_ROLES)
        if self.cluster.lacks_limits():
            self._check_capacity(tenant)
            with self._requests.holding(tenant.id, tenant.weight):
                await self.cluster.wait_for_limits()
        try:
            limits = self.cluster.limits()
        except ApiError as error:
            return partial(_raise, error.copy())
        return lambda: limits

    async def prepare(
        self, work: Callable[[], T], size: int, tenant: Tenant, *, has_video: bool = False
    ) -> T:
        """Runs work on a body of `size` bytes off the event loop, so that streams go on."""
        self._check_capacity(tenant)
        with self._requests.holding(tenant.id, tenant.weight):
            return await self.input_pool.run(work, size, tenant, has_video=has_video)

    async def prepare_request(
        self,
        read: Callable[[], tuple[Request, T]],
        work: Callable[[Request, T], R],
        size: int,
        tenant: Tenant,
        limits_now: Callable[[], Limits],
    ) -> R:
        """Reads a request and works on it in one job, unless it has URLs to fetch or videos."""
        unfetched = list[tuple[Request, T]]()

        def read_and_work() -> list[R]:
            request, extra = read()
            sources = (source for each in request.attachments for source in each.sources)
            if not (_has_video(request) or any(isinstance(each, str) for each in sources)):
                return [work(request, extra)]
            with _in_callers_names(request):
                self.processor.check_media(request, limits_now())
            unfetched.append((request, extra))
            return []

        if done := await self.prepare(read_and_work, size, tenant):
            return done[0]
        with Body(self.input_pool, tenant) as files:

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

            with self._requests.holding(tenant.id, tenant.weight):
                await self._urls.fetch(unfetched[0][0].attachments, count)
            has_video = _has_video(unfetched[0][0])
            return await self.prepare(
                partial(work, *unfetched.pop()), size + files.size, tenant, has_video=has_video
            )

    def timeline(self, operation: str, headers: Mapping[str, str], tenant: Tenant) -> Timeline:
        return Timeline(self.metrics, operation, self.model_names[0], headers, tenant.name)

    async def submit(
        self, read: Callable[[], tuple[Request, T]], size: int, timeline: Timeline, tenant: Tenant
    ) -> tuple[Answer, T]:
        """`read` parses a body of `size` bytes. Its second result is for the API's own use.

        The parsed request is freed once it has been tokenized.
        """
        timeline.mark("receive")
        limits_now = await self.limits_now(tenant)

        def process(request: Request, extra: T) -> tuple[ProcessedRequest, Any, T]:
            request_id = request.id or timeline.fields["request_id"] or uuid.uuid4().hex
            timeline.fields["request_id"] = request_id
            if adapter := self.adapter_for(request.model, tenant):
                check_room("model", adapter.adapter, limits_now())
            with _in_callers_names(request):
                return self.processor.process(request, limits_now(), tenant.id), adapter, extra

        if size > INLINE_BYTES:
            processed, adapter, extra = await self.prepare_request(
                read, process, size, tenant, limits_now
            )
        elif _is_quick((asked := read())[0]):
            self._check_capacity(tenant)
            processed, adapter, extra = process(*asked)
        else:
            processed, adapter, extra = await self.prepare_request(
                lambda: asked, process, size, tenant, limits_now
            )
        timeline.mark("tokenize")
        return await self._begin(processed, adapter, timeline, tenant), extra

    async def _begin(
        self,
        request: ProcessedRequest,
        adapter: pb.NamedAdapter | None,
        timeline: Timeline,
        tenant: Tenant,
    ) -> Answer:
        """Takes all that a request holds while it is open. Closing the answer gives it back."""
        shared = request.shared
        with ExitStack() as held:
            held.enter_context(self._requests.holding(tenant.id, tenant.weight))
            ticket = await self._tenant_limits.admit(tenant, *request.expected_tokens())
            held.callback(ticket.close)
            if (key := (tenant.id, timeline.fields["request_id"])) in self.answers:
                raise invalid("request_id", "belongs to a request that is still running")
            size = sum(len(each.file) for prompt in request.prompts for each in prompt.media)
            if size and not self._media_bytes.has_room(tenant.id, tenant.weight, size):
                limit = f"{MAX_HELD_MEDIA_BYTES >> 30} GiB of images and video"
                message = f"the gateway is at capacity: open requests hold {limit}"
                raise ApiError(Problem.OVERLOADED, message)
            held.enter_context(self._media_bytes.holding(tenant.id, tenant.weight, size))
            if size:
                self.cluster.demand.want(pb.ROLE_ENCODE)
            shared.tenant, shared.tenant_weight = tenant.id, tenant.weight
            shared.weights.CopyFrom(self.cluster.catalog.weights)
            if adapter:
                shared.adapter.CopyFrom(adapter.adapter)
                timeline.note("adapter", adapter.name)
                self.cluster.adapters.files.hold(adapter)
                held.callback(self.cluster.adapters.files.release, adapter.adapter.digest)
            answer = Answer(
                request, self.processor.tokenizer, timeline, self.cluster.dispatcher, self._pacer
            )
            self._weights.hold(answer)
            held.callback(self._weights.release, answer)
            ticket.used, answer.headers = answer.tokens_used, ticket.headers or {}
            self.answers[key] = answer
            held.callback(self.answers.__delitem__, key)
            answer.on_close = held.pop_all().close
        return answer

    def _check_capacity(self, tenant: Tenant) -> None:
        """Up to --max-requests unread answers do not count."""
        most = self.settings.max_requests
        counted = self.open_requests - min(self._unread, most)
        if not self._requests.has_room(tenant.id, tenant.weight, used=counted):
            message = f"the gateway is at capacity: {most} requests are open (--max-requests)"
            raise ApiError(Problem.OVERLOADED, message)


@contextmanager
def _in_callers_names(request: Request) -> Iterator[None]:
    """An error names a field as the request's own API spells it."""
    try:
        yield
    except ApiError as error:
        raise error.renamed(request.names) from None


def _is_quick(request: Request) -> bool:
    """Whether it is cheap enough for the event loop. A template or a grammar may take seconds."""
    [first, *others], options = request.prompts, request.options
    constrained = options.structured_outputs or options.bad_words or options.allowed_token_ids
    return not (others or request.candidates or constrained or isinstance(first, Chat))


def _has_video(request: Request) -> bool:
    return any(each.kind == "video" for each in request.attachments)


def _raise(error: ApiError) -> NoReturn:
    raise error
