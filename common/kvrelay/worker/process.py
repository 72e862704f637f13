"""A worker's process, whatever its role: binds its ports, and serves until it is drained."""

import asyncio
import gc
import logging
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from grpc_health.v1 import health_pb2_grpc

from kvrelay.cache.transfer.source import KvSource
from kvrelay.loader.tower import TowerLoader
from kvrelay.runtime import protocol
from kvrelay.runtime.keepalive import PERIOD_SECONDS, periods_in
from kvrelay.runtime.network import join_address, listen
from kvrelay.runtime.rpc import Health, grpc_server
from kvrelay.runtime.tasks import StopSignals, every_period, first_of, until
from kvrelay.runtime.tls import cluster_tls
from kvrelay.worker.exchange import Exchange
from kvrelay.worker.exposure import check_exposure
from kvrelay.worker.lifecycle import WorkerLifecycle
from kvrelay.worker.monitor import WorkerMetrics, start_monitor
from kvrelay.worker.record import AttemptRecord
from kvrelay.worker.role import Role
from kvrelay.worker.service import WorkerService
from kvrelay.worker.settings import ServingSettings
from kvrelay.worker.transports import check_lanes, open_transport
from kvrelay_kernels.ops import Kernels
from kvrelay_proto.v1 import kv_pb2_grpc, worker_pb2_grpc
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

SHUTDOWN_GRACE_SECONDS = 1.0  # For the last events to reach the gateways.


class WorkerProcess:
    def __init__(self, settings: ServingSettings, name: str, backend: str) -> None:
        """Make it before loading anything, so that a port that is taken is reported at once."""
        self._settings, self.tls = settings, cluster_tls(settings)
        check_exposure(settings)
        credentials = self.tls.server if self.tls else None
        self._server, self._port = grpc_server(settings.host, settings.port, "--port", credentials)
        listen(settings.host, settings.metrics_port, "--metrics-port").close()
        boot_id = secrets.token_hex(8)
        self.transport = open_transport(settings, boot_id, backend)
        check_lanes(settings, self.transport)
        if self.tls and self.transport.name == "ucx":
            log.info("TLS does not cover KV that travels over UCX; --transport grpc encrypts it")
        self.info = pb.WorkerInfo(
            id=settings.worker_id or f"{name}-{socket.gethostname()}-{self._port}",
            boot_id=boot_id,
            pool=settings.pool or "",
            protocol=protocol.OURS,
            pid=os.getpid(),
            kernels=backend,
            transport=self.transport.name,
            tensor_parallel=1,
            model=settings.model,
            started_with=f"{os.path.normpath(settings.model)}@{settings.revision or 'main'}",
        )
        """Its role adds the rest."""
        self.signals, self.exchange = StopSignals(), Exchange()
        self.stage_weights: Callable[[str], Awaitable[str]] | None = None
        self.measure_links: Callable[[pb.MeasureLinksResponse], Awaitable[None]] | None = None
        self.on_change: Callable[[], None] = lambda: None
        self.before_exit: Callable[[], Awaitable[None]] = partial(asyncio.sleep, 0)

    def describe_tower(self, loader: TowerLoader, kernels: Kernels) -> None:
        self.info.fingerprint.tower = loader.digest()
        vision = self.info.vision
        vision.numerics_id, vision.bidirectional = (
            loader.numerics_id(kernels),
            loader.tower.spec.bidirectional,
        )
        vision.max_image_tokens, vision.max_tile_tokens = (
            self._settings.max_image_tokens,
            loader.largest_tile,
        )

    def lifecycle(
        self,
        role: Role,
        other_role: Role,
        kernels: Kernels,
        progress: Callable[[], int],
        is_busy: Callable[[], bool],
    ) -> WorkerLifecycle:
        self.info.role, self.info.device = role.kind, str(kernels.device)
        periods = periods_in(self._settings.stall_seconds), periods_in(self._settings.drain_seconds)
        return WorkerLifecycle(role, other_role, progress, is_busy, *periods)

    async def serve(
        self,
        lifecycle: WorkerLifecycle,
        status: Callable[[], pb.WorkerStatus],
        source: KvSource,
        latest_step: Callable[[], tuple[int, int]],
        holdings: str,
        work: Callable[[], Awaitable[None]],
    ) -> None:
        """`holdings` is for the log. `work` runs for as long as the worker serves."""
        settings, server, info = self._settings, self._server, self.info
        # Bound only after loading, so that an earlier probe is refused instead of left waiting.
        monitor_socket = listen(settings.host, settings.metrics_port, "--metrics-port")
        info.metrics_port = monitor_socket.getsockname()[1]
        metrics = WorkerMetrics(info, status)
        metrics.watch_file_errors(lambda: bool(self.tls and self.tls.files.error))
        for each in (lifecycle.role, lifecycle.other_role):
            each.new_record = partial(AttemptRecord, metrics, latest_step)
        worker_service: Any = WorkerService(
            lifecycle, info, status, self.exchange, self.stage_weights, self.measure_links
        )
        source_service: Any = source
        worker_pb2_grpc.add_WorkerServicer_to_server(worker_service, server)
        kv_pb2_grpc.add_KvSourceServicer_to_server(source_service, server)
        health = Health(lambda: lifecycle.role.state == pb.Condition.STATE_READY)
        health_pb2_grpc.add_HealthServicer_to_server(health.servicer, server)

        def on_change() -> None:
            source.offer.generation = info.generation
            source.offer.fingerprint.CopyFrom(info.fingerprint)
            self.on_change()
            health.refresh()

        lifecycle.on_change = on_change

        gc.freeze()  # Otherwise each full collection scans torch's objects, and delays a token.
        gc.enable()
        signals = self.signals.listen()
        await server.start()
        await start_monitor(monitor_socket, metrics, lambda: lifecycle.role.state)
        address = join_address(settings.host, self._port)
        log.info(
            "ready on %s: %s kernels, %s, over %s", address, info.kernels, holdings, info.transport
        )

        async def drain() -> None:
            await signals.drain.wait()
            lifecycle.shutting_down = True
            lifecycle.cordon()
            longest = max(settings.drain_seconds, settings.max_drain_seconds)
            await first_of(_stays_idle(lifecycle), signals.hurry.wait(), asyncio.sleep(longest))
            lifecycle.hand_over()
            worker_service.close()
            await self.before_exit()
            await server.stop(grace=SHUTDOWN_GRACE_SECONDS)

        try:
            await first_of(work(), every_period(lifecycle.tick), health.run(), drain())
        finally:
            worker_service.close()  # After a failure too, the gateways get its last tokens.
            await server.stop(grace=SHUTDOWN_GRACE_SECONDS)


async def _stays_idle(lifecycle: WorkerLifecycle) -> None:
    """Returns once it is idle, and still is one period later."""
    while True:
        await until(lambda: lifecycle.is_idle)
        await asyncio.sleep(PERIOD_SECONDS)
        if lifecycle.is_idle:
            return
