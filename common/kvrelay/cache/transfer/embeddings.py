"""Embeddings in the form of a pool's blocks, so that they are lent and pulled as KV is."""

import asyncio
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.cache.specs import blocks_for
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout

BLOCK_TOKENS = 16


class EmbeddingBlocks:
    """In host memory, whose pages are taken only once they are written."""

    def __init__(self, width: int, tokens: int) -> None:
        half = width // 4 * 2  # A token's floats pose as the key and the value of one head.
        self.layout = KvLayout(1, 1, half, BLOCK_TOKENS, torch.float32, True, width - half)
        self._blocks = np.zeros((blocks_for(tokens, BLOCK_TOKENS), BLOCK_TOKENS, width), np.float32)
        self.rows = self._blocks.reshape(-1, width)[:tokens]

    def as_pool(self) -> KvCache:
        return KvCache(self.layout, torch.from_numpy(self._blocks).view(torch.uint8))

    def store(self, blocks: Sequence[int], rows: NDArray[np.float32]) -> None:
        for block, first in zip(blocks, range(0, len(rows), BLOCK_TOKENS), strict=True):
            own = rows[first : first + BLOCK_TOKENS]
            self._blocks[block, : len(own)], self._blocks[block, len(own) :] = own, 0

    def fill(self, blocks: Sequence[int], positions: range, source: KvCache, skip: int = 0) -> None:
        """As `KvCache.fill`, for blocks that are in order."""
        if source.layout != self.layout:
            raise ValueError(f"embeddings came as {source.layout}, not {self.layout}")
        arrived = source.memory.cpu().numpy().view(np.float32).reshape(-1, self.rows.shape[1])
        own = self.rows[positions.start : positions.stop]  # Without the last block's padding.
        own[:] = arrived[skip : skip + len(own)]

    async def write(self, blocks: Sequence[int], work: Callable[[], None]) -> None:
        """As `PoolWriter.write`. Nothing else ever uses this memory, so late writes do no harm."""
        await asyncio.to_thread(work)
