"""Times one attempt: for its spans, for the worker's metrics, and for the gateway's breakdown."""

import logging
import time
from collections.abc import Callable

from kvrelay.engine.job import Admitted, Computed, Note, Part, Reused, Sampled
from kvrelay.telemetry.tracing import Span
from kvrelay.transfer.lanes import Transfer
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
        # Not the attempt itself: that cycle would keep the prompt until the next full collection.
        self._send, self._number = attempt.link.send, attempt.number
        self._job, self._request_id = attempt.job, attempt.request_id
        self._parent = Span.remote(start.trace_context)
        self._arrived_ns = time.time_ns()
        self._queued = True
        self._prefill: Span | None = None
        self._prefill_ns = self._decode_ns = 0  # When each began.
        self._known = self._computed = self._generated = 0

    def on_note(self, note: Note) -> None:
        if isinstance(note, Sampled):
            self._generated += 1
            if not self._decode_ns and self._job.answers:
                began, ended = self._latest_step()
                self._decode_ns = ended if self._computed else began
        elif isinstance(note, Computed):
            self._on_chunk(note.tokens)
        elif isinstance(note, Reused):
            self._known = note.tokens
        elif isinstance(note, Admitted) and self._job.part is Part.ANSWER:
            self._leave_queue(time.time_ns())

    def on_transfer(self, transfer: Transfer) -> None:
        source, transport, lane, size, start_ns, end_ns = transfer
        self._metrics.transfer_seconds.labels(transport, lane).observe((end_ns - start_ns) / 1e9)
        self._metrics.transfer_bytes.labels(transport, lane).inc(size)
        about = {"source": source, "transport": transport, "lane": lane, "bytes": size}
        self._span(
            "transfer", start_ns, end_ns, bytes_per_second=transfer.bytes_per_second, **about
        )

    def on_transfer_failed(self, detail: str) -> None:
        self._metrics.transfer_failures.inc()
        log.warning("a transfer failed: %s", detail, extra=self._log_fields())

    def on_turn(self) -> None:
        """The gateway records this wait's span."""
        self._queued = False
        self._metrics.queue_seconds.observe((time.time_ns() - self._arrived_ns) / 1e9)

    def on_dropped(self, reason: Reason | None) -> None:
        name = pb.Ended.Reason.Name(reason) if reason else "cancelled"
        outcome, now = name.removeprefix("REASON_").lower(), time.time_ns()
        if self._queued:
            self._leave_queue(now, outcome)
        if self._prefill:
            self._prefill.end(now, tokens=self._computed, outcome=outcome)
        if self._decode_ns:
            self._span("decode", self._decode_ns, now, tokens=self._generated, outcome=outcome)
        if reason == pb.Ended.REASON_PREEMPTED:
            self._metrics.preemptions.inc()
        log.debug("attempt ended: %s", outcome, extra=self._log_fields())

    def _log_fields(self) -> dict[str, object]:
        return {"fields": {"request_id": self._request_id, "trace_id": self._parent.trace_id}}

    def _on_chunk(self, known: int) -> None:
        began, ended = self._latest_step()
        if self._queued:
            self._leave_queue(began)
            self._prefill_ns = began
            if self._parent.trace_id:
                self._prefill = self._parent.begin("prefill", began)
        if self._prefill:
            tokens = known - self._known
            self._prefill.record("prefill_chunk", began, ended, start=self._known, tokens=tokens)
        self._known, self._computed = known, self._computed + known - self._known
        if known == len(self._job.prompt):
            cached = known - self._computed
            queue, compute = self._prefill_ns - self._arrived_ns, ended - self._prefill_ns
            prefilled = pb.Event.Prefilled(
                queue_ns=max(queue, 0), compute_ns=max(compute, 0), cached_tokens=cached
            )
            self._send(pb.Event(attempt=self._number, prefilled=prefilled))
            if self._prefill:
                self._prefill.end(
                    ended, tokens=self._computed, cached_tokens=cached, outcome="done"
                )
            self._prefill = None

    def _leave_queue(self, now: int, outcome: str | None = None) -> None:
        """Decode's wait for blocks is a part of the gateway's `reserve`, so it has its own name."""
        self._queued = False
        self._metrics.queue_seconds.observe((now - self._arrived_ns) / 1e9)
        name = "admit" if self._job.part is Part.ANSWER else "queue"
        self._span(name, self._arrived_ns, now, outcome=outcome)

    def _span(self, name: str, start_ns: int, end_ns: int, **own: object) -> None:
        if self._parent.trace_id:
            self._parent.record(name, start_ns, end_ns, **own)
