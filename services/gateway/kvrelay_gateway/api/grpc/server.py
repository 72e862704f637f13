"""The gRPC server's own limits."""

import socket

import grpc
import psutil

from kvrelay.runtime.rpc import grpc_server
from kvrelay.runtime.tls import PublicTls
from kvrelay_gateway.api.grpc.read_gate import WINDOW_BYTES
from kvrelay_gateway.settings import GatewaySettings

PING_TIMEOUT_SECONDS = 900  # A ping waits behind all that a slow reader has yet to receive.
UNSENT_BYTES = 128 << 10
TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # conda's Python lacks Linux's.


def public_server(
    settings: GatewaySettings, tls: PublicTls, most_connections: int, most_bytes: int
) -> tuple[grpc.aio.Server, int]:
    """Returns the server, which has not started, and its port."""
    options = {
        "grpc.max_receive_message_length": most_bytes,
        "grpc.max_allowed_incoming_connections": most_connections,
        "grpc.max_concurrent_streams": settings.max_requests + 64,  # So that an Abort gets in.
        "grpc.server_handshake_timeout_ms": int(1000 * settings.receive_seconds),
        # Otherwise the window grows, and gRPC buffers megabytes of each call that waits its turn.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": WINDOW_BYTES,
        # Pings find dead connections, and prompt some clients to report what they have read.
        "grpc.keepalive_time_ms": int(1000 * settings.slow_client_seconds / 4),
        "grpc.keepalive_timeout_ms": 1000 * PING_TIMEOUT_SECONDS,
        "grpc.http2.ping_timeout_ms": 1000 * PING_TIMEOUT_SECONDS,
        "grpc.http2.max_pings_without_data": 0,
    }
    if age := settings.max_connection_age_seconds:
        options["grpc.max_connection_age_ms"] = int(1000 * age)
    credentials = tls.for_grpc() if tls else None
    server, port = grpc_server(
        settings.host, settings.grpc_port, "--grpc-port", credentials, options
    )
    _limit_unsent_bytes(port)
    return server, port


def _limit_unsent_bytes(port: int) -> None:
    """Sets TCP_NOTSENT_LOWAT. By default the kernel buffers megabytes and frees them in bursts.

    A slow network would then look like a stopped reader. gRPC has no option for this, but
    connections inherit it from the listening socket.
    """
    for each in psutil.Process().net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port:
            with socket.fromfd(each.fd, each.family, each.type) as listening:
                listening.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES)
