"""Starts a prefill or decode worker: loads its engine, and puts its parts together."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch

from kvrelay.cache.keys import digest
from kvrelay.cache.landmarks import Landmarks
from kvrelay.cache.leases import Leases
from kvrelay.cache.offload.disk import DiskStore
from kvrelay.cache.offload.store import HostStore, Store
from kvrelay.cache.offload.tiers import LowerTiers
from kvrelay.cache.proto import describe_capacity
from kvrelay.cache.transfer.fetcher import Fetcher
from kvrelay.cache.transfer.reader import Destination, KvReader
from kvrelay.cache.transfer.source import KvSource
from kvrelay.cache.transfer.worker_pool import WorkerPool
from kvrelay.cache.writer import PoolWriter
from kvrelay.distributed.leader import Leader
from kvrelay.engine.engine import Engine
from kvrelay.engine.staging import Stager
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.loader.source import DTYPE_NAMES
from kvrelay.runtime import host
from kvrelay.runtime.expiring import drop_all_expired
from kvrelay.runtime.fingerprint import fingerprint_of
from kvrelay.runtime.tasks import every_period, first_of
from kvrelay.runtime.weights_root import check_root
from kvrelay.vision.embedder import Embedder
from kvrelay.worker.adapters import AdapterCache
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.embeddings import EmbeddingSources
from kvrelay.worker.follower import serve_follower
from kvrelay.worker.leading import StuckWatch, describe_ranks
from kvrelay.worker.pools import whole_pool
from kvrelay.worker.process import WorkerProcess
from kvrelay.worker.role import Role
from kvrelay.worker.settings import DISK_GIB, WorkerSettings
from kvrelay.worker.status import StatusTaker
from kvrelay.worker.weights import WeightsUpdater
from kvrelay_proto.v1 import worker_pb2 as pb


async def serve_worker(
    settings: WorkerSettings,
    name: str,
    backend: str,
    make_roles: Callable[[Engine, WorkerContext], list[Role]],
) -> None:
    """`name` is the role to start in. `make_roles` gives that role, and then the other."""
    if settings.node_rank:
        await serve_follower(settings, name, backend)
        return
    check_root(settings.weights_root)
    process = WorkerProcess(settings, name, backend)
    leader = Leader(settings, process.signals) if settings.ranks > 1 else None
    disk = DiskStore(settings.kv_disk_dir, name) if settings.kv_disk_dir else None
    checkpoint = open_checkpoint(settings.model, settings.revision)
    process.info.fingerprint.CopyFrom(fingerprint_of(checkpoint))
    with leader or nullcontext():
        others = await leader.gather(name, backend, checkpoint) if leader else None
        engine = Engine(checkpoint, settings, backend, others, leader.send if leader else None)
        pool, fetcher, _server = await whole_pool(engine, settings, process, leader, others)
        stager = Stager(engine.profile, settings, engine.runner, others)
        await _serve(process, settings, engine, stager, pool, fetcher, disk, leader, make_roles)
        if leader:  # A thread may be in a call to another rank, which is about to be ended.
            await asyncio.get_running_loop().shutdown_default_executor()


async def _serve(
    process: WorkerProcess,
    settings: WorkerSettings,
    engine: Engine,
    stager: Stager,
    pool: WorkerPool,
    fetcher: Fetcher,
    disk: DiskStore | None,
    leader: Leader | None,
    make_roles: Callable[[Engine, WorkerContext], list[Role]],
) -> None:
    info, runner, capacity = process.info, engine.runner, engine.capacity
    if tower := engine.profile.loader.tower:
        process.describe_tower(tower, runner.kernels)
    dtypes = engine.weights_dtype, DTYPE_NAMES[runner.cache.layout.dtype]
    _describe_engine(info, engine, settings, "/".join((runner.numerics, *dtypes)))

    info.block_bytes = pool.layout.block_bytes
    leases, fingerprint = Leases(capacity.block_size), info.fingerprint
    writer = PoolWriter(engine.context.cache, engine.wake)
    reader = KvReader(Destination(pool, writer, fingerprint), fetcher, process.tls)
    engine.context.cache.pool.watchers.append(landmarks := Landmarks())
    gibs: dict[Store, float] = {HostStore(): settings.kv_host_gib} if settings.kv_host_gib else {}
    if disk:
        disk.label(info.cache_space)
        gibs[disk] = DISK_GIB if settings.kv_disk_gib is None else settings.kv_disk_gib
    lower, media = LowerTiers(engine, pool, landmarks, gibs), None
    if tower:
        embedder = Embedder(tower, runner.kernels, engine.between_steps)
        cache_bytes = 0 if settings.no_prefix_cache else int(settings.media_cache_gib * 2**30)
        media = EmbeddingSources(tower, embedder, reader, cache_bytes)
    cache_parts = leases, landmarks, reader.start_pull, lower
    adapters = AdapterCache(engine, runner.adapters, landmarks, leader) if runner.adapters else None
    context = WorkerContext(
        info, engine.context, *cache_parts, engine.wake, settings.max_waiting, media, adapters
    )
    role, other_role = make_roles(engine, context)

    def progress() -> int:
        return runner.kernels.progress() + (leader.progress() if leader else 0)

    lifecycle = process.lifecycle(role, other_role, runner.kernels, progress, engine.is_busy)
    if adapters:
        adapters.in_use = lambda: lifecycle.role.scheduler.adapters_in_use()
    describe = partial(_describe_weights, info, engine, settings)
    updater = WeightsUpdater(engine, stager, lifecycle, process.exchange, leader, describe)
    process.stage_weights = updater.stage
    status = StatusTaker(engine, lifecycle, reader, lower, leader, adapters, updater)
    process.on_change, process.before_exit = status.note_state, lower.flush
    ticks = [reader.tick, updater.tick, drop_all_expired]
    if leader:
        describe_ranks(info, engine, leader, settings.ranks_per_node)
        ticks.append(StuckWatch(leader, lifecycle, engine).tick)
        measure = partial(leader.measure_links, runner.kernels.device)
        process.measure_links = lambda into: engine.between_steps(measure(into))
    source = KvSource(pool, leases, fingerprint, info.boot_id)

    async def work() -> None:
        steps = engine.run(lambda: lifecycle.role.scheduler, lifecycle.publish)
        await first_of(steps, updater.run(), every_period(*ticks))

    holdings = f"{dtypes[0]} weights, {dtypes[1]} KV for {capacity.tokens} tokens"
    await process.serve(lifecycle, status, source, lambda: engine.step_ns, holdings, work)


def _describe_engine(
    info: pb.WorkerInfo, engine: Engine, settings: WorkerSettings, numerics_id: str
) -> None:
    runner = engine.runner
    described = pb.WorkerInfo(
        numerics_id=numerics_id,
        hardware=_hardware(engine, settings),
        vocabulary=runner.vocabulary,
        short_context=runner.short_context,
        target_gap_seconds=settings.target_gap_ms / 1000,
        adapter=settings.lora or "",
        adapter_parameters=engine.profile.adapter_parameters,
        experts_per_token=engine.profile.loader.experts_per_token,
        speculation="model" if settings.draft_model else settings.speculate or "",
    )
    info.MergeFrom(described)
    info.MergeFrom(describe_capacity(engine.capacity, engine.profile.loader.state_floats))
    _describe_weights(info, engine, settings)


def _hardware(engine: Engine, settings: WorkerSettings) -> str:
    if (device := engine.runner.kernels.device).type == "cuda":
        return f"{settings.ranks} x {torch.cuda.get_device_name(device)}"
    return f"{settings.ranks * engine.cores.own} x {host.processor_name()} core"


def _describe_weights(info: pb.WorkerInfo, engine: Engine, settings: WorkerSettings) -> None:
    fingerprint = info.fingerprint
    # A worker that picks LongRoPE's factors per request must not pair with one that does not.
    fingerprint.weights = "both-" * bool(engine.runner.short_context) + engine.weights_digest
    if not settings.no_prefix_cache:
        weights = engine.weights_digest + fingerprint.tower
        model = weights, fingerprint.config, fingerprint.tokenizer, info.numerics_id
        groups = info.cache_groups
        layout = [info.block_size, *(each.state_floats or each.window for each in groups)]
        layout += [each.takes_turns for each in groups if each.takes_turns]
        info.cache_space = digest(*(str(part).encode() for part in (*model, *layout)))
