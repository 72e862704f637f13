from dataclasses import dataclass

from kvrelay.errors import StartupError
from kvrelay.flags import MAX_PORT, ServiceSettings, flag, port_flag


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(ServiceSettings):
    workers: str = flag(
        "",
        "Each worker's host:port, separated by commas. A name stands for all its addresses.",
    )
    http_port: int = port_flag(8000, "the HTTP API")
    grpc_port: int = port_flag(50051, "the gRPC API")
    default_max_tokens: int = flag(1024, "max_tokens for a request that gives none.", low=1)
    min_workers: int = flag(1, "How many workers must be ready before /ready first is.", low=1)
    # Below the keep-alive, which commits a stream's status to 200.
    worker_wait_seconds: float = flag(
        12.0, "How long a new request waits when no worker can take it.", low=0, high=3600
    )
    resume_wait_seconds: float = flag(
        30.0, "The same, for a request that has lost its worker.", low=0, high=3600
    )
    no_local_prefill: bool = flag(
        False, "With no prefill worker, wait for one instead of computing prompts on decode."
    )
    max_requests: int = flag(8192, "Most requests open at once; more are refused.", low=1)
    keepalive_seconds: float = flag(
        15.0, "How long a stream may be silent before it gets a keep-alive.", low=0.5, high=3600
    )
    slow_client_seconds: float = flag(
        60.0, "How long a client may leave a write unread before it is dropped.", low=0.5, high=3600
    )

    def worker_addresses(self) -> list[tuple[str, int]]:
        entries = self.workers.replace(",", " ").replace(";", " ").split()
        if not entries:
            raise StartupError("--workers is empty: give each worker's host:port")
        addresses = []
        for entry in entries:
            host, _, port = entry.rpartition(":")
            if not host or "/" in host or not port.isdecimal() or not 0 < int(port) <= MAX_PORT:
                raise StartupError(
                    f"--workers has {entry!r}, not host:port with a port from 1 to {MAX_PORT}"
                )
            addresses.append((host.strip("[]"), int(port)))
        return list(dict.fromkeys(addresses))
