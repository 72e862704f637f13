"""Spans, mostly recorded once they are over. With no collector they cost next to nothing."""

import os
import threading
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay.runtime.errors import StartupError

FLUSH_SECONDS = 2.0  # Limits how long a collector that is down can delay a service's exit.

_TRACER = trace.get_tracer("kvrelay")
_W3C = TraceContextTextMapPropagator()


class Span:
    """Times are in ns since the epoch. An attribute that is None is left out."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span

    @classmethod
    def remote(cls, headers: Mapping[str, str]) -> "Span":
        """The span that W3C headers name. Without valid headers, its children start new traces."""
        return cls(trace.get_current_span(_W3C.extract(headers)))

    @property
    def trace_id(self) -> str:
        context = self._span.get_span_context()
        return trace.format_trace_id(context.trace_id) if context.is_valid else ""

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(self._span))
        return headers

    def begin(self, name: str, start_ns: int, *, server: bool = False) -> "Span":
        kind = trace.SpanKind.SERVER if server else trace.SpanKind.INTERNAL
        parent = trace.set_span_in_context(self._span)
        child = _TRACER.start_span(name, parent, kind, start_time=start_ns)
        return Span(child) if child.get_span_context().is_valid else self

    def record(self, name: str, start_ns: int, end_ns: int | None = None, **own: Any) -> None:
        self.begin(name, start_ns).end(end_ns, **own)

    def set(self, attributes: Mapping[str, Any]) -> None:
        if self._span.is_recording():
            self._span.set_attributes({k: v for k, v in attributes.items() if v is not None})

    def fail(self, error_type: str) -> None:
        self._span.set_status(trace.StatusCode.ERROR)
        self.set({"error.type": error_type})

    def end(self, end_ns: int | None = None, **own: Any) -> None:
        """`own` are kvrelay's own attributes, without their prefix."""
        self.set({f"kvrelay.{name}": value for name, value in own.items()})
        self._span.end(end_ns or time.time_ns())


def start_tracing(service: str, instance: str) -> None:
    """Follows the standard OTEL_* variables, except that it is off until one names a collector."""
    try:
        if not (exporter := _exporter()):
            return
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider, export

        ours = {
            "name": f"kvrelay-{service}",
            "instance.id": instance,
            "version": version("kvrelay"),
        }
        resource = Resource.create({f"service.{key}": value for key, value in ours.items()})
        resource = resource.merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(export.BatchSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
    except StartupError:
        raise
    except Exception as error:  # The SDK's errors have no common base.
        raise StartupError(f"an OTEL_* variable is wrong: {error}") from error


def flush_spans() -> None:
    if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        thread = threading.Thread(target=flush, daemon=True)  # The SDK ignores its own timeout.
        thread.start()
        thread.join(FLUSH_SECONDS)


def _exporter() -> Any:
    endpoint = _variable("EXPORTER_OTLP_TRACES_ENDPOINT") or _variable("EXPORTER_OTLP_ENDPOINT")
    kind = _variable("TRACES_EXPORTER") or ("otlp" if endpoint else "none")
    if kind == "none" or _variable("SDK_DISABLED") == "true":
        return None
    if kind == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if kind != "otlp":
        raise StartupError(f"OTEL_TRACES_EXPORTER is {kind!r}, not otlp, console or none")
    for name in ("EXPORTER_OTLP_TRACES_COMPRESSION", "EXPORTER_OTLP_COMPRESSION"):
        if _variable(name) == "none":  # It is standard, but the gRPC exporter refuses it.
            del os.environ[f"OTEL_{name}"]
    usual = "http/protobuf" if ":4318" in endpoint or "/v1/traces" in endpoint else "grpc"
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL")
    match protocol or usual:
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter()
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            # The SDK would append /v1/traces even to an endpoint that already ends with it.
            url = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT", "").strip()
            whole = endpoint == url.lower() and endpoint.endswith("/v1/traces")
            return over_http.OTLPSpanExporter(url if whole else None)
    raise StartupError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}, not grpc or http/protobuf")


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
