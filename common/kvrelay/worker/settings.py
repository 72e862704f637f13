from dataclasses import dataclass

from kvrelay.engine.settings import EngineSettings
from kvrelay.flags import flag, one_of, port_flag


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(EngineSettings):
    port: int = port_flag(0, "gateways and other workers")
    worker_id: str | None = flag(
        None, "Name in /status and in logs. [default: role, host name and port]", kind=str
    )
    transport: str = flag(
        "auto",
        "How KV travels. auto is ucx where NIXL is installed.",
        choices=one_of("auto", "ucx", "grpc"),
    )
    stall_seconds: float = flag(
        4.0, "How long a step may make no progress before the worker is stalled.", low=1, high=3600
    )
    max_waiting: int = flag(2048, "Most requests queued; more are refused.", low=1)
