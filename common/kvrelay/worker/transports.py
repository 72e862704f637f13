"""Chooses and opens the KV transport that a worker's flags and its machine allow."""

import logging

import torch

from kvrelay.cache.transfer.grpc_transport import GrpcTransport
from kvrelay.cache.transfer.lanes import rdma_devices
from kvrelay.cache.transfer.transport import Transport
from kvrelay.cache.transfer.ucx_transport import UcxTransport
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.network import is_loopback
from kvrelay.worker.settings import ServingSettings
from kvrelay_kernels.backends import CUDA

log = logging.getLogger(__name__)


def check_lanes(settings: ServingSettings, transport: Transport) -> None:
    possible = ["grpc"]  # Every worker can read over gRPC, as it does from a source with no UCX.
    if transport.name == "ucx":
        possible = ["rdma"] * bool(rdma_devices()) + ["shm", "tcp", *possible]
    if settings.require_lane and not set(settings.require_lane) & set(possible):
        raise StartupError(
            f"--require-lane is {','.join(settings.require_lane)}, but this worker can use only "
            f"{', '.join(possible)} (rdma needs --transport ucx, and a device in /dev/infiniband)"
        )


def open_transport(
    settings: ServingSettings, agent_name: str, backend: str, address: str = "", local_rank: int = 0
) -> Transport:
    """`address` is the one at which a follower's own worker reaches it."""
    if settings.transport == "grpc":
        return GrpcTransport()
    host = address if address and is_loopback(settings.host) else settings.host
    gpu = settings.first_gpu + local_rank
    on_gpu = backend == CUDA and gpu < torch.cuda.device_count()
    lanes = settings.require_lane or ()
    try:
        transport = UcxTransport(agent_name, host, on_gpu=on_gpu, lanes=lanes)
    except ImportError as error:
        lack = f"NIXL is missing ({error})"
    except Exception as error:  # NIXL's errors have no common base.
        fix = "--transport grpc avoids it"
        if "rdma" in lanes:
            fix = "--require-lane rdma needs a port that is up, is allowed by UCX_NET_DEVICES, "
            fix += "and has its driver from rdma-core"
        raise StartupError(f"UCX did not start ({error}); {fix}") from error
    else:
        if not on_gpu or transport.can_register_on(torch.device("cuda", gpu)):
            return transport
        lack = "UCX cannot use GPU memory (see that UCX_TLS allows cuda)"
    if settings.transport == "ucx":
        raise StartupError(f"--transport is ucx, but {lack}")
    log.warning("%s, so KV will travel over gRPC, which is slower", lack)
    return GrpcTransport()
