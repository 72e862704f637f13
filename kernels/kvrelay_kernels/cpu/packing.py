"""Lays weights out as csrc/api.h and csrc/tile_quantized.h describe."""

import torch
from torch.nn import functional

from kvrelay_kernels.checks import pair_of
from kvrelay_kernels.matrix import Matrix, Packing, Unpacked
from kvrelay_kernels.memory import Arena
from kvrelay_kernels.quantized import Quantized, Weight, WeightQuant

GROUP, PANEL = 16, 64  # As in csrc/tile.h.
ARENA_BYTES = 64 << 20
CHUNK_ROWS = 2 * PANEL  # The rows converted at once. So few stay in the CPU's cache.


class Packer:
    def __init__(self) -> None:
        self._arena: Arena | None = None

    def pack(self, source: Unpacked) -> Matrix:
        packing, data = Packing(source, PANEL, PANEL // (1 + source.gated)), None
        for first, rows in packing.chunks(CHUNK_ROWS):
            panels = _in_panels(rows)
            if data is None:
                data = self._take(packing.columns // PANEL, panels[:, :1])
            data[:, first // PANEL : (first + CHUNK_ROWS) // PANEL] = panels
        assert data is not None
        return packing.finish(data)

    def _take(self, count: int, panel: torch.Tensor) -> torch.Tensor:
        if self._arena is None or self._arena.bytes_left < count * panel.nbytes:
            self._arena = Arena(max(ARENA_BYTES, count * panel.nbytes))
        return self._arena.take((len(panel), count, *panel.shape[2:]), panel.dtype)


def packed_shape(matrix: Matrix) -> tuple[int, ...]:
    if isinstance(matrix.dtype, WeightQuant):
        steps = -(-matrix.inputs // matrix.run) * (1 + matrix.run * matrix.dtype.bits // 32)
    else:
        steps = -(-matrix.inputs // pair_of(matrix.dtype))
    return PANEL // GROUP, matrix.experts * matrix.columns(PANEL) // PANEL, steps, GROUP


def _in_panels(rows: Weight) -> torch.Tensor:
    """As [group][panel][step][column], with each element viewed as one integer for quick copies."""
    if isinstance(rows, torch.Tensor):
        if rows.shape[1] % pair_of(rows.dtype):
            rows = functional.pad(rows, (0, 1))
        words = torch.int16 if rows.dtype == torch.float16 else torch.int32
        return _by_group(rows.contiguous().view(words))
    codes = _by_group(_in_words(rows))
    if rows.coding is WeightQuant.FP8:
        pairs = codes.contiguous().view(torch.int16).unflatten(-1, (GROUP, 2))
        codes = pairs.transpose(-1, -2).flatten(-2).view(torch.int32)
    runs = codes.unflatten(2, (rows.headers.shape[1], -1))
    return torch.cat([_by_group(rows.headers)[:, :, :, None], runs], dim=3).flatten(2, 3)


def _by_group(steps: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(steps, 0, (-1, PANEL // GROUP, GROUP)).permute(1, 0, 3, 2)


def _in_words(rows: Quantized) -> torch.Tensor:
    codes = rows.codes.flatten(1)
    if rows.coding.bits == 4:  # A byte holds terms i and i + 2.
        terms = codes.unflatten(1, (-1, 2, 2))
        codes = (terms[:, :, 0] & 15 | terms[:, :, 1] << 4).flatten(1)
    if rows.coding is not WeightQuant.FP8:
        codes = codes.unflatten(1, (-1, 2, 2)).transpose(-1, -2).flatten(1)
    return codes.contiguous().view(torch.int32)
