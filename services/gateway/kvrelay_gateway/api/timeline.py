"""Times one request, for its spans, the metrics, its log line and the breakdown of its TTFT.

Each stage begins where the last ended, on the gateway's clock, so they add up to the TTFT.
"""

import logging
import re
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from kvrelay.telemetry.tracing import Span
from kvrelay_gateway.api.metrics import GatewayMetrics
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.requests.events import (
    Interruption,
    NumericsChanged,
    Queued,
    RequestEvent,
    Started,
)
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.inference_pb2 import Timing

log = logging.getLogger(__name__)

STAGES = (
    "receive",
    "tokenize",
    "route",
    "reserve",
    "retry",
    "queue",
    "encode",
    "prefill",
    "first_token",
)
DISCONNECTED = Problem.ABORTED, "the caller left", None, "disconnected"


class Timeline:
    """A context manager around one request, which records and logs its outcome on exit."""

    def __init__(
        self,
        metrics: GatewayMetrics,
        operation: str,
        model: str,
        headers: Mapping[str, str],
        tenant: str,
    ) -> None:
        self.metrics = metrics
        self.arrived_ns = self.marked_ns = time.time_ns()
        self.span = Span.remote(headers).begin(f"{operation} {model}", self.arrived_ns, server=True)
        self.span.set({"gen_ai.operation.name": operation, "gen_ai.request.model": model})
        self.span.set({"gen_ai.provider.name": "kvrelay"})
        self.fields: dict[str, Any] = {"request_id": "", "trace_id": self.span.trace_id}
        """Structured fields for its log lines."""
        self.fields["client_request_id"] = client_request_id(headers)
        self.timing: Timing | None = None
        self.error: ApiError | None = None
        self.delivered = False
        """Its whole answer was written, so a caller that then hangs up has aborted nothing."""
        self.gaps = self.gaps_ns = 0
        self._labels = operation, model
        self._stages = Counter[str]()
        self.note("tenant", tenant)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        error, now = self.error or _as_api_error(raised, self.delivered), time.time_ns()
        outcome = error.problem.name.lower() if error else ""
        seconds = (now - self.arrived_ns) / 1e9
        self.metrics.duration.labels(*self._labels, outcome).observe(seconds)
        self.metrics.tenants.requests.labels(self.fields["tenant"], outcome or "done").inc()
        if self.gaps and not error:
            self.metrics.mean_gap.labels(*self._labels).observe(self.gaps_ns / self.gaps / 1e9)
        if error:
            self.span.fail(outcome)
        if error and error.problem is Problem.ABORTED:
            self.metrics.aborts.labels(error.code).inc()
            self.span.record("abort", now, now, reason=error.code)
        ids = {name: self.fields[name] or None for name in ("request_id", "client_request_id")}
        self.span.end(now, **ids)
        fields = {"fields": self.fields | {"duration_ms": round(1000 * seconds)}}
        if error and error.problem.http_status >= 500:  # Other messages may quote the request.
            log.warning("%s failed: %s", self._labels[0], error, extra=fields)
        else:
            log.info("%s %s", self._labels[0], error.code if error else "done", extra=fields)

    def note(self, name: str, value: str) -> None:
        """Adds it to the log line and the span."""
        if value:
            self.fields[name] = value
            self.span.set({f"kvrelay.{name}": value})

    def mark(self, stage: str) -> None:
        """Ends a stage that all of the request's prompts share."""
        began, self.marked_ns = self.marked_ns, time.time_ns()
        self._stages[stage] += self.marked_ns - began
        self.span.record(stage, began, self.marked_ns)

    def describe(self, sampling: pb.Sampling, choices: int) -> None:
        asked = {name: getattr(sampling, name) for name in ("max_tokens", "temperature", "top_p")}
        signed_seed = (sampling.seed + 2**63) % 2**64 - 2**63
        asked |= {"seed": signed_seed, "choice.count": choices}
        self.span.set({f"gen_ai.request.{name}": value for name, value in asked.items()})

    def count(
        self, input_tokens: int, cached_tokens: int, output_tokens: int, finish_reasons: list[str]
    ) -> None:
        kinds = {"prompt": input_tokens, "cached": cached_tokens, "generated": output_tokens}
        for kind, tokens in kinds.items():
            self.metrics.tenants.tokens.labels(self.fields["tenant"], kind).inc(tokens)
        usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
        self.fields |= usage | {"cached_tokens": cached_tokens}
        usage["cache_read.input_tokens"] = cached_tokens
        self.span.set({f"gen_ai.usage.{name}": count for name, count in usage.items()})
        self.span.set({"gen_ai.response.finish_reasons": finish_reasons or None})

    def on_first_token(self, now: int, own_stages: Mapping[str, int]) -> None:
        """Only the first prompt to have a token counts."""
        if self.timing:
            return
        self._stages.update(own_stages)
        self.timing = Timing(ttft_ms=(now - self.arrived_ns) / 1e6, trace_id=self.span.trace_id)
        for stage in filter(self._stages.__contains__, STAGES):
            self.timing.stages.add(name=stage, ms=self._stages[stage] / 1e6)
            self.metrics.stage.labels(stage).observe(self._stages[stage] / 1e9)
        self.metrics.first_token.labels(*self._labels).observe(self.timing.ttft_ms / 1000)
        self.fields["ttft_ms"] = round(self.timing.ttft_ms)
        self.span.set({"kvrelay.ttft_ms": self.timing.ttft_ms})


