"""Which transport a worker's flags and its machine allow."""

import logging

import torch

from kvrelay.errors import StartupError
from kvrelay.transfer.grpc_transport import GrpcTransport
from kvrelay.transfer.lanes import rdma_devices
from kvrelay.transfer.transport import Transport
from kvrelay.transfer.ucx_transport import UcxTransport
from kvrelay.worker.settings import WorkerSettings
from kvrelay_kernels.tiers import CUDA

log = logging.getLogger(__name__)


def check_lanes(settings: WorkerSettings, transport: Transport) -> None:
    possible = ["grpc"]  # Any worker reads that way from one that has no UCX.
    if transport.name == "ucx":
        possible = ["rdma"] * bool(rdma_devices()) + ["shm", "tcp", *possible]
    if settings.require_lane and not set(settings.require_lane) & set(possible):
        raise StartupError(
            f"--require-lane is {','.join(settings.require_lane)}, but this worker can use only "
            f"{', '.join(possible)} (rdma needs --transport ucx, and a device in /dev/infiniband)"
        )


def open_transport(settings: WorkerSettings, agent_name: str, tier: str) -> Transport:
    if settings.transport == "grpc":
        return GrpcTransport()
    on_gpu = tier == CUDA and settings.first_gpu < torch.cuda.device_count()
    lanes = settings.require_lane or ()
    try:
        transport = UcxTransport(agent_name, settings.host, on_gpu=on_gpu, lanes=lanes)
    except ImportError as error:
        lack = f"NIXL is missing ({error})"
    except Exception as error:  # NIXL's errors have no common base.
        cure = "--transport grpc avoids it"
        if "rdma" in lanes:
            cure = "--require-lane rdma needs a port that is up, is allowed by UCX_NET_DEVICES, "
            cure += "and has its driver from rdma-core"
        raise StartupError(f"UCX did not start ({error}); {cure}") from error
    else:
        if not on_gpu or transport.can_register_on(torch.device("cuda", settings.first_gpu)):
            return transport
        lack = "UCX cannot use GPU memory (see that UCX_TLS allows cuda)"
    if settings.transport == "ucx":
        raise StartupError(f"--transport is ucx, but {lack}")
    log.warning("%s, so KV will travel over gRPC, which is slower", lack)
    return GrpcTransport()
