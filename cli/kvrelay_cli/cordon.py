"""`kvrelay cordon` and `uncordon`. They call the worker itself, so no caller of a gateway can."""

import asyncio
from dataclasses import dataclass

import click

from kvrelay.flags import ClusterSettings
from kvrelay_cli.status import ClientSettings, ask_gateway

TIMEOUT_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class CordonSettings(ClientSettings, ClusterSettings):
    worker: str


def run_cordon(settings: CordonSettings) -> None:
    """Drain WORKER (an id, or host:port) but leave it running."""
    left = asyncio.run(_set_cordoned(settings, True))
    click.echo(f"{settings.worker} is draining; {left} requests are still running on it")


def run_uncordon(settings: CordonSettings) -> None:
    """Put WORKER (an id, or host:port) back in service."""
    asyncio.run(_set_cordoned(settings, False))
    click.echo(f"{settings.worker} is no longer cordoned")


def _address_of(settings: CordonSettings) -> str:
    if ":" in settings.worker:
        return settings.worker
    addresses = {worker["id"]: worker["address"] for worker in ask_gateway(settings)["workers"]}
    if settings.worker not in addresses:
        known = ", ".join(addresses)
        raise click.ClickException(f"no worker is called {settings.worker!r}; there are: {known}")
    return str(addresses[settings.worker])


async def _set_cordoned(settings: CordonSettings, cordoned: bool) -> int:
    import grpc

    from kvrelay.rpc import grpc_channel
    from kvrelay.tls import cluster_tls
    from kvrelay_proto.v1.worker_pb2 import CordonRequest
    from kvrelay_proto.v1.worker_pb2_grpc import WorkerStub

    address = _address_of(settings)
    async with grpc_channel(address, cluster_tls(settings)) as channel:
        request = CordonRequest(cordoned=cordoned)
        try:
            response = await WorkerStub(channel).Cordon(request, timeout=TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise click.ClickException(f"the worker at {address}: {error.details()}") from error
    return response.status.running
