"""Puts a worker's pool together from its ranks' parts."""

from functools import partial

import grpc

from kvrelay.cache.shard import Shard
from kvrelay.cache.shares import Share
from kvrelay.cache.transfer.fetcher import Fetcher
from kvrelay.cache.transfer.rank_pool import LocalRankPool, RankPool
from kvrelay.cache.transfer.rank_service import RankPoolService, RemoteRankPool
from kvrelay.cache.transfer.transport import Transport
from kvrelay.distributed.leader import Leader
from kvrelay.distributed.rendezvous import Rendezvous
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.runtime.tls import ClusterTls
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
    service = RankPoolService(pool, 4 * profile.layout.layer_floats, lease_id)
    server = await service.start(others.address)
    others.publish(_TOPIC, pool.offer.SerializeToString())
    return server


def followers_pools(leader: Leader, others: Rendezvous, whole: Share) -> list[RankPool]:
    offers = list(enumerate(map(RankOffer.FromString, others.collect(_TOPIC))))
    return [
        RemoteRankPool(offer, whole, leader.lease_id, partial(leader.lose, leader.name_of(rank)))
        for rank, offer in offers[1:]
    ]
