from dataclasses import dataclass

from kvrelay.cache.transfer.lanes import LANES
from kvrelay.engine.settings import ComputeSettings, EngineSettings
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import DAY_SECONDS, flag, one_of, port_flag

DISK_GIB = 10.0


@dataclass(frozen=True, kw_only=True)
class ServingSettings(ComputeSettings):
    """Those of a worker of any role."""

    port: int = port_flag(0, "gateways and other workers")
    metrics_port: int = port_flag(0, "/metrics, /health and /ready")
    worker_id: str | None = flag(
        None, "Name in /status and in logs. [default: role, host and port]"
    )
    pool: str | None = flag(
        None, "Its pool's name in kvrelay_workers_needed. [default: its role]", kind=str
    )
    transport: str = flag(
        "auto",
        "How KV travels. auto is ucx where NIXL is installed.",
        choices=one_of("auto", "ucx", "grpc"),
    )
    require_lane: tuple[str, ...] | None = flag(
        None,
        "Start only if one of these lanes is possible, and take no KV by another. [default: any]",
        choices=one_of(*LANES),
        many=True,
    )
    no_reference_kernels: bool = flag(False, "Refuse to start without the fast kernels.")
    stall_seconds: float = flag(
        4.0, "How long a step may make no progress before the worker is stalled.", low=1, high=3600
    )
    drain_seconds: float = flag(
        30.0,
        "After SIGTERM or for a change of role, how long streams go on before they move to "
        "another worker.",
        low=0,
        high=DAY_SECONDS,
    )
    max_drain_seconds: float = flag(
        DAY_SECONDS,
        "After SIGTERM, how long the streams that no other worker can take may go on.",
        low=0,
        high=DAY_SECONDS,
    )
    max_waiting: int = flag(2048, "Most requests queued; more are refused.", low=1)


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(ServingSettings, EngineSettings):
    """Those of a prefill or decode worker."""

    kv_host_gib: float | None = flag(
        None,
        "Size of a KV cache in host memory, for a worker whose pool is on a GPU. [default: none]",
        kind=float,
        low=0,
        high=1 << 20,
    )
    kv_disk_dir: str | None = flag(
        None, "Also cache KV in this folder, across restarts. Workers may share it."
    )
    kv_disk_gib: float | None = flag(
        None,
        f"The most that this worker keeps in --kv-disk-dir. [default: {DISK_GIB:g}]",
        kind=float,
        low=0,
        high=1 << 20,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_prefix_cache and (self.kv_host_gib or self.kv_disk_dir):
            raise StartupError(
                "--no-prefix-cache leaves nothing for --kv-host-gib or --kv-disk-dir"
            )
        if self.kv_disk_gib is not None and not self.kv_disk_dir:
            raise StartupError("--kv-disk-gib needs --kv-disk-dir")

    def log_name(self, role: str, local_rank: int = 0) -> str:
        rank = self.node_rank * self.ranks_per_node + local_rank
        return (self.worker_id or role) + f"-rank{rank}" * bool(rank)
