"""Starts a gateway: takes its ports, loads the tokenizer, and serves until told to stop."""

import asyncio
import gc
import logging
from typing import Any

from aiohttp import web
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from kvrelay.checkpoint import open_checkpoint
from kvrelay.network import join_address, listen
from kvrelay.rpc import Health, grpc_server
from kvrelay.tasks import StopSignals, every_period, first_of, until
from kvrelay_gateway.cluster import Cluster
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.frontend import Frontend
from kvrelay_gateway.grpc_api import InferenceService
from kvrelay_gateway.http_api import HttpApi
from kvrelay_gateway.request import MAX_REQUEST_BYTES
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tokenizer import Tokenizer, keep_torch_out
from kvrelay_proto.v1 import inference_pb2, inference_pb2_grpc
from kvrelay_proto.v1.kv_pb2 import Fingerprint

log = logging.getLogger(__name__)

INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
FAREWELL_SECONDS = 1.0  # For callers to be told that their requests were cut short.


async def serve_gateway(settings: GatewaySettings) -> None:
    keep_torch_out()
    settings.worker_addresses()
    http_socket = listen(settings.host, settings.http_port, "--http-port")
    rpc, grpc_port = grpc_server(
        settings.host, settings.grpc_port, "--grpc-port", MAX_REQUEST_BYTES
    )
    checkpoint = open_checkpoint(settings.model, settings.revision, weights=False)
    fingerprint = Fingerprint(
        config=checkpoint.config_digest(), tokenizer=checkpoint.tokenizer_digest()
    )
    cluster = Cluster(settings, fingerprint)
    frontend = Frontend(settings, Tokenizer(checkpoint), cluster)

    inference: Any = InferenceService(frontend)
    inference_pb2_grpc.add_InferenceServicer_to_server(inference, rpc)
    readiness = Health(rpc, lambda: not cluster.trouble(), INFERENCE)
    cluster.on_change = readiness.refresh
    reflection.enable_server_reflection(
        [INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME], rpc
    )
    # Cancelling the handler of a client that left is what aborts its request.
    http = web.AppRunner(
        HttpApi(frontend).application(),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=FAREWELL_SECONDS,
    )

    gc.freeze()
    signals = StopSignals()
    await rpc.start()
    await http.setup()
    await web.SockSite(http, http_socket, backlog=2048).start()
    log.info(
        "serving %s on http://%s and gRPC %s",
        settings.model,
        join_address(settings.host, http_socket.getsockname()[1]),
        join_address(settings.host, grpc_port),
    )

    async def drain() -> None:
        await signals.drain.wait()
        log.info("draining %d requests", frontend.open_requests)
        cluster.draining = True
        readiness.refresh()
        finished = until(lambda: not frontend.open_requests)
        await first_of(finished, signals.hurry.wait(), asyncio.sleep(settings.drain_seconds))
        for request in list(cluster.dispatcher.requests.values()):
            request.end(ApiError(Problem.UNAVAILABLE, "the gateway shut down"))
        await asyncio.gather(rpc.stop(grace=FAREWELL_SECONDS), http.cleanup())

    await first_of(readiness.run(), cluster.run(), every_period(frontend.tick), drain())
