"""Starts a worker: binds its ports, loads its engine, and serves until it is told to stop."""

import asyncio
import gc
import logging
import os
import secrets
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kvrelay.cache.keys import digest
from kvrelay.cache.landmarks import Landmarks
from kvrelay.cache.leases import Leases
from kvrelay.cache.offload.disk import DiskStore
from kvrelay.cache.offload.store import HostStore, Store
from kvrelay.cache.offload.tiers import LowerTiers
from kvrelay.cache.proto import describe_groups
from kvrelay.cache.transfer.reader import KvReader
from kvrelay.cache.transfer.source import KvSource
from kvrelay.cache.writer import PoolWriter
from kvrelay.engine.engine import Engine
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.loader.source import DTYPE_NAMES
from kvrelay.runtime import protocol
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.fingerprint import fingerprint_of
from kvrelay.runtime.keepalive import PERIOD_SECONDS, periods_in
from kvrelay.runtime.network import join_address, listen
from kvrelay.runtime.rpc import Health, grpc_server
from kvrelay.runtime.tasks import StopSignals, every_period, first_of, until
from kvrelay.runtime.tls import cluster_tls
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.exposure import check_exposure
from kvrelay.worker.lifecycle import WorkerLifecycle
from kvrelay.worker.monitor import WorkerMetrics, start_monitor
from kvrelay.worker.record import AttemptRecord
from kvrelay.worker.role import Role
from kvrelay.worker.service import WorkerService
from kvrelay.worker.settings import DISK_GIB, WorkerSettings
from kvrelay.worker.status import StatusTaker
from kvrelay.worker.transports import check_lanes, open_transport
from kvrelay_proto.v1 import kv_pb2_grpc, worker_pb2_grpc
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

SHUTDOWN_GRACE_SECONDS = 1.0  # For the last events to reach the gateways.


