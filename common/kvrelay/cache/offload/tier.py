"""One cache tier below the pool. Its index lives on the event loop, and threads do its copying.

A block is written as soon as it is cached, so that its eviction costs nothing and a crash loses
little. After one block fails to read, the others may be damaged too, so each is verified, and
rewritten if necessary, the next time that the pool caches it.

A queued write holds no reference to its block, and is dropped if the pool evicts the block first.
"""

import asyncio
import errno
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from kvrelay.cache.landmarks import Landmarks
from kvrelay.cache.offload.store import Store, UnusableError
from kvrelay.cache.offload.whole_blocks import WholeBlocks
from kvrelay.cache.pool import Watcher
from kvrelay.cache.writer import PoolWriter
from kvrelay_proto.v1.worker_pb2 import TierStatus

log = logging.getLogger(__name__)

MAX_QUEUED_WRITES = 8192  # Each is a reference to a block, not a copy.
LOAD_BYTES_AT_ONCE = 8 << 20
MIN_READ_TIMEOUT_SECONDS = 1.0
WARNING_INTERVAL_SECONDS = 60.0
SLOWNESS_DECAY = 0.95  # Applied at each skipped load, so that a tier which was slow is retried.


@dataclass(eq=False)
class _Write:
    block: int
    repairs: bool
    """The store has a copy already, which is replaced only if it is bad."""
    evicted: bool = False
    store_was_lost: bool = False
    """The store had been deleted, with all of its blocks, and this write recreated it."""
    written: bool = False


class Tier(Watcher):
    def __init__(self, store: Store, limit: int, pool: WholeBlocks, landmarks: Landmarks) -> None:
        self.name = store.name
        self.limit = limit
        self.blocks_written = self.blocks_loaded = 0
        self.writes: dict[bytes, _Write] = {}
        """The writes that are queued or under way."""
        self._store = store
        self._pool = pool
        self._block_bytes = pool.block_bytes
        self._landmarks = landmarks
        self._sizes = OrderedDict(store.contents())  # The least recently used first.
        self._verified: set[bytes] = set()  # Blocks written or read since the last damaged one.
        self.used = sum(self._sizes.values())
        self._seconds_per_block = 0.0
        self._next_warning = 0.0
        self._writer = ThreadPoolExecutor(1, f"{self.name}-writer")
        self._reader = ThreadPoolExecutor(1, f"{self.name}-reader")
        for key in self._sizes:
            landmarks.add(key)
        self._shrink_to(limit)

    def status(self) -> TierStatus:
        return TierStatus(
            name=self.name,
            bytes_used=self.used,
            bytes_limit=self.limit,
            blocks_written=self.blocks_written,
            blocks_loaded=self.blocks_loaded,
        )

    def holds(self, key: bytes) -> bool:
        return key in self._sizes and key not in self.writes

    def on_cached(self, key: bytes, block: int) -> None:
        if held := key in self._sizes:
            self._sizes.move_to_end(key)
        if key in self._verified or key in self.writes or len(self.writes) >= MAX_QUEUED_WRITES:
            return
        if not held:
            size = self._block_bytes + self._store.overhead
            self._shrink_to(self.limit - size)
            self._sizes[key] = size
            self.used += size
            self._landmarks.add(key)
        write = self.writes[key] = _Write(block, repairs=held)
        writing = asyncio.wrap_future(self._writer.submit(self._write, key, write))
        writing.add_done_callback(partial(self._on_written, key))

    on_idle = on_cached  # A sequence's blocks become idle last first, which is the eviction order.

    def on_evicted(self, key: bytes) -> None:
        if write := self.writes.get(key):
            write.evicted = True

    def on_spoiled(self, key: bytes) -> None:
        self._drop(key)

    async def load(
        self, keys: Sequence[bytes], blocks: Sequence[int], budget: float, writer: PoolWriter
    ) -> int:
        """Loads the leading keys that it holds, unless a block takes over `budget` seconds to read.

        Returns how many were loaded. Once it is cancelled, it begins no more writes to the pool.
        """
        keys, loaded = list(itertools.takewhile(self.holds, keys)), 0
        at_once = max(LOAD_BYTES_AT_ONCE // self._block_bytes, 1)
        while wanted := keys[loaded : loaded + at_once]:
            if budget and self._seconds_per_block > budget:
                self._seconds_per_block *= SLOWNESS_DECAY
                break
            found = await self._timed_read(wanted, MIN_READ_TIMEOUT_SECONDS + budget * len(wanted))
            targets = blocks[loaded : loaded + len(found)]
            store = partial(self._pool.import_blocks, targets, found)
            await writer.write(self._pool.touched_by(targets), store)
            loaded += len(found)
            if len(found) < len(wanted):
                break
        self.blocks_loaded += loaded
        return loaded

    async def _timed_read(self, keys: Sequence[bytes], timeout: float) -> list[bytes]:
        began, found = time.perf_counter(), list[bytes]()
        try:
            async with asyncio.timeout(timeout):
                found, fault = await asyncio.wrap_future(self._reader.submit(self._read, keys))
        except TimeoutError:
            self._warn(f"a read took over {timeout:.1f} s")
        else:
            if fault:
                log.warning("a block in the %s cache is a miss: %s", self.name, fault)
                self._drop(keys[len(found)])
                self._verified.clear()
            self._verified.update(key for key in keys[: len(found)] if key in self._sizes)
        each = (time.perf_counter() - began) / len(keys)
        self._seconds_per_block = (each + (self._seconds_per_block or each)) / 2
        return found

    def _read(self, keys: Sequence[bytes]) -> tuple[list[bytes], Exception | None]:
        found = []
        for key in keys:
            try:
                found.append(self._store.read(key, self._block_bytes))
            except (OSError, UnusableError) as fault:
                return found, fault
        return found, None

    def _write(self, key: bytes, write: _Write) -> bool:
        """Returns whether the store now has the block.

        The copy is valid only if the pool had not evicted the block by the time that it finished.
        """
        write.store_was_lost = self._store.restore()
        if write.repairs and self._read([key])[0]:
            return True
        data = None if write.evicted else self._pool.export_block(write.block)
        if write.evicted or data is None:
            return False
        self._store.write(key, data)
        write.written = True
        return True

    def _on_written(self, key: bytes, writing: "asyncio.Future[bool]") -> None:
        if self.writes[key].store_was_lost:
            for lost in self._sizes.keys() - self.writes.keys():
                self._drop(lost)
        write, failure = self.writes.pop(key), writing.exception()
        if not failure and writing.result():
            self.blocks_written += write.written
            if key in self._sizes:
                self._verified.add(key)
            return
        self._drop(key)
        if failure:
            self._warn(f"a write failed: {failure}")
        if getattr(failure, "errno", None) in (errno.ENOSPC, errno.EDQUOT) and self.used:
            self._shrink_to(self.used - 1)  # Otherwise a full disk would never take a new block.

    def _shrink_to(self, most: int) -> None:
        while self.used > most:
            self._drop(next(iter(self._sizes)))

    def _drop(self, key: bytes) -> None:
        if key in self._sizes:
            self.used -= self._sizes.pop(key)
            self._verified.discard(key)
            self._landmarks.remove(key)
            self._writer.submit(self._store.delete, key)

    def _warn(self, trouble: str) -> None:
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + WARNING_INTERVAL_SECONDS
            log.warning("the %s cache is missing blocks, since %s", self.name, trouble)
