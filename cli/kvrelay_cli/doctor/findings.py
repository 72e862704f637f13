from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvrelay.flags import port_flag
from kvrelay.worker.settings import WorkerSettings
from kvrelay_cli.status import ClientSettings


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(WorkerSettings, ClientSettings):
    http_port: int = port_flag(8000, "the HTTP API")
    grpc_port: int = port_flag(50051, "the gRPC API")


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL", "skip"]
    subject: str
    text: str
    cure: str = ""
