"""Puts a worker's pool together from its ranks' parts."""

from functools import partial

import grpc

from kvrelay.cache.shard import Shard
from kvrelay.cache.shares import Share
from kvrelay.cache.transfer.fetcher import Fetcher
from kvrelay.cache.transfer.rank_pool import LocalRankPool, RankPool
from kvrelay.cache.transfer.rank_service import RankPoolService, RemoteRankPool
from kvrelay.cache.transfer.transport import Transport
from kvrelay.cache.transfer.worker_pool import WorkerPool
from kvrelay.distributed.leader import Leader
from kvrelay.distributed.rendezvous import Rendezvous
from kvrelay.engine.engine import Engine
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.runtime.tls import ClusterTls
from kvrelay.worker.process import WorkerProcess
from kvrelay.worker.settings import WorkerSettings
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_proto.v1.ranks_pb2 import RankOffer

_TOPIC = "pool"


def own_pool(
    profile: MemoryProfile,
    cache: KvCache,
    settings: WorkerSettings,
    transport: Transport,
    tls: ClusterTls | None,
) -> tuple[LocalRankPool, Fetcher]:
    fetcher, layout = Fetcher(transport, cache, tls, settings.require_lane or ()), profile.layout
    whole = Share.whole(
        layout.heads, layout.layers, len(profile.groups), profile.loader.state_floats
    )
    pool = LocalRankPool(Shard(profile.share(profile.rank), cache), whole, fetcher)
    return pool.expose(transport), fetcher


async def serve_pool(
    pool: LocalRankPool, profile: MemoryProfile, others: Rendezvous, lease_id: str
) -> grpc.aio.Server:
    """Lets the other ranks use it, for as long as the server that this returns is kept."""
    service = RankPoolService(pool, profile.layout, lease_id)
    server = await service.start(others.address)
    others.publish(_TOPIC, pool.offer.SerializeToString())
    return server


async def whole_pool(
    engine: Engine,
    settings: WorkerSettings,
    process: WorkerProcess,
    leader: Leader | None,
    others: Rendezvous | None,
) -> tuple[WorkerPool, Fetcher, grpc.aio.Server | None]:
    """For the first rank, whose fetcher it returns too, and any server from `serve_pool`."""
    profile, cache, server = engine.profile, engine.runner.cache, None
    own, fetcher = own_pool(profile, cache, settings, process.transport, process.tls)
    ranks: list[RankPool] = [own]
    if leader and others:
        server = await serve_pool(own, profile, others, leader.lease_id)
        for rank, offer in enumerate(map(RankOffer.FromString, others.collect(_TOPIC)[1:]), 1):
            lost = partial(leader.lose, leader.name_of(rank))
            ranks.append(RemoteRankPool(offer, own.whole, leader.lease_id, lost))
    pool = WorkerPool(
        ranks,
        profile.layout,
        cache.block_count,
        profile.groups,
        profile.loader.state_floats,
        per_node=settings.ranks_per_node,
        lease_id=leader.lease_id if leader else "",
    )
    return pool, fetcher, server
