"""Starts a worker: takes its port, loads its engine, and serves one role until told to stop."""

import asyncio
import gc
import logging
import os
import secrets
import socket
from functools import partial
from typing import Any

import torch

from kvrelay import protocol
from kvrelay.checkpoint import open_checkpoint
from kvrelay.engine.engine import Engine
from kvrelay.engine.weights.source import DTYPE_NAMES
from kvrelay.errors import StartupError
from kvrelay.fingerprint import fingerprint_of
from kvrelay.keepalive import PERIOD_SECONDS, periods_in
from kvrelay.kv.keys import digest
from kvrelay.kv.landmarks import Landmarks
from kvrelay.kv.leases import Leases
from kvrelay.network import join_address, listen
from kvrelay.offload.disk import DiskStore
from kvrelay.offload.tiers import LowerTiers
from kvrelay.rpc import Health, grpc_server
from kvrelay.tasks import StopSignals, every_period, first_of, until
from kvrelay.tls import cluster_tls
from kvrelay.transfer.reader import KvReader
from kvrelay.transfer.source import KvSource
from kvrelay.worker.equipment import Equipment
from kvrelay.worker.exposure import check_exposure
from kvrelay.worker.monitor import WorkerMetrics, start_monitor
from kvrelay.worker.names import role_name
from kvrelay.worker.record import AttemptRecord
from kvrelay.worker.role import Role
from kvrelay.worker.service import WorkerService
from kvrelay.worker.settings import DISK_GIB, WorkerSettings
from kvrelay.worker.status import StatusTaker
from kvrelay.worker.transports import check_lanes, open_transport
from kvrelay.worker.upkeep import Upkeep
from kvrelay_proto.v1 import kv_pb2_grpc, worker_pb2_grpc
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

FAREWELL_SECONDS = 1.0  # For the last events to reach the gateways.


async def serve_worker(
    settings: WorkerSettings, role_type: type[Role], other_role: type[Role], tier: str
) -> None:
    tls = cluster_tls(settings)
    check_exposure(settings)
    server, port = grpc_server(settings.host, settings.port, "--port", tls.server if tls else None)
    listen(settings.host, settings.metrics_port, "--metrics-port").close()
    boot_id = secrets.token_hex(8)
    transport = open_transport(settings, boot_id, tier)
    check_lanes(settings, transport)
    if tls and transport.name == "ucx":
        log.info("TLS does not cover KV that travels over UCX; --transport grpc encrypts it")
    name = role_name(role_type.kind)
    disk = DiskStore(settings.kv_disk_dir, name) if settings.kv_disk_dir else None
    checkpoint = open_checkpoint(settings.model, settings.revision)
    fingerprint = fingerprint_of(checkpoint)
    try:
        engine = Engine(checkpoint, settings, tier)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"lower --kv-tokens or --chunk-tokens: {error}") from error
    # A worker that chooses between LongRoPE's factors must not pair with one that does not.
    fingerprint.weights = "both-" * bool(engine.runner.short_context) + engine.weights_digest

    scheduler, runner, capacity = engine.scheduler, engine.runner, engine.scheduler.capacity
    leases = Leases(capacity.block_size)
    reader = KvReader(engine.cache, fingerprint, transport, tls, settings.require_lane or ())
    # Only now, so that a probe of a worker that is still loading is refused, not kept waiting.
    monitor_socket = listen(settings.host, settings.metrics_port, "--metrics-port")
    dtypes = (engine.weights_dtype, DTYPE_NAMES[runner.cache.layout.dtype])
    info = pb.WorkerInfo(
        id=settings.worker_id or f"{name}-{socket.gethostname()}-{port}",
        boot_id=boot_id,
        protocol=protocol.OURS,
        role=role_type.kind,
        pid=os.getpid(),
        fingerprint=fingerprint,
        numerics_id="/".join((runner.numerics, *dtypes)),
        kernels=tier,
        transport=transport.name,
        vocabulary=runner.vocabulary,
        max_context=capacity.max_context,
        short_context=runner.short_context,
        max_sequences=capacity.max_sequences,
        block_size=capacity.block_size,
        kv_blocks_total=capacity.blocks,
        metrics_port=monitor_socket.getsockname()[1],
        device=str(runner.kernels.device),
        tensor_parallel=settings.tensor_parallel,
        target_gap_seconds=settings.target_gap_ms / 1000,
        model=settings.model,
        adapter=settings.lora or "",
        speculation="model" if settings.draft_model else settings.speculate or "",
    )
    if not settings.no_prefix_cache:
        model = engine.weights_digest, fingerprint.config, fingerprint.tokenizer
        info.cache_space = digest(
            *map(str.encode, (*model, info.numerics_id, str(info.block_size)))
        )
    if disk:
        disk.label(info.cache_space)
    landmarks = Landmarks()
    disk_gib = DISK_GIB if settings.kv_disk_gib is None else settings.kv_disk_gib
    lower = LowerTiers(engine, landmarks, settings.kv_host_gib, disk, disk_gib)
    role = role_type(
        Equipment(
            info,
            scheduler,
            leases,
            landmarks,
            reader.start_pull,
            lower.start_load,
            engine.wake,
            settings.max_waiting,
            lower.is_writing,
        )
    )
    upkeep = Upkeep(
        role,
        other_role,
        runner.kernels.progress,
        periods_in(settings.stall_seconds),
        periods_in(settings.drain_seconds),
    )

    status = StatusTaker(engine, upkeep, reader, lower)
    metrics = WorkerMetrics(info, status)
    role.new_record = partial(AttemptRecord, metrics, lambda: engine.step_ns)

    worker_service: Any = WorkerService(upkeep, info, status)
    source_service: Any = KvSource(engine.cache, leases, fingerprint, boot_id, transport)
    worker_pb2_grpc.add_WorkerServicer_to_server(worker_service, server)
    kv_pb2_grpc.add_KvSourceServicer_to_server(source_service, server)
    health = Health(server, lambda: upkeep.role.state == pb.Condition.STATE_READY)

    def on_change() -> None:
        source_service.enter_generation(info.generation)
        status.note_state()
        health.refresh()

    upkeep.on_change = on_change

    gc.freeze()  # Or each full collection would walk torch and transformers between two tokens.
    gc.enable()
    signals = StopSignals()
    await server.start()
    await start_monitor(monitor_socket, metrics, lambda: upkeep.role.state)
    log.info(
        "ready on %s: %s kernels, %s weights, %s KV for %d tokens, over %s",
        *(join_address(settings.host, port), tier, *dtypes),
        *(capacity.blocks * capacity.block_size, transport.name),
    )

    async def drain() -> None:
        await signals.drain.wait()
        upkeep.shutting_down = True
        upkeep.cordon()
        longest = max(settings.drain_seconds, settings.max_drain_seconds)
        await first_of(_stays_idle(upkeep), signals.hurry.wait(), asyncio.sleep(longest))
        upkeep.hand_over()
        worker_service.close()
        await lower.flush()
        await server.stop(grace=FAREWELL_SECONDS)

    try:
        ticks = every_period(upkeep.tick, reader.tick)
        await first_of(engine.run(upkeep.publish), ticks, health.run(), drain())
    finally:
        await server.stop(grace=None)


async def _stays_idle(upkeep: Upkeep) -> None:
    """Returns once there is no attempt, and none that was already on its way has come."""
    while True:
        await until(lambda: not upkeep.role.attempts)
        await asyncio.sleep(PERIOD_SECONDS)
        if not upkeep.role.attempts:
            return
