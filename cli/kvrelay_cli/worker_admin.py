"""`kvrelay cordon`, `uncordon` and `role`. They call the worker directly, not a gateway."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import click

from kvrelay.runtime.flags import ClusterSettings, flag
from kvrelay_cli.http_client import ClientSettings, ask_gateway

TIMEOUT_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class CordonSettings(ClientSettings, ClusterSettings):
    worker: str


@dataclass(frozen=True, kw_only=True)
class RoleSettings(CordonSettings):
    role: str
    force: bool = flag(False, "Even if it is the last of its role, or no gateway knows it.")
    wait_seconds: float = flag(60.0, "How long to wait for the change.", low=0.1, high=86400)


def run_cordon(settings: CordonSettings) -> None:
    """Drain WORKER (an id, or host:port) but leave it running."""
    left = _order(settings, "Cordon", TIMEOUT_SECONDS, cordoned=True).status.running
    click.echo(f"{settings.worker} is draining; {left} requests are still running on it")


def run_uncordon(settings: CordonSettings) -> None:
    """Put WORKER (an id, or host:port) back in service."""
    _order(settings, "Cordon", TIMEOUT_SECONDS, cordoned=False)
    click.echo(f"{settings.worker} is no longer cordoned")


def run_role(settings: RoleSettings) -> None:
    """Give WORKER (an id, or host:port) the ROLE prefill or decode, with no reload.

    Its prompts and transfers finish first, and its streams go on elsewhere.
    """
    if (role := settings.role.strip().lower()) not in ("prefill", "decode"):
        raise click.UsageError(f"ROLE is {settings.role!r}, not prefill or decode")
    address, left = settings.worker, None
    if not settings.force:
        workers = ask_gateway(settings)["workers"]
        own = _find(settings.worker, workers)
        if own["role"] == "encode":
            raise click.ClickException(
                f"{own['id']} is an encode worker, which has no language model and keeps its role"
            )
        address, left = own["address"], own["role"] if own["role"] != role else None
        if left and not _has_another(left, address, workers):
            raise click.ClickException(
                f"no {left} worker but {own['id']} is ready: make another first, or give --force"
            )
    order = partial(_order, replace(settings, worker=address), "TakeRole", settings.wait_seconds)
    answer = order(role=f"ROLE_{role.upper()}")
    if left and not _has_another(left, address, ask_gateway(settings)["workers"]):
        order(role=f"ROLE_{left.upper()}")
        raise click.ClickException(f"the other {left} workers went meanwhile, so it is one again")
    click.echo(f"{settings.worker} is a {role} worker, in generation {answer.info.generation}")


def _has_another(role: str, address: str, workers: list[dict[str, Any]]) -> bool:
    return any(
        (w["role"], w["state"]) == (role, "ready") for w in workers if w["address"] != address
    )


def _address_of(settings: CordonSettings) -> str:
    if ":" in settings.worker:
        return settings.worker
    return str(_find(settings.worker, ask_gateway(settings)["workers"])["address"])


def _find(name: str, workers: list[dict[str, Any]]) -> dict[str, Any]:
    for worker in workers:
        if name in (worker["id"], worker["address"]):
            return worker
    known = ", ".join(worker["address" if ":" in name else "id"] for worker in workers)
    raise click.ClickException(f"no worker is called {name!r}; there are: {known}")


def _order(settings: CordonSettings, method: str, timeout: float, **fields: object) -> Any:
    import grpc

    from kvrelay.runtime.rpc import grpc_channel
    from kvrelay.runtime.tls import cluster_tls
    from kvrelay_proto.v1 import worker_pb2
    from kvrelay_proto.v1.worker_pb2_grpc import WorkerStub

    address, request = _address_of(settings), getattr(worker_pb2, f"{method}Request")(**fields)

    async def call() -> Any:
        async with grpc_channel(address, cluster_tls(settings)) as channel:
            return await getattr(WorkerStub(channel), method)(request, timeout=timeout)

    try:
        return asyncio.run(call())
    except grpc.aio.AioRpcError as error:
        late = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        why = f"no answer in {timeout:g} s, though it may yet obey" if late else error.details()
        raise click.ClickException(f"the worker at {address}: {why}") from error
