"""Writes fetched KV into the pool from a thread, so that the event loop is not blocked."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from kvrelay.cache.manager import CacheManager


class PoolWriter:
    def __init__(self, cache: CacheManager, wake: Callable[[], None]) -> None:
        self._cache, self._wake = cache, wake

    async def write(self, blocks: Sequence[int], work: Callable[[], None]) -> None:
        """A thread cannot be cancelled, so the blocks stay allocated until `work` has ended.

        Otherwise a cancelled request's bytes could overwrite another request's blocks.
        """
        held = self._cache.pool.share(blocks)
        working = asyncio.ensure_future(asyncio.to_thread(work))
        try:
            await asyncio.shield(working)
        finally:
            while not working.done():
                with suppress(asyncio.CancelledError):  # The first one is already propagating.
                    await asyncio.wait([working])
            del working  # It holds any error, whose traceback holds this frame.
            self._cache.release(held)
            self._wake()  # If their request has gone, the blocks are now free for another.
