"""One cache below the pool. The event loop keeps its index, and threads do its copying.

A block is written as soon as it is cached, so that its eviction costs nothing and a crash loses
little. A block that cannot be read casts doubt on all the others, so each is checked, and written
again if need be, when the pool next has it.

No thread ever writes to the pool, and none holds a block back from it.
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

from kvrelay.kv.landmarks import Landmarks
from kvrelay.kv.prefix_pool import Watcher
from kvrelay.offload.store import Store, UnusableError
from kvrelay_kernels.sliced_cache import SlicedCache

log = logging.getLogger(__name__)

MAX_QUEUED_WRITES = 8192  # Each is a reference to a block, not a copy.
LOAD_BYTES_AT_ONCE = 8 << 20
LEAST_PATIENCE_SECONDS = 1.0
COMPLAINT_SECONDS = 60.0
FORGIVENESS = 0.95  # For each load that is not made, so that a tier which was slow is tried again.


@dataclass(eq=False)
class _Write:
    block: int
    repairs: bool
    """The store has a copy already, which is replaced only if it is bad."""
    evicted: bool = False
    store_was_lost: bool = False
    written: bool = False


class Tier(Watcher):
    def __init__(self, store: Store, limit: int, pool: SlicedCache, landmarks: Landmarks) -> None:
        self.name = store.name
        self.limit = limit
        self.blocks_written = self.blocks_loaded = 0
        self.writes: dict[bytes, _Write] = {}
        """Queued, or under way."""
        self._store = store
        self._pool = pool
        self._block_bytes = pool.layout.block_bytes
        self._landmarks = landmarks
        self._sizes = OrderedDict(store.contents())  # The least recently used first.
        self._sound: set[bytes] = set()  # Those written or read whole since the last bad block.
        self.used = sum(self._sizes.values())
        self._seconds_per_block = 0.0
        self._next_complaint = 0.0
        self._writer = ThreadPoolExecutor(1, f"{self.name}-writer")
        self._reader = ThreadPoolExecutor(1, f"{self.name}-reader")
        for key in self._sizes:
            landmarks.add(key)
        self._shrink_to(limit)

    def holds(self, key: bytes) -> bool:
        return key in self._sizes and key not in self.writes

    def on_cached(self, key: bytes, block: int) -> None:
        if held := key in self._sizes:
            self._sizes.move_to_end(key)
        if key in self._sound or key in self.writes or len(self.writes) >= MAX_QUEUED_WRITES:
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

    on_idle = on_cached  # These come last block first, which is the order to evict in.

    def on_evicted(self, key: bytes) -> None:
        if write := self.writes.get(key):
            write.evicted = True

    def on_spoiled(self, key: bytes) -> None:
        self._drop(key)

    async def load(self, keys: Sequence[bytes], blocks: Sequence[int], worth: float) -> int:
        """Fills the first blocks that it has, if that takes under `worth` seconds for each.

        Returns how many. Once it is cancelled it writes nothing more.
        """
        keys, loaded = list(itertools.takewhile(self.holds, keys)), 0
        at_once = max(LOAD_BYTES_AT_ONCE // self._block_bytes, 1)
        while wanted := keys[loaded : loaded + at_once]:
            if worth and self._seconds_per_block > worth:
                self._seconds_per_block *= FORGIVENESS
                break
            found = await self._timed_read(wanted, LEAST_PATIENCE_SECONDS + worth * len(wanted))
            for block, data in zip(blocks[loaded : loaded + at_once], found, strict=False):
                self._pool.import_block(block, data)
            loaded += len(found)
            if len(found) < len(wanted):
                break
        self.blocks_loaded += loaded
        return loaded

    async def _timed_read(self, keys: Sequence[bytes], patience: float) -> list[bytes]:
        began, found = time.perf_counter(), list[bytes]()
        try:
            async with asyncio.timeout(patience):
                found, fault = await asyncio.wrap_future(self._reader.submit(self._read, keys))
        except TimeoutError:
            self._complain(f"a read took over {patience:.1f} s")
        else:
            if fault:
                log.warning("a block in the %s cache is a miss: %s", self.name, fault)
                self._drop(keys[len(found)])
                self._sound.clear()
            self._sound.update(key for key in keys[: len(found)] if key in self._sizes)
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

        As with a lease, the copy is good if the block was still cached when it ended.
        """
        write.store_was_lost = self._store.restore()
        if write.repairs and self._read([key])[0]:
            return True
        data = b"" if write.evicted else self._pool.export_block(write.block)
        if write.evicted:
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
                self._sound.add(key)
            return
        self._drop(key)
        if failure:
            self._complain(f"a write failed: {failure}")
        if getattr(failure, "errno", None) in (errno.ENOSPC, errno.EDQUOT) and self.used:
            self._shrink_to(self.used - 1)  # Or the oldest blocks would stay for good.

    def _shrink_to(self, most: int) -> None:
        while self.used > most:
            self._drop(next(iter(self._sizes)))

    def _drop(self, key: bytes) -> None:
        if key in self._sizes:
            self.used -= self._sizes.pop(key)
            self._sound.discard(key)
            self._landmarks.remove(key)
            self._writer.submit(self._store.delete, key)

    def _complain(self, trouble: str) -> None:
        if (now := time.monotonic()) >= self._next_complaint:
            self._next_complaint = now + COMPLAINT_SECONDS
            log.warning("the %s cache is missing blocks, since %s", self.name, trouble)
