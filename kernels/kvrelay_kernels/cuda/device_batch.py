"""A batch's arrays on the device. Kernels read its size from there, so one graph serves many."""

import numpy as np
import torch

from kvrelay_kernels.batch import FIELDS, Batch
from kvrelay_kernels.cuda.language import sendable


class DeviceBatch:
    def __init__(self, batch: Batch, tile_rows: int) -> None:
        """A tile is up to `tile_rows` rows of one sequence, which attend together."""
        self.batch = batch
        self._tile_rows = tile_rows
        sizes = [2, batch.fields.size, batch.max_rows + 1, len(batch.blocks)]
        self._host = np.zeros(sum(sizes), np.int32)
        self._parts = np.split(self._host, np.cumsum(sizes[:-1]))
        self._words = torch.zeros(sum(sizes), dtype=torch.int32, device=batch.device)
        self.counts, fields, self.tile_starts, self.blocks = self._words.split_with_sizes(sizes)
        by_row = fields.view(FIELDS, -1)
        self.tokens, self.positions, self.rotation_rows, self.table_starts, self.sources = by_row

    def upload(self) -> None:
        batch, (counts, fields, tile_starts, blocks) = self.batch, self._parts
        rows, starts = np.arange(batch.rows), batch.span_starts()
        within_span = rows - starts[starts.searchsorted(rows, "right") - 1]
        tiles = np.flatnonzero(within_span % self._tile_rows == 0)
        counts[:] = batch.rows, len(tiles)
        fields[:] = batch.fields.ravel()
        tile_starts[: len(tiles)], tile_starts[len(tiles)] = tiles, batch.rows
        blocks[: batch.blocks_used] = batch.blocks[: batch.blocks_used]
        used = len(self._host) - len(blocks) + batch.blocks_used
        self._words[:used].copy_(sendable(self._host[:used], batch.device), non_blocking=True)

    @property
    def tiles(self) -> int:
        return int(self._parts[0][1])
