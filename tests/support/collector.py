"""An OTLP receiver on both protocols, and a reader of /metrics."""

import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import (
    add_TraceServiceServicer_to_server,
)
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import wait_until


class Collector:
    def __init__(self):
        self.requests = []
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        add_TraceServiceServicer_to_server(self, self._grpc)
        self._ports = {"grpc": self._grpc.add_insecure_port("127.0.0.1:0")}
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path == "/v1/traces":
                    collector.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._ports["http/protobuf"] = self._http.server_port

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        self.requests.append(request)
        return otlp.ExportTraceServiceResponse()

    def variables(self, protocol):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    def spans(self, trace_id=None):
        """Oldest first."""
        found = (
            _span(span, _attributes(group.resource)["service.name"])
            for request in list(self.requests)
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
            if trace_id in (None, span.trace_id.hex())
        )
        return sorted(found, key=lambda span: span.start_ns)

    def trace(self, trace_id, *awaited):
        """Its spans by name, once it has each of those, as often as it is named."""

        def has_all():
            names = [span.name for span in self.spans(trace_id)]
            return all(names.count(name) >= awaited.count(name) for name in awaited)

        wait_until(has_all)
        spans = self.spans(trace_id)
        return {span.name: [s for s in spans if s.name == span.name] for span in spans}


def _span(span, service):
    return SimpleNamespace(
        name=span.name,
        service=service,
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        start_ns=span.start_time_unix_nano,
        ms=(span.end_time_unix_nano - span.start_time_unix_nano) / 1e6,
        attributes=_attributes(span),
    )


def _attributes(holder):
    def plain(value):
        inner = getattr(value, value.WhichOneof("value"))
        return list(map(plain, inner.values)) if value.HasField("array_value") else inner

    return {pair.key: plain(pair.value) for pair in holder.attributes}


class Scrape:
    def __init__(self, url):
        with urllib.request.urlopen(url) as response:
            self.text = response.read().decode()
        self.samples = [
            s for each in text_string_to_metric_families(self.text) for s in each.samples
        ]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(
            s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()
        )
