from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvrelay.runtime.flags import flag, port_flag
from kvrelay.worker.settings import WorkerSettings
from kvrelay_cli.http_client import ClientSettings


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(WorkerSettings, ClientSettings):
    http_port: int = port_flag(8000, "the HTTP API")
    grpc_port: int = port_flag(50051, "the gRPC API")
    api_key_file: str | None = flag(None, "The gateway's file of keys, if it has one.", kind=str)
    tenants_file: str | None = flag(None, "The same, for its file of tenants.", kind=str)
    device_gib: float = flag(
        80.0, "The memory of one device, to count how many the model needs.", low=1
    )
    cluster_only: bool = flag(False, "Leave this machine unchecked, which needs no model.")
    canary: bool = flag(
        False, "Also check that the cluster answers a short request during a long one."
    )


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL", "skip"]
    subject: str
    text: str
    fix: str = ""
