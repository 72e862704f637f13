"""The host's side of a kernel: the batch on the device, and the launch."""

import functools
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from kvrelay_kernels.batch import FIELDS, Batch
from kvrelay_kernels.cuda.language import HOPPER, INTERPRETED
from kvrelay_kernels.memory import pinned

_ONE_AT_A_TIME = threading.Lock()  # The interpreter keeps its state in globals.


class Gpu(NamedTuple):
    capability: int
    shared_bytes: int
    """The shared memory that one program may use."""
    processors: int


class Tile(NamedTuple):
    """The part of a matmul's output that one program computes, and how."""

    rows: int
    columns: int
    warps: int
    unroll: int = 1
    stages: int = 2


class DeviceBatch:
    """A batch's arrays on the device. Kernels read its size there, so one graph serves many."""

    def __init__(self, batch: Batch, tile_rows: int) -> None:
        """A tile is up to `tile_rows` rows of one sequence, which attend together."""
        self.batch, self._tile_rows, self.tiles = batch, tile_rows, 0
        sizes = [2, batch.fields.size, batch.max_rows + 1, batch.cells.size, batch.max_rows]
        self._host = np.zeros(sum(sizes), np.int32)
        self._parts = np.split(self._host, np.cumsum(sizes[:-1]))
        self._words = torch.zeros(sum(sizes), dtype=torch.int32, device=batch.device)
        parts = self._words.split_with_sizes(sizes)
        self.counts, fields, self.tile_starts, cells, self.adapters = parts
        self.source_cells, self.target_cells = cells.view(2, -1)
        by_row = fields.view(FIELDS, -1)
        self.tokens, self.positions, self.rotation_rows, self.table_starts, self.sources = by_row
        self.blocks = batch.tables.mirror

    def upload(self) -> None:
        batch, (counts, fields, tile_starts, cells, adapters) = self.batch, self._parts
        rows, starts = np.arange(batch.rows), batch.span_starts()
        within_span = rows - starts[starts.searchsorted(rows, "right") - 1]
        tiles = np.flatnonzero(within_span % self._tile_rows == 0)
        self.tiles = len(tiles)
        counts[:] = batch.rows, self.tiles
        fields[:], cells[:], adapters[:] = batch.fields.ravel(), batch.cells.ravel(), batch.adapters
        # The kernels take the start of each row's block tables in place of its slot.
        fields.reshape(FIELDS, -1)[3] *= batch.tables.groups * batch.tables.width
        tile_starts[: len(tiles)], tile_starts[len(tiles)] = tiles, batch.rows
        self._words.copy_(pinned(self._host, batch.device), non_blocking=True)
        batch.tables.update_mirror()


class Step(NamedTuple):
    batch: DeviceBatch
    rows: int
    """This and `tiles` are upper bounds, which size the grids."""
    tiles: int
    scratch: torch.Tensor
    sampled: torch.Tensor
    """The tokens that the step before sampled."""
    gpu: Gpu
    tuned: Mapping[tuple[object, int], Tile]
    """By matmul, and by the power of two that covers its rows."""


def launch(function: Any, grid: tuple[int, ...], /, *arguments: object, **options: object) -> None:
    """The compiler fuses no multiply with an add, so an expression has the same bits anywhere."""
    if INTERPRETED:
        with _ONE_AT_A_TIME, np.errstate(all="ignore"):
            function[grid](*arguments, **options)
        return
    if function.arg_names[0] == "counts" and _overlaps_launches():
        options["launch_pdl"] = True
    function[grid](*arguments, **options, enable_fp_fusion=False)


@functools.cache
def _overlaps_launches() -> bool:
    return bool(triton.runtime.driver.active.get_current_target().arch >= HOPPER.value)
