"""The gateway's metrics."""

from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import get_args

from kvrelay.telemetry.metrics import DURATION_BUCKETS, FIRST_TOKEN_BUCKETS, GAP_BUCKETS, Metrics
from kvrelay.worker.names import ROLES, STATES, role_name, state_name
from kvrelay_gateway.cluster.cluster import Cluster
from kvrelay_gateway.requests.events import ResumeReason
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

_GEN_AI = "gen_ai_operation_name", "gen_ai_request_model"


class TenantMetrics(Metrics):
    """Apart from the others, since one tenant must not see another's."""

    def __init__(self) -> None:
        super().__init__(of_process=False)
        self.tokens = self.counter(
            "kvrelay_tenant_tokens_total",
            "Prompt tokens, those of them that were cached, and generated tokens.",
            *("tenant", "kind"),
        )
        self.requests = self.counter(
            "kvrelay_tenant_requests_total", "Requests that have ended.", "tenant", "outcome"
        )


class GatewayMetrics(Metrics):
    def __init__(self, cluster: Cluster, open_requests: Callable[[], int]) -> None:
        super().__init__()
        self.tenants = TenantMetrics()
        self._workers = cluster.router.workers.values()
        self.first_token = self.histogram(
            "gen_ai_server_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            FIRST_TOKEN_BUCKETS,
            *_GEN_AI,
        )
        self.mean_gap = self.histogram(
            "gen_ai_server_time_per_output_token_seconds",
            "A request's mean time between tokens.",
            GAP_BUCKETS,
            *_GEN_AI,
        )
        self.duration = self.histogram(
            "gen_ai_server_request_duration_seconds",
            "From a request's arrival to its end.",
            DURATION_BUCKETS,
            *(*_GEN_AI, "error_type"),
        )
        self.gap = self.histogram(
            "kvrelay_token_gap_seconds", "Each time between two tokens.", GAP_BUCKETS
        )
        self.stage = self.histogram(
            "kvrelay_first_token_stage_seconds",
            "The parts of the time to a first token.",
            FIRST_TOKEN_BUCKETS,
            "stage",
        )
        self.resumes = self.counter("kvrelay_resumes_total", "Attempts begun again.", "reason")
        self.aborts = self.counter("kvrelay_aborts_total", "Requests given up.", "reason")
        # A series that began at 1 would hide its first event from rate().
        for reason in get_args(ResumeReason):
            self.resumes.labels(reason)
        for reason in ("aborted", "disconnected", "slow_client"):
            self.aborts.labels(reason)

        self.watch("kvrelay_requests_open", "Requests that are being served.", open_requests)
        self.watch("kvrelay_ready", "Whether /ready is 200.", lambda: not cluster.readiness_error())
        self.watch("kvrelay_split", "Whether a prefill and a decode worker pair.", cluster.is_split)
        self.watch("kvrelay_workers", "Known workers.", self._count_workers, "role", "state")
        self.watch(
            "kvrelay_workers_needed",
            "The workers that each pool needs now, for all gateways' requests.",
            lambda: {(ROLES[role], pool): n for (role, pool), n in cluster.demand.needed().items()},
            *("role", "worker_pool"),
        )
        self.watch(
            "kvrelay_broken_pairs",
            "Pairs of workers that KV does not get between.",
            lambda: len(cluster.router.broken_pairs()),
        )
        self.watch(
            "kvrelay_cache_index_entries",
            "Prefixes that workers are known to have.",
            lambda: cluster.router.placement.index_entries,
        )
        self.watch_as_vllm(
            lambda: sum(worker.status.running for worker in self._decoders()),
            lambda: sum(worker.status.waiting for worker in self._workers if worker.attached),
            self._usage,
            self._pool,
        )

    def _count_workers(self) -> dict[tuple[str, ...], float]:
        counts = Counter[tuple[str, ...]](
            (role_name(worker.info.role), state_name(worker.state) if worker.attached else "down")
            for worker in self._workers
        )
        return {**dict.fromkeys(product(ROLES.values(), (*STATES.values(), "down")), 0), **counts}

    def _decoders(self) -> list[Worker]:
        return [w for w in self._workers if w.attached and w.info.role == pb.ROLE_DECODE]

    def _usage(self) -> float:
        held = sum(w.status.kv_blocks_held * w.info.block_size for w in self._decoders())
        block_size, blocks = self._pool()
        return min(held / max(block_size * blocks, 1), 1)

    def _pool(self) -> tuple[int, int]:
        """Returns the block size and block count of all decode pools, in their smallest block."""
        infos = [worker.info for worker in self._decoders()]
        size = min((info.block_size for info in infos), default=1)
        return size, sum(info.kv_blocks_total * info.block_size for info in infos) // size
