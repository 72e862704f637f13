"""A worker's cache tiers below the pool: opens them, and loads from the fastest first."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence

from kvrelay.cache.landmarks import Landmarks
from kvrelay.cache.offload.store import HostStore, Store
from kvrelay.cache.offload.tier import Tier
from kvrelay.cache.offload.whole_blocks import WholeBlocks
from kvrelay.cache.transfer.worker_pool import WorkerPool
from kvrelay.cache.writer import PoolWriter
from kvrelay.engine.engine import Engine
from kvrelay.runtime import host
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.tasks import first_of, spawn, until

log = logging.getLogger(__name__)

FLUSH_SECONDS = 5.0


class LowerTiers:
    def __init__(
        self, engine: Engine, pool: WorkerPool, landmarks: Landmarks, gibs: Mapping[Store, float]
    ) -> None:
        """`gibs` has each store with its size, the fastest first."""
        self._context, stores = engine.context, gibs.items()
        self._writer = PoolWriter(engine.context.cache, engine.wake)
        for store, gib in stores:
            _check_size(store, gib, pool.block_count, pool.layout.block_bytes)
        blocks = WholeBlocks(pool, engine.context.cache)
        self.tiers = [Tier(store, int(gib * 2**30), blocks, landmarks) for store, gib in stores]
        self._context.cache.pool.watchers += self.tiers

    def holds(self, key: bytes) -> bool:
        return any(tier.holds(key) for tier in self.tiers)

    def start_load(
        self, keys: Sequence[bytes], blocks: Sequence[int], done: Callable[[int], None]
    ) -> Callable[[], object]:
        """Loads as many leading blocks as it can in the background, and gives `done` their count.

        Returns a function that cancels this.
        """
        to_compute = self._context.cost.per_token * self._context.cache.capacity.block_size

        async def run() -> None:
            count = 0
            try:
                for tier in self.tiers:
                    count += await tier.load(keys[count:], blocks[count:], to_compute, self._writer)
            except Exception:  # `done` must be called in any case, or the request would hang.
                log.exception("a load failed")
            done(count)

        return spawn(run())

    def is_writing(self) -> bool:
        return any(tier.writes for tier in self.tiers)

    async def flush(self) -> None:
        """Waits a limited time for queued writes. An interrupted write leaves no partial block."""
        await first_of(until(lambda: not self.is_writing()), asyncio.sleep(FLUSH_SECONDS))


def _check_size(store: Store, gib: float, pool_blocks: int, block_bytes: int) -> None:
    """A tier duplicates the pool's blocks, so it adds capacity only if it is larger than that."""
    setting, each = f"--kv-{store.name}-gib is {gib:g}", block_bytes + store.overhead
    if gib * 2**30 < each:
        raise StartupError(f"{setting}, below one block of {each} bytes")
    in_memory = isinstance(store, HostStore)
    if in_memory and gib > (free := host.memory_bytes()[1] / 2**30):
        raise StartupError(f"{setting}, but {free:.1f} GiB is free")
    if gib <= (copy := pool_blocks * each / 2**30):
        too_small = f"{setting}, no more than its copy of the pool ({copy:.3g} GiB)"
        if in_memory:
            raise StartupError(too_small)
        log.warning("%s, so it helps only after a restart", too_small)
