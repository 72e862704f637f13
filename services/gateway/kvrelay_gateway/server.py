"""Starts a gateway: takes its ports, loads the tokenizer, and serves until told to stop."""

import gc
import logging
from typing import Any

from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay.checkpoint import open_checkpoint
from kvrelay.network import join_address, listen
from kvrelay.rpc import grpc_server
from kvrelay.tasks import first_of, stop_signal
from kvrelay_gateway.cluster import Cluster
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
    health_service = health.aio.HealthServicer()
    inference_pb2_grpc.add_InferenceServicer_to_server(inference, rpc)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, rpc)
    reflection.enable_server_reflection(
        [INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME], rpc
    )
    # Cancelling the handler of a client that left is what aborts its request.
    http = web.AppRunner(
        HttpApi(frontend).application(),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=0.1,
    )

    gc.freeze()
    stop = stop_signal()
    await _report_health(cluster, health_service)
    await rpc.start()
    await http.setup()
    await web.SockSite(http, http_socket, backlog=2048).start()
    log.info(
        "serving %s on http://%s and gRPC %s",
        settings.model,
        join_address(settings.host, http_socket.getsockname()[1]),
        join_address(settings.host, grpc_port),
    )

    async def follow_health() -> None:
        while await cluster.changed.wait():
            cluster.changed.clear()
            await _report_health(cluster, health_service)

    try:
        await first_of(cluster.run(), follow_health(), stop.wait())
    finally:
        await rpc.stop(grace=None)
        await http.cleanup()


async def _report_health(cluster: Cluster, service: Any) -> None:
    """gRPC health means what /ready means."""
    statuses = health_pb2.HealthCheckResponse
    for name in ("", INFERENCE):
        await service.set(name, statuses.NOT_SERVING if cluster.trouble() else statuses.SERVING)