async def serve_worker(
    settings: WorkerSettings,
    name: str,
    backend: str,
    make_roles: Callable[[Engine, WorkerContext], list[Role]],
) -> None:
    """`name` is the role to start in. `make_roles` gives that role, and then the other."""
    tls = cluster_tls(settings)
    check_exposure(settings)
    server, port = grpc_server(settings.host, settings.port, "--port", tls.server if tls else None)
    listen(settings.host, settings.metrics_port, "--metrics-port").close()
    boot_id = secrets.token_hex(8)
    transport = open_transport(settings, boot_id, backend)
    check_lanes(settings, transport)
    if tls and transport.name == "ucx":
        log.info("TLS does not cover KV that travels over UCX; --transport grpc encrypts it")
    disk = DiskStore(settings.kv_disk_dir, name) if settings.kv_disk_dir else None
    checkpoint = open_checkpoint(settings.model, settings.revision)
    fingerprint = fingerprint_of(checkpoint)
    try:
        engine = Engine(checkpoint, settings, backend)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"lower --kv-tokens or --chunk-tokens: {error}") from error
    # A worker that picks LongRoPE's factors per request must not pair with one that does not.
    fingerprint.weights = "both-" * bool(engine.runner.short_context) + engine.weights_digest

    runner, capacity, groups = engine.runner, engine.capacity, engine.capacity.groups
    leases = Leases(capacity.block_size)
    writer, lanes = PoolWriter(engine.context.cache, engine.wake), settings.require_lane or ()
    state = engine.profile.loader.state_floats
    reader = KvReader(engine.cache, groups, writer, fingerprint, transport, tls, lanes, state)
    # Bound only after loading, so that an earlier probe is refused instead of left waiting.
    monitor_socket = listen(settings.host, settings.metrics_port, "--metrics-port")
    dtypes = (engine.weights_dtype, DTYPE_NAMES[runner.cache.layout.dtype])
    info = pb.WorkerInfo(
        id=settings.worker_id or f"{name}-{socket.gethostname()}-{port}",
        boot_id=boot_id,
        protocol=protocol.OURS,
        pid=os.getpid(),
        fingerprint=fingerprint,
        numerics_id="/".join((runner.numerics, *dtypes)),
        kernels=backend,
        transport=transport.name,
        vocabulary=runner.vocabulary,
        max_context=capacity.max_context,
        short_context=runner.short_context,
        max_sequences=capacity.max_sequences,
        block_size=capacity.block_size,
        kv_blocks_total=capacity.blocks,
        cache_groups=describe_groups(groups, state),
        state_blocks=capacity.state_blocks,
        chunk_tokens=capacity.chunk_tokens,
        metrics_port=monitor_socket.getsockname()[1],
        device=str(runner.kernels.device),
        tensor_parallel=settings.tensor_parallel,
        target_gap_seconds=settings.target_gap_ms / 1000,
        model=settings.model,
        adapter=settings.lora or "",
        speculation="model" if settings.draft_model else settings.speculate or "",
    )
    if not settings.no_prefix_cache:
        model = engine.weights_digest, fingerprint.config, fingerprint.tokenizer, info.numerics_id
        layout = info.block_size, *(each.state_floats or each.window for each in info.cache_groups)
        info.cache_space = digest(*(str(part).encode() for part in (*model, *layout)))
    engine.context.cache.pool.watchers.append(landmarks := Landmarks())
    gibs: dict[Store, float] = {HostStore(): settings.kv_host_gib} if settings.kv_host_gib else {}
    if disk:
        disk.label(info.cache_space)
        gibs[disk] = DISK_GIB if settings.kv_disk_gib is None else settings.kv_disk_gib
    lower = LowerTiers(engine, landmarks, gibs)
    cache_parts = leases, landmarks, reader.start_pull, lower
    context = WorkerContext(info, engine.context, *cache_parts, engine.wake, settings.max_waiting)
    role, other_role = make_roles(engine, context)
    info.role = role.kind
    periods = periods_in(settings.stall_seconds), periods_in(settings.drain_seconds)
    lifecycle = WorkerLifecycle(role, other_role, runner.kernels.progress, engine.is_busy, *periods)

    status = StatusTaker(engine, lifecycle, reader, lower)
    metrics = WorkerMetrics(info, status)
    for each in (role, other_role):
        each.new_record = partial(AttemptRecord, metrics, lambda: engine.step_ns)

    worker_service: Any = WorkerService(lifecycle, info, status)
    source_service: Any = KvSource(
        engine.cache, groups, leases, fingerprint, boot_id, transport, state
    )
    worker_pb2_grpc.add_WorkerServicer_to_server(worker_service, server)
    kv_pb2_grpc.add_KvSourceServicer_to_server(source_service, server)
    health = Health(server, lambda: lifecycle.role.state == pb.Condition.STATE_READY)

    def on_change() -> None:
        source_service.offer.generation = info.generation
        status.note_state()
        health.refresh()

    lifecycle.on_change = on_change

    gc.freeze()  # Otherwise each full collection scans torch and transformers, and delays a token.
    gc.enable()
    signals = StopSignals()
    await server.start()
    await start_monitor(monitor_socket, metrics, lambda: lifecycle.role.state)
    log.info(
        "ready on %s: %s kernels, %s weights, %s KV for %d tokens, over %s",
        *(join_address(settings.host, port), backend, *dtypes),
        *(capacity.tokens, transport.name),
    )

    async def drain() -> None:
        await signals.drain.wait()
        lifecycle.shutting_down = True
        lifecycle.cordon()
        longest = max(settings.drain_seconds, settings.max_drain_seconds)
        await first_of(_stays_idle(lifecycle), signals.hurry.wait(), asyncio.sleep(longest))
        lifecycle.hand_over()
        worker_service.close()
        await lower.flush()
        await server.stop(grace=SHUTDOWN_GRACE_SECONDS)

    try:
        ticks = every_period(lifecycle.tick, reader.tick)
        steps = engine.run(lambda: lifecycle.role.scheduler, lifecycle.publish)
        await first_of(steps, ticks, health.run(), drain())
    finally:
        await server.stop(grace=None)


async def _stays_idle(lifecycle: WorkerLifecycle) -> None:
    """Returns once there is no attempt, and none has arrived one period later either."""
    while True:
        await until(lambda: not lifecycle.role.attempts)
        await asyncio.sleep(PERIOD_SECONDS)
        if not lifecycle.role.attempts:
            return
