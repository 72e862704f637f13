"""Times one attempt, for its spans, the worker's metrics and the gateway's TTFT breakdown."""

import logging
import time
from collections.abc import Callable

from kvrelay.cache.transfer.pull import Transfer
from kvrelay.scheduler.events import Admitted, Computed, EngineEvent
from kvrelay.telemetry.tracing import Span
from kvrelay.worker.attempt import Attempt, Reason, Record
from kvrelay.worker.monitor import WorkerMetrics
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)


class AttemptRecord(Record):
    def __init__(
        self,
        metrics: WorkerMetrics,
        latest_step: Callable[[], tuple[int, int]],
        attempt: Attempt,
        start: pb.Start,
    ) -> None:
        self._metrics = metrics
        self._latest_step = latest_step
        # A reference to the attempt would be a cycle, and keep the prompt until a full collection.
        self._request, self._request_id = attempt.request, attempt.request_id
        self._part = start.part
        self._parent = Span.remote(start.trace_context)
        self._arrived_ns = time.time_ns()
        self._queued = start.part != pb.PART_PREFIX
        self._prefill: Span | None = None
        self._prefill_ns = self._decode_ns = 0  # When each began.
        self._wanted_ns = self._media_ns = 0  # When it asked for media, and when it had them all.
        self._generated = 0

    def on_token(self) -> None:
        self._generated += 1
        if not self._decode_ns and self._part != pb.PART_PROMPT:
            began, ended = self._latest_step()
            self._decode_ns = ended if self.computed else began

    def on_event(self, event: EngineEvent) -> None:
        start = self.known
        super().on_event(event)
        if isinstance(event, Computed):
            self._on_chunk(start)
        elif isinstance(event, Admitted) and self._part in (pb.PART_ANSWER, pb.PART_ENCODE):
            self._leave_queue(time.time_ns())

    def prefilled(self) -> pb.Event.Prefilled:
        news, ended = super().prefilled(), self._latest_step()[1]
        news.queue_ns = max(self._prefill_ns - self._arrived_ns, 0)
        news.encode_ns = max(self._media_ns - self._wanted_ns, 0)
        news.compute_ns = max(ended - self._prefill_ns - news.encode_ns, 0)
        if self._prefill:
            cached = news.cached_tokens
            self._prefill.end(ended, tokens=self.computed, cached_tokens=cached, outcome="done")
        self._prefill = None
        return news

    def on_transfer(self, transfer: Transfer) -> None:
        source, transport, lane, size, start_ns, end_ns = transfer
        self._metrics.transfer_seconds.labels(transport, lane).observe((end_ns - start_ns) / 1e9)
        self._metrics.transfer_bytes.labels(transport, lane).inc(size)
        about = {"source": source, "transport": transport, "lane": lane, "bytes": size}
        speed = transfer.bytes_per_second
        self._span("transfer", start_ns, end_ns, bytes_per_second=speed, **about)

    def on_transfer_failed(self, detail: str) -> None:
        self._metrics.transfer_failures.inc()
        log.warning("a transfer failed: %s", detail, extra=self._log_fields())

    def on_media_wanted(self) -> None:
        self._wanted_ns = time.time_ns()
        if self._queued:
            self._begin_prefill(self._wanted_ns)

    def on_media_arrived(self) -> None:
        self._media_ns = time.time_ns()
        tokens = sum(each.tokens for each in self._request.media)
        name = "tower" if self._part == pb.PART_ENCODE else "encode"
        self._span(
            name, self._wanted_ns, self._media_ns, media=len(self._request.media), tokens=tokens
        )

    def on_turn(self) -> None:
        self._leave_queue(time.time_ns(), traced=False)  # The gateway records this wait's span.

    def on_dropped(self, reason: Reason | None) -> None:
        name = pb.Ended.Reason.Name(reason) if reason else "cancelled"
        outcome, now = name.removeprefix("REASON_").lower(), time.time_ns()
        if self._queued:
            self._leave_queue(now, outcome)
        if self._prefill:
            self._prefill.end(now, tokens=self.computed, outcome=outcome)
        if self._decode_ns:
            self._span("decode", self._decode_ns, now, tokens=self._generated, outcome=outcome)
        if reason == pb.Ended.REASON_PREEMPTED:
            self._metrics.preemptions.inc()
        log.debug("attempt ended: %s", outcome, extra=self._log_fields())

    def _log_fields(self) -> dict[str, object]:
        return {"fields": {"request_id": self._request_id, "trace_id": self._parent.trace_id}}

    def _on_chunk(self, start: int) -> None:
        began, ended = self._latest_step()
        if self._queued:
            self._begin_prefill(began)
        if self._prefill:
            tokens = self.known - start
            self._prefill.record("prefill_chunk", began, ended, start=start, tokens=tokens)

    def _begin_prefill(self, now: int) -> None:
        self._leave_queue(now)
        self._prefill_ns = now
        if self._parent.trace_id:
            self._prefill = self._parent.begin("prefill", now)

    def _leave_queue(self, now: int, outcome: str | None = None, *, traced: bool = True) -> None:
        self._queued = False
        self._metrics.queue_seconds.observe((now - self._arrived_ns) / 1e9)
        if traced:  # Decode's wait lies within the gateway's `reserve` span, so it is not `queue`.
            name = "admit" if self._part in (pb.PART_ANSWER, pb.PART_ENCODE) else "queue"
            self._span(name, self._arrived_ns, now, outcome=outcome)

    def _span(self, name: str, start_ns: int, end_ns: int, **own: object) -> None:
        if self._parent.trace_id:
            self._parent.record(name, start_ns, end_ns, **own)
