"""Writes fetched KV into the pool from a thread, so that the event loop is not blocked."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from kvrelay.cache.manager import CacheManager
from kvrelay.runtime.tasks import to_its_end

T = TypeVar("T")


class Writer:
    """For blocks that nothing else can be given meanwhile."""

    async def write(self, blocks: Sequence[int], work: Callable[[], None]) -> None:
        await self.hold(blocks, asyncio.to_thread(work))

    async def hold(self, blocks: Sequence[int], writing: Awaitable[T]) -> T:
        """A thread or another rank cannot be cancelled, so this returns only once it has ended."""
        return await to_its_end(writing)


class PoolWriter(Writer):
    """Keeps the blocks allocated, or a cancelled request's bytes could overwrite another's KV."""

    def __init__(self, cache: CacheManager, wake: Callable[[], None]) -> None:
        self._cache, self._wake = cache, wake

    async def hold(self, blocks: Sequence[int], writing: Awaitable[T]) -> T:
        held = self._cache.pool.share(blocks)
        try:
            return await super().hold(blocks, writing)
        finally:
            self._cache.release(held)
            self._wake()  # If their request has gone, the blocks are now free for another.