class PromptTimeline:
    """Times one prompt of a request, across all its attempts."""

    def __init__(self, request: Timeline) -> None:
        self._request = request
        self._stages = Counter[str]()
        self._stage: str | None = "route"
        """None while a worker has the prompt, since its report later splits that time up."""
        self._since = request.marked_ns
        self._worker: str | None = None
        self._prefilled = pb.Event.Prefilled()
        self._interruption: tuple[int, Interruption] | None = None
        self._latest_token_ns: dict[int, int] = {}

    def on_progress(self, news: RequestEvent) -> None:
        now = time.time_ns()
        if isinstance(news, Queued):
            self._next_stage("queue", now)
            self._worker = news.worker
        elif isinstance(news, Started):
            self._next_stage("reserve" if news.part == pb.PART_ANSWER else None, now)
            self._worker = news.worker
        elif isinstance(news, Interruption):
            self._end_resume(now)
            self._stage = self._stage or (None if self._latest_token_ns else "retry")
            self._next_stage("route", now)
            self._interruption, self._worker = (now, news), None
            self._request.metrics.resumes.labels(news.reason).inc()
            if news.detail:
                log.info("resuming: %s", news.detail, extra={"fields": self._request.fields})
        elif isinstance(news, NumericsChanged):
            self._request.span.set({"kvrelay.numerics_changed": True})
            old, new = (" then ".join(filter(None, ids)) for ids in news)
            fields = {"fields": self._request.fields}
            log.warning("resumed on %s, since no workers have %s", new, old, extra=fields)
        elif isinstance(news, pb.Event.Prefilled):
            self._prefilled = news

    def on_token(self, choice: int) -> None:
        request, now = self._request, time.time_ns()
        if self._interruption:
            self._end_resume(now)
        if latest := self._latest_token_ns.get(choice):
            request.gaps += 1
            request.gaps_ns += now - latest
            request.metrics.gap.observe((now - latest) / 1e9)
        elif not self._latest_token_ns:
            self._on_first_token(now)
        self._latest_token_ns[choice] = now

    def on_end(self) -> None:
        self._next_stage(None, now := time.time_ns())
        self._end_resume(now)

    def _on_first_token(self, now: int) -> None:
        """Time that the worker reports as no stage of its own counts as `first_token`."""
        told = self._prefilled
        reported = {"queue": told.queue_ns, "encode": told.encode_ns, "prefill": told.compute_ns}
        for stage, took in reported.items():
            if took or stage != "encode":
                self._stages[stage] += (took := min(took, now - self._since))
                self._since += took
        self._stage = "first_token"
        self._next_stage(None, now)
        self._request.on_first_token(now, self._stages)

    def _next_stage(self, stage: str | None, now: int) -> None:
        if self._stage:
            self._stages[self._stage] += now - self._since
            self._request.span.record(self._stage, self._since, now, worker=self._worker)
        self._stage, self._since = stage, now

    def _end_resume(self, now: int) -> None:
        if self._interruption:
            began, (reason, detail) = self._interruption
            self._request.span.record("resume", began, now, reason=reason, detail=detail or None)
        self._interruption = None


def client_request_id(headers: Mapping[str, str]) -> str:
    """Returns the caller's X-Request-Id if it is safe in a header and a log line, else ""."""
    given = headers.get("x-request-id", "")
    return given if re.fullmatch(r"[!-~]{1,200}", given) else ""


def _as_api_error(raised: BaseException | None, delivered: bool) -> ApiError | None:
    if raised is None or isinstance(raised, ApiError):
        return raised
    if isinstance(raised, Exception) and not isinstance(raised, ConnectionError):
        return ApiError(Problem.FAILED, f"an unexpected {type(raised).__name__}")
    return None if delivered else ApiError(*DISCONNECTED)
