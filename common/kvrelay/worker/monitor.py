"""A worker's HTTP port: its metrics, and its liveness and readiness probes."""

import socket
from collections.abc import Callable, Iterator
from functools import partial

from aiohttp import web
from prometheus_client.core import Metric

from kvrelay.telemetry.metrics import FIRST_TOKEN_BUCKETS, Metrics, Values
from kvrelay.worker.names import role_name, state_name
from kvrelay_proto.v1 import worker_pb2 as pb


class WorkerMetrics(Metrics):
    def __init__(self, info: pb.WorkerInfo, status: Callable[[], pb.WorkerStatus]) -> None:
        self._take_status, self._status = status, pb.WorkerStatus()
        super().__init__()
        self.queue_seconds = self.histogram(
            "kvrelay_queue_seconds", "Wait for a first step, or for blocks.", FIRST_TOKEN_BUCKETS
        )
        labels = "transport", "lane"
        self.transfer_seconds = self.histogram(
            "kvrelay_transfer_seconds", "Time for one read of KV.", FIRST_TOKEN_BUCKETS, *labels
        )
        self.transfer_bytes = self.counter("kvrelay_transfer_bytes_total", "KV read.", *labels)
        self.transfer_failures = self.counter("kvrelay_transfer_failures_total", "Failed pulls.")
        self.preemptions = self.counter("kvrelay_preemptions_total", "Preempted requests.")

        def field(name: str) -> Callable[[], float]:
            return lambda: getattr(self._status, name)

        def by_tier(name: str) -> Values:
            return {(tier.name,): getattr(tier, name) for tier in self._status.tiers}

        def by_position(name: str) -> Values:
            return {(str(at),): n for at, n in enumerate(getattr(self._status.acceptance, name))}

        def usage() -> float:
            return self._status.kv_blocks_held / info.kv_blocks_total

        self.watch("kvrelay_kv_usage_ratio", "Share of KV blocks held.", usage)
        for name, meaning, source in (
            ("requests_running", "Requests that hold KV blocks.", "running"),
            ("requests_waiting", "Requests that wait for KV blocks.", "waiting"),
            ("queued_tokens", "Prompt tokens yet to be computed.", "queued_tokens"),
            ("prompt_tokens_computed_total", "Prompt tokens computed.", "prompt_tokens_computed"),
            ("prompt_tokens_cached_total", "Prompt tokens from a cache.", "prompt_tokens_cached"),
            ("kv_blocks_cached", "Cached blocks that no request holds.", "kv_blocks_cached"),
            ("tokens_generated_total", "Tokens sampled.", "tokens_generated"),
            ("media_encoded_total", "Images and videos encoded.", "media_encoded"),
            ("adapters_resident", "Adapters in memory.", "adapters"),
            ("adapter_cache_bytes", "Their size.", "adapter_bytes"),
        ):
            self.watch(f"kvrelay_{name}", meaning, field(source))
        for name, meaning, source in (
            ("bytes", "Bytes in a lower cache tier.", "bytes_used"),
            ("blocks_written_total", "Blocks written to a lower cache tier.", "blocks_written"),
            ("blocks_loaded_total", "Blocks loaded from a lower cache tier.", "blocks_loaded"),
        ):
            self.watch(f"kvrelay_tier_{name}", meaning, partial(by_tier, source), "tier")
        for name in ("drafted", "accepted"):
            meaning, read = f"Speculative tokens {name}.", partial(by_position, name)
            self.watch(f"kvrelay_tokens_{name}_total", meaning, read, "position")
        self.watch(
            "kvrelay_pair_bytes_per_second",
            "Speed of the latest reads from each worker.",
            lambda: {(of.address, of.lane): of.bytes_per_second for of in self._status.sources},
            *("source", "lane"),
        )
        self.watch(
            "kvrelay_worker_info",
            "The worker's role, kernel backend and transport.",
            lambda: {(role_name(info.role), info.kernels, info.transport): 1},
            *("role", "kernels", "transport"),
        )
        pool = info.block_size, info.kv_blocks_total
        self.watch_as_vllm(field("running"), field("waiting"), usage, lambda: pool)

    def collect(self) -> Iterator[Metric]:
        self._status = self._take_status()  # Once for each scrape, since it visits every request.
        return super().collect()


async def start_monitor(
    listening: socket.socket,
    metrics: Metrics | None,
    state: Callable[[], pb.Condition.State.ValueType],
) -> None:
    """Serves on the worker's event loop, so that the probes fail if that loop is blocked."""

    async def probe(request: web.Request) -> web.StreamResponse:
        now = state()
        healthy, ready = now != pb.Condition.STATE_STALLED, now == pb.Condition.STATE_READY
        passes = ready if request.path == "/ready" else healthy
        name = "unfit" if now == pb.Condition.STATE_UNFIT else state_name(now)
        return web.json_response({"status": name}, status=200 if passes else 503)

    app = web.Application()
    app.add_routes([web.get("/health", probe), web.get("/ready", probe)])
    app.add_routes([web.get("/metrics", metrics.serve)] if metrics else [])
    runner = web.AppRunner(app, access_log=None, keepalive_timeout=75)
    await runner.setup()
    await web.SockSite(runner, listening).start()
