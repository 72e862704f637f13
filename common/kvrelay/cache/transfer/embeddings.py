"""Embeddings in the form of a pool's blocks, so that they are lent and pulled as KV is."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.cache.shard import Shard
from kvrelay.cache.shares import Share
from kvrelay.cache.specs import blocks_for
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout

BLOCK_TOKENS = 16


class EmbeddingBlocks:
    """In host memory, whose pages are taken only once they are written."""

    def __init__(self, width: int, tokens: int) -> None:
        half = width // 4 * 2  # A token's floats pose as the key and the value of one head.
        layout = KvLayout(1, 1, half, BLOCK_TOKENS, torch.float32, True, width - half)
        self._blocks = np.zeros((blocks_for(tokens, BLOCK_TOKENS), BLOCK_TOKENS, width), np.float32)
        self.rows = self._blocks.reshape(-1, width)[:tokens]
        memory = torch.from_numpy(self._blocks).view(torch.uint8)
        self.shard = Shard(Share.whole(1, 1), _Unconverted(layout, memory))

    def store(self, blocks: Sequence[int], rows: NDArray[np.float32]) -> None:
        for block, first in zip(blocks, range(0, len(rows), BLOCK_TOKENS), strict=True):
            own = rows[first : first + BLOCK_TOKENS]
            self._blocks[block, : len(own)], self._blocks[block, len(own) :] = own, 0


class _Unconverted(KvCache):
    """Its blocks are only copied whole, since they are not really keys and values."""

    def fill(
        self,
        blocks: Sequence[int],
        positions: range,
        source: KvCache,
        skip: int = 0,
        layers: tuple[range, range] | None = None,
    ) -> None:
        if source.layout != self.layout:
            raise ValueError(f"embeddings came as {source.layout}, not {self.layout}")
        super().fill(blocks, positions, KvCache(self.layout, source.memory.cpu()), skip)
