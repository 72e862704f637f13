"""A service's Prometheus metrics. No label's value may come from a caller."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import prometheus_client as prometheus
from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

# OpenTelemetry's recommended buckets for GenAI, extended upwards since CPUs are slow.
FIRST_TOKEN_BUCKETS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5]
FIRST_TOKEN_BUCKETS += [5, 7.5, 10, 20, 40, 80, 160]
GAP_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 10)
DURATION_BUCKETS = tuple(0.01 * 2**power for power in range(17))

Values = float | Mapping[tuple[str, ...], float]
"""A metric's one value, or its value for each tuple of labels."""


class Metrics(Collector):
    def __init__(self, *, of_process: bool = True) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._watched: list[tuple[str, str, Callable[[], Values], Sequence[str]]] = []
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        if of_process:
            prometheus.ProcessCollector(registry=self._registry)

    def counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(name, meaning, labels, registry=self._registry)

    def histogram(
        self, name: str, meaning: str, buckets: Sequence[float], *labels: str
    ) -> prometheus.Histogram:
        return prometheus.Histogram(name, meaning, labels, registry=self._registry, buckets=buckets)

    def watch(self, name: str, meaning: str, read: Callable[[], Values], *labels: str) -> None:
        """Adds a metric that is read at each scrape: a counter if named *_total, else a gauge."""
        self._watched.append((name, meaning, read, labels))

    def watch_file_errors(self, count: Callable[[], int]) -> None:
        meaning = "Files of keys, tenants or certificates whose last edit was refused."
        self.watch("kvrelay_file_errors", meaning, count)

    def watch_as_vllm(
        self,
        running: Callable[[], float],
        waiting: Callable[[], float],
        usage: Callable[[], float],
        pool: Callable[[], tuple[int, int]],
    ) -> None:
        """The names that Kubernetes inference gateways read. `pool` is block size and blocks."""
        self.watch("vllm:num_requests_running", "Requests that hold KV blocks.", running)
        self.watch("vllm:num_requests_waiting", "Requests that wait for KV blocks.", waiting)
        self.watch("vllm:kv_cache_usage_perc", "Share of KV blocks held, from 0 to 1.", usage)
        self.watch(
            "vllm:cache_config_info",
            "The size of the KV pool.",
            lambda: {tuple(map(str, pool())): 1},
            *("block_size", "num_gpu_blocks"),
        )

    def collect(self) -> Iterator[Metric]:
        for name, meaning, read, labels in self._watched:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family, values = kind(name, meaning, labels=labels), read()
            for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
                family.add_metric(key, value)
            yield family

    async def serve(self, request: web.Request, *others: "Metrics") -> web.StreamResponse:
        headers = {"Content-Type": prometheus.CONTENT_TYPE_PLAIN_0_0_4}
        texts = (prometheus.generate_latest(each._registry) for each in (self, *others))
        return web.Response(body=b"".join(texts), headers=headers)
