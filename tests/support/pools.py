"""Workers' pools whose ranks are all in this process."""

from kvrelay.cache.shard import Shard
from kvrelay.cache.shares import Share
from kvrelay.cache.specs import FULL
from kvrelay.cache.transfer.fetcher import Fetcher
from kvrelay.cache.transfer.rank_pool import LocalRankPool
from kvrelay.cache.transfer.worker_pool import WorkerPool


def pool_over(cache, groups=(FULL,), transport=None):
    """That of a worker with one rank. Returns it with that rank's fetcher."""
    whole = Share.whole(cache.layout.heads, cache.layout.layers, len(groups))
    fetcher = transport and Fetcher(transport, cache)
    rank = LocalRankPool(Shard(whole, cache), whole, fetcher)
    ranks = [rank.expose(transport) if transport else rank]
    return WorkerPool(ranks, cache.layout, cache.block_count, groups), fetcher
