"""A worker's whole KV pool, of which each rank holds some heads."""

from collections.abc import Sequence

import numpy as np
import torch

from kvrelay_kernels.kv_cache import KvCache


class ShardedKvCache:
    def __init__(self, parts: Sequence[KvCache]) -> None:
        """One part for each rank, in order. Any two hold the same heads, or none in common."""
        self.parts = parts
        self.slices = list({part.heads: part for part in reversed(parts)}.values())[::-1]
        """The parts without duplicates: together they hold each head once."""
        self.layout = parts[0].layout.with_heads(parts[-1].heads.stop)
        self.block_count = parts[0].block_count

    def fill(self, blocks: Sequence[int], positions: range, source: KvCache, skip: int) -> None:
        for part in self.parts:
            part.fill(blocks, positions, source, skip)

    def fill_state(self, blocks: Sequence[int], floats: range, source: KvCache) -> None:
        for part in self.parts:
            part.fill_state(blocks, floats, source)

    def export_block(self, block: int) -> bytes:
        """The block's bytes in `layout`, which do not depend on how the heads are sharded."""
        layers = self.layout.layers
        pieces = [part.memory[block].cpu().numpy().reshape(layers, -1) for part in self.slices]
        return b"".join(piece[layer].data for layer in range(layers) for piece in pieces)

    def import_block(self, block: int, data: bytes) -> None:
        heads = np.frombuffer(data, np.uint8).reshape(self.layout.layers, self.layout.heads, -1)
        for part in self.parts:
            own = heads[:, part.heads.start : part.heads.stop]
            part.memory[block] = torch.from_numpy(own.flatten())
