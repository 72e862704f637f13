"""Starts a gateway: takes its ports, loads the tokenizer, and serves until told to stop."""

import asyncio
import gc
import logging
import sys
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.fingerprint import fingerprint_of
from kvrelay.runtime.network import allow_sockets, is_loopback, join_address, listen
from kvrelay.runtime.reloading import Reloaded
from kvrelay.runtime.rpc import Health
from kvrelay.runtime.tasks import StopSignals, every_period, first_of, until
from kvrelay.runtime.tls import PublicTls
from kvrelay.runtime.without_torch import keep_torch_out
from kvrelay_gateway.api import timeline
from kvrelay_gateway.api.frontend import Frontend, most_request_bytes
from kvrelay_gateway.api.grpc.inference import INFERENCE, InferenceService
from kvrelay_gateway.api.grpc.kserve import KSERVE, KserveService
from kvrelay_gateway.api.grpc.middleware import GrpcMiddleware
from kvrelay_gateway.api.grpc.server import public_server
from kvrelay_gateway.api.grpc.standard import standard_services
from kvrelay_gateway.api.http.admin import AdminRoutes
from kvrelay_gateway.api.http.connections import IDLE_SECONDS, Connections
from kvrelay_gateway.api.http.middleware import HttpMiddleware
from kvrelay_gateway.api.http.routes import Routes
from kvrelay_gateway.cluster.cluster import Cluster
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tenants.keys import ApiKeys, check_exposure

log = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 1.0  # For callers to be told that their requests were cut short.
SWITCH_SECONDS = 0.0005  # The event loop waits this long for the GIL while a thread reads input.
SPARE_FILES = 512  # For workers, copies of adapters, and connections that are being refused.


async def serve_gateway(settings: GatewaySettings) -> None:
    keep_torch_out()
    sys.setswitchinterval(SWITCH_SECONDS)
    settings.worker_addresses()
    check_exposure(settings)
    keys, tls = ApiKeys(settings), PublicTls(settings.tls_cert, settings.tls_key)
    app = HttpMiddleware(keys, settings.allowed_origins).application()
    most_connections = _most_connections(settings)
    http_socket = listen(settings.host, settings.http_port, "--http-port")
    listen(settings.host, settings.grpc_port, "--grpc-port").close()  # Before any download.
    if keys and not (tls or settings.trusted_network or is_loopback(settings.host)):
        log.warning("with no TLS on %s, keys are not encrypted: see --tls-cert", settings.host)
    checkpoint = open_checkpoint(settings.model, settings.revision)
    rpc, grpc_port = public_server(settings, tls, most_connections, most_request_bytes(checkpoint))
    cluster = Cluster(settings, fingerprint_of(checkpoint))
    frontend = Frontend(settings, checkpoint, cluster)

    grpc_calls = GrpcMiddleware(keys, settings, frontend.input_pool)
    grpc_calls.add(rpc, INFERENCE, InferenceService(frontend).methods)
    grpc_calls.add(rpc, KSERVE, KserveService(frontend).methods)
    readiness = Health(lambda: not cluster.readiness_error(), INFERENCE)
    cluster.on_change = readiness.refresh
    for service, methods in standard_services(readiness, [INFERENCE]).items():
        grpc_calls.add(rpc, service, methods)
    files: list[Reloaded[Any]] = [
        keys.files,
        tls.files,
        *([cluster.tls.files] if cluster.tls else []),
    ]
    admin = AdminRoutes(frontend, lambda: [each.error for each in files if each.error])
    Routes(frontend).add_to(app, admin)

    async def close_if_leaving(request: web.Request, response: web.StreamResponse) -> None:
        if cluster.leaving:
            response.force_close()
            response.headers["Connection"] = "close"

    app.on_response_prepare.append(close_if_leaving)
    if settings.no_request_log:
        timeline.log.setLevel(logging.WARNING)
    http = web.AppRunner(
        app,
        handler_cancellation=True,  # Cancelling a departed client's handler aborts its request.
        access_log=None,
        auto_decompress=False,  # It would also inflate the bodies of refused requests.
        read_bufsize=16 << 10,  # What it buffers is outside the limit on waiting requests.
        keepalive_timeout=IDLE_SECONDS,
        shutdown_timeout=SHUTDOWN_SECONDS,
    )
    # aiohttp logs a request that it cannot parse with its bytes, where a key or a prompt may be.
    logging.getLogger("aiohttp.server").addFilter(_is_not_about_a_bad_request)

    gc.freeze()
    gc.enable()
    signals = StopSignals().listen()
    await rpc.start()
    await http.setup()
    assert http.server
    connections = Connections(http.server, most_connections, settings)
    listener = await asyncio.get_running_loop().create_server(
        connections,
        sock=http_socket,
        backlog=2048,
        ssl=tls.for_http() if tls else None,
        ssl_handshake_timeout=settings.receive_seconds if tls else None,
    )
    log.info(
        "serving %s on %s://%s and gRPC %s",
        frontend.model_names[0],
        "https" if tls else "http",
        join_address(settings.host, http_socket.getsockname()[1]),
        join_address(settings.host, grpc_port),
    )

    async def drain() -> None:
        await signals.drain.wait()
        cluster.leaving = True
        readiness.refresh()
        await first_of(asyncio.sleep(settings.pre_stop_seconds), signals.hurry.wait())
        log.info("draining %d requests", frontend.open_requests)
        cluster.draining = True
        cluster.dispatcher.pacer.give_up_seat()
        # Callers that hold a connection must take their next request elsewhere.
        connections.close_idle()
        going_away = asyncio.create_task(rpc.stop(settings.drain_seconds + SHUTDOWN_SECONDS))
        finished = until(
            lambda: (
                not (frontend.open_requests or connections.is_sending() or grpc_calls.is_sending())
            )
        )
        await first_of(finished, signals.hurry.wait(), asyncio.sleep(settings.drain_seconds))
        for answer in frontend.answers.values():
            answer.fail(ApiError(Problem.UNAVAILABLE, "the gateway shut down"))
        listener.close()
        await asyncio.gather(asyncio.wait([going_away], timeout=SHUTDOWN_SECONDS), http.cleanup())

    await first_of(readiness.run(), cluster.run(), every_period(frontend.tick), drain())


def _most_connections(settings: GatewaySettings) -> int:
    files = allow_sockets(2 * settings.max_connections + SPARE_FILES)
    most = max((files - SPARE_FILES) // 2, min(settings.max_connections, files // 4))
    if most < settings.max_connections:
        log.info("ulimit -n is %d, so each API takes only %d connections", files, most)
    return most


def _is_not_about_a_bad_request(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
