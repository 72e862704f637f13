"""gRPC servers and channels, set up the same way in every service."""

import asyncio
import functools
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, ParamSpec, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.network import join_address, listen
from kvrelay.runtime.tls import ClusterTls

Context = grpc.aio.ServicerContext[Any, Any]

P = ParamSpec("P")
T = TypeVar("T")

MAX_MESSAGE_BYTES = 256 << 20
REFUSED = "connection refused"

SERVER_OPTIONS = {
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # By default a server cuts off a client that pings more often than every five minutes.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 100,
}
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # By default a channel backs off for up to two minutes, and shares that state with others.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
)


def grpc_server(
    host: str,
    port: int,
    flag: str,
    credentials: grpc.ServerCredentials | None = None,
    options: Mapping[str, int] | None = None,
) -> tuple[grpc.aio.Server, int]:
    """Returns a server that is bound but not started, and its port."""
    listen(host, port, flag).close()  # gRPC would not say why it cannot bind.
    chosen = list({**SERVER_OPTIONS, **(options or {})}.items())
    server, address = grpc.aio.server(options=chosen), join_address(host, port)
    try:
        if credentials:
            return server, server.add_secure_port(address, credentials)
        return server, server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {host} with {flag} {port}: {error}") from error


def grpc_channel(
    address: str, tls: ClusterTls | None = None, options: Mapping[str, int] | None = None
) -> grpc.aio.Channel:
    chosen = [*CHANNEL_OPTIONS, *(options or {}).items()]
    if not tls:
        return grpc.aio.insecure_channel(address, chosen)
    named = [("grpc.ssl_target_name_override", tls.name)] if tls.name else []
    return grpc.aio.secure_channel(address, tls.channel, [*chosen, *named])


class LastingChannel:
    """For a peer that is called for long: a new channel takes over once the certificates change."""

    def __init__(self, address: str, tls: ClusterTls | None) -> None:
        self._address, self._tls = address, tls
        self._credentials, self._channel = tls and tls.channel, grpc_channel(address, tls)

    def get(self) -> grpc.aio.Channel:
        if self._tls and self._tls.channel is not self._credentials:
            self._credentials = self._tls.channel
            self._channel = grpc_channel(self._address, self._tls)
        return self._channel


async def connection_error(channel: grpc.aio.Channel) -> str:
    """Why the channel cannot connect, or "". A call with wait_for_ready never reports that."""
    if channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            await stub.Check(health_pb2.HealthCheckRequest(), timeout=1)
        except grpc.aio.AioRpcError as error:
            cause = str(error.details()).rpartition("last error: ")[2]
            if "refused" in cause:
                return REFUSED
            return f"{cause} (if it is running, compare the --cluster-* flags at both ends)"
    return ""


def quiet_on_hangup(handler: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Turns the error of a write to a client that has just disconnected into a cancellation."""

    @functools.wraps(handler)
    async def quiet(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return await handler(*arguments, **options)
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None
        except grpc.aio.AbortError as abort:
            # gRPC keeps the error in a reference cycle, and its frames would keep the request too.
            traceback.clear_frames(abort.__traceback__)
            raise

    return quiet


class Health:
    """The standard gRPC health service, with one answer for the server and the named services."""

    def __init__(self, serving: Callable[[], bool], *services: str) -> None:
        self.servicer: Any = health.aio.HealthServicer()
        self._serving = serving
        self._names = ("", *services)
        self._stale = asyncio.Event()

    def refresh(self) -> None:
        self._stale.set()

    async def run(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        while True:
            self._stale.clear()
            for name in self._names:
                await self.servicer.set(
                    name, statuses.SERVING if self._serving() else statuses.NOT_SERVING
                )
            await self._stale.wait()
