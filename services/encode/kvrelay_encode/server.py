"""Starts an encode worker: loads the vision tower alone, and makes a pool for embeddings."""

import asyncio
from typing import NoReturn

from kvrelay.cache.landmarks import Landmarks
from kvrelay.cache.leases import Leases
from kvrelay.cache.manager import CacheManager
from kvrelay.cache.specs import Capacity
from kvrelay.cache.transfer.embeddings import BLOCK_TOKENS, EmbeddingBlocks
from kvrelay.cache.transfer.rank_pool import LocalRankPool
from kvrelay.cache.transfer.source import KvSource
from kvrelay.cache.transfer.worker_pool import WorkerPool
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.loader.tower import tower_loader
from kvrelay.media.format import FAMILIES
from kvrelay.media.limits import MAX_MEDIUM_TOKENS
from kvrelay.planning.costs import StepSums, Terms
from kvrelay.planning.proto import describe_sums
from kvrelay.runtime import host
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.fingerprint import fingerprint_of
from kvrelay.scheduler.scheduler import SchedulerContext
from kvrelay.vision.embedder import Embedder
from kvrelay.worker.context import NoOffload, WorkerContext
from kvrelay.worker.embeddings import EmbeddingSources
from kvrelay.worker.process import WorkerProcess
from kvrelay.worker.settings import ServingSettings
from kvrelay_encode.role import EncodeRole
from kvrelay_encode.tower_thread import TowerThread
from kvrelay_proto.v1 import worker_pb2 as pb

MEDIA_AT_ONCE = 32  # So many may have their files here. The others wait in the queue.


def _no_pull(pull: object, done: object) -> NoReturn:
    raise NotImplementedError("an encode worker pulls from no one")


async def serve_encode(settings: ServingSettings, backend: str) -> None:
    process = WorkerProcess(settings, "encode", backend)
    checkpoint, info = open_checkpoint(settings.model, settings.revision), process.info
    if not (loader := tower_loader(checkpoint, settings)):
        raise StartupError(
            f"an encode worker needs a vision tower, but {settings.model} is served as text alone: "
            f"images need one of {', '.join(FAMILIES)}, and --max-image-tokens above 0"
        )
    tower = TowerThread(loader, settings, backend)
    embedder = Embedder(loader, tower.kernels, tower.compute)
    await embedder.warm_up()
    host.return_freed_memory()

    width = loader.tower.spec.width
    tokens = max(int(settings.media_cache_gib * 2**30) // (4 * width), MAX_MEDIUM_TOKENS)
    blocks = EmbeddingBlocks(width, tokens)
    share, pool = blocks.shard
    capacity = Capacity(pool.block_count, BLOCK_TOKENS, MAX_MEDIUM_TOKENS, MEDIA_AT_ONCE, 1)
    info.fingerprint.CopyFrom(fingerprint_of(checkpoint))
    process.describe_tower(loader, tower.kernels)
    info.protocol.oldest = 2  # An older gateway would take it for a worker with no room.
    info.numerics_id, info.block_size, info.kv_blocks_total = (
        info.vision.numerics_id,
        BLOCK_TOKENS,
        capacity.blocks,
    )

    changed, leases = asyncio.Event(), Leases(BLOCK_TOKENS)
    context = WorkerContext(
        info,
        SchedulerContext(CacheManager(capacity)),
        leases,
        Landmarks(),
        _no_pull,
        NoOffload(),
        changed.set,
        settings.max_waiting,
        EmbeddingSources(loader, embedder, None, 0),
    )
    role = EncodeRole(context, blocks.store)
    lifecycle = process.lifecycle(role, role, tower.kernels, tower.kernels.progress, tower.is_busy)

    def status() -> pb.WorkerStatus:
        steps = StepSums(prompts=embedder.media_encoded)
        steps.add_step(Terms(), tower.busy_seconds)
        return role.status(
            steps=describe_sums(steps),
            media_encoded=embedder.media_encoded,
            progress=tower.kernels.progress(),
            threads=tower.kernels.threads(),
        )

    async def admit() -> None:
        while await changed.wait():
            changed.clear()
            role.scheduler.admit()
            lifecycle.publish()

    ranks = [LocalRankPool(blocks.shard, share).expose(process.transport)]
    lent = WorkerPool(ranks, pool.layout, pool.block_count)
    source = KvSource(lent, leases, info.fingerprint, info.boot_id)
    await process.serve(
        lifecycle, status, source, lambda: (0, 0), f"embeddings for {tokens} tokens", admit
    )
