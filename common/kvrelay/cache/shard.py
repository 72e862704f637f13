"""A rank's part of the pool: its memory, with the share of each whole block that this holds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvrelay.cache.shares import Cut, Placement, Share, overlap, shifted
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout

CUT_BYTES_AT_ONCE = 4 << 20


class Shard(NamedTuple):
    """A copy of some of a rank's blocks is a shard too."""

    share: Share
    cache: KvCache

    @classmethod
    def over(cls, share: Share, like: KvLayout, memory: torch.Tensor) -> "Shard":
        layout = like.with_size(share.depth, len(share.heads))
        return cls(share, KvCache(layout, memory, share.heads.start))

    def checksums(self, blocks: Sequence[int], cut: Cut) -> list[int]:
        """Of each block's bytes within the cut."""
        cache, layout = self.cache, self.cache.layout
        if (len(cut.layers), len(cut.heads)) == (layout.layers, layout.heads):
            return cache.checksums(blocks)
        step = max(CUT_BYTES_AT_ONCE // layout.block_bytes, 1)
        copies = (cache.cut(blocks[at : at + step], *cut) for at in range(0, len(blocks), step))
        return [each for copy in copies for each in copy.checksums(range(copy.block_count))]

    def store(self, arrived: "Shard", to: Placement) -> None:
        """Copies in whatever this shard holds of what has arrived."""
        if self.share.is_state(to.group):
            floats = overlap(self.share.floats, arrived.share.floats)
            own, skip = shifted(floats, -self.share.floats.start), floats.start
            self.cache.fill_state(to.blocks, own, arrived.cache, skip - arrived.share.floats.start)
            return
        for ours, theirs in self.share.common_runs(arrived.share, to.group):
            for slot in ours.slots:
                positions = to.positions[(slot - to.positions.start) % ours.period :: ours.period]
                skip, layers = positions.start - to.origin, (theirs.places, ours.places)
                self.cache.fill(to.blocks, positions, arrived.cache, skip, layers)
