"""Blocks as the lower tiers keep them: whole, and the same however the ranks divide them."""

from collections.abc import Sequence

import torch

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.shard import Shard
from kvrelay.cache.shares import Placement, Share, part_of
from kvrelay.cache.transfer.rank_pool import Piece
from kvrelay.cache.transfer.worker_pool import WorkerPool


class WholeBlocks:
    """One block of a recurrent state may lie in any of that state's blocks on a stage."""

    def __init__(self, pool: WorkerPool, cache: CacheManager) -> None:
        self._pool, self._uses = pool, cache.uses
        self.block_bytes = pool.layout.block_bytes

    def touched_by(self, blocks: Sequence[int]) -> list[int]:
        """The blocks that `import_blocks` may write to."""
        return list({each: None for block in blocks for each in self._locate(block)[1].blocks})

    def export_block(self, block: int) -> bytes | None:
        """None if a block that it needed has meanwhile been given to another use."""
        layout, use, (share, where) = self._pool.layout, self._uses[block], self._locate(block)
        whole = Shard.over(share, layout, torch.zeros(self.block_bytes, dtype=torch.uint8))
        for held, rank in self._pool.holders.items():
            if part := part_of(held, share, where.group, layout.layer_floats):
                data = rank.read(where.blocks[part.blocks], part.cut)
                whole.store(Shard.over(part.share, layout, data), where._replace(blocks=[0]))
        intact = all(self._uses[each] is use for each in where.blocks)
        return whole.cache.memory.numpy().tobytes() if intact else None

    def import_blocks(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None:
        layout, pieces = self._pool.layout, {held: list[Piece]() for held in self._pool.holders}
        for block, data in zip(blocks, contents, strict=True):
            share, where = self._locate(block)
            whole = Shard.over(share, layout, torch.frombuffer(bytearray(data), dtype=torch.uint8))
            for held, own in pieces.items():
                if part := part_of(share, held, where.group, layout.layer_floats):
                    own.append(Piece(part.share, where, whole.cache.cut([0], *part.cut).memory))
        for rank in self._pool.ranks:
            if pieces[rank.share]:
                rank.write(pieces[rank.share])

    def _locate(self, block: int) -> tuple[Share, Placement]:
        """What the whole block holds, and where the ranks have that."""
        whole, layout, use = self._pool.whole, self._pool.layout, self._uses[block]
        if isinstance(use, int):
            return whole, Placement(use, [block], range(layout.block_size))
        floats = whole.floats[use.index(block) * layout.share_floats :][: layout.share_floats]
        return whole._replace(floats=floats), Placement(len(whole.runs), use)
