from dataclasses import dataclass

from kvrelay.errors import StartupError
from kvrelay.flags import MAX_PORT, ServiceSettings, flag, port_flag


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(ServiceSettings):
    workers: str = flag("", "The workers' host:port addresses, separated by commas.")
    http_port: int = port_flag(8000, "the HTTP API")
    grpc_port: int = port_flag(50051, "the gRPC API")
    default_max_tokens: int = flag(1024, "max_tokens for a request that gives none.", low=1)
    min_workers: int = flag(1, "How many workers must be ready before /ready first is.", low=1)
    worker_wait_seconds: float = flag(
        20.0, "How long a request waits when no worker can take it.", low=0, high=3600
    )

    def worker_addresses(self) -> list[str]:
        addresses = list(dict.fromkeys(self.workers.replace(",", " ").replace(";", " ").split()))
        if not addresses:
            raise StartupError("--workers is empty: give each worker's host:port")
        for address in addresses:
            host, _, port = address.rpartition(":")
            if not host or "/" in host or not port.isdecimal() or not 0 < int(port) <= MAX_PORT:
                raise StartupError(
                    f"--workers has {address!r}, not host:port with a port from 1 to {MAX_PORT}"
                )
        return addresses
