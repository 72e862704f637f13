"""Lays weights out as csrc/api.h and csrc/codes.h describe."""

import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn import functional

from kvrelay_kernels.bit_planes import high_words, unsigned_codes
from kvrelay_kernels.checks import pair_of
from kvrelay_kernels.matrix import Matrix, Packing, Unpacked
from kvrelay_kernels.memory import Arena
from kvrelay_kernels.quantized import K_QUANTS, Quantized, Weight, WeightQuant

GROUP, PANEL = 16, 64  # As in csrc/tile.h.
ARENA_BYTES = 64 << 20
CHUNK_ROWS = 2 * PANEL  # The rows converted at once. So few stay in the CPU's cache.
MOST_THREADS = 16  # More would only wait for the GIL.


class Packer:
    def __init__(self, threads: int) -> None:
        self._threads = min(threads, MOST_THREADS)
        self._arena: Callable[[], Arena | None] = lambda: None
        """A weak reference, so that the memory is freed with the last matrix in it."""

    def pack(self, source: Unpacked) -> Matrix:
        packing = Packing(source, PANEL, PANEL // (1 + source.gated), rotates=True)
        leading = _in_panels(packing.chunk(0, CHUNK_ROWS))
        data = self._take(packing.columns // PANEL, leading[:, :1])

        def fill(first: int) -> None:
            panels = _in_panels(packing.chunk(first, CHUNK_ROWS)) if first else leading
            data[:, first // PANEL : (first + CHUNK_ROWS) // PANEL] = panels

        with ThreadPoolExecutor(self._threads, "packing") as pool:
            list(pool.map(fill, range(0, packing.columns, CHUNK_ROWS)))
        return packing.finish(data)

    def _take(self, count: int, panel: torch.Tensor) -> torch.Tensor:
        if (arena := self._arena()) is None or arena.bytes_left < count * panel.nbytes:
            self._arena = weakref.ref(arena := Arena(max(ARENA_BYTES, count * panel.nbytes)))
        return arena.take((len(panel), count, *panel.shape[2:]), panel.dtype)


def packed_shape(matrix: Matrix) -> tuple[int, ...]:
    if isinstance(matrix.dtype, WeightQuant):
        in_a_run = matrix.header_words + matrix.run * matrix.dtype.bits // 32
        steps = -(-matrix.inputs // matrix.run) * in_a_run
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
    runs = torch.cat([rows.headers, _in_words(rows)], dim=2)
    steps = _by_group(runs.flatten(1)).contiguous()
    by_run = steps.unflatten(2, runs.shape[1:])
    if rows.coding is WeightQuant.FP8:
        _separate_halves(by_run[:, :, :, 1:])
    elif rows.coding in K_QUANTS:
        _separate_halves(by_run[:, :, :, 0])
    return steps


def _by_group(steps: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(steps, 0, (-1, PANEL // GROUP, GROUP)).permute(1, 0, 3, 2)


def _separate_halves(steps: torch.Tensor) -> None:
    """Puts the low 16 bits of each of a step's columns before all of the high ones."""
    pairs = steps.view(torch.int16).unflatten(-1, (GROUP, 2))
    steps[:] = pairs.transpose(-1, -2).flatten(-2).view(torch.int32)


def _in_words(rows: Quantized) -> torch.Tensor:
    """As [output][run][word]."""
    codes, bits = unsigned_codes(rows).contiguous(), rows.coding.bits
    if bits == 8:
        return codes.view(torch.int32)
    quads = codes.view(torch.int32) & 0x0F0F0F0F
    words = quads[..., ::2] | quads[..., 1::2] << 4  # A byte holds terms i and i + 4.
    if bits == 4:
        return words
    highs = high_words(codes, bits)
    blocks = words.unflatten(-1, (highs.shape[-1], -1)), highs[..., None]
    return torch.cat(blocks, dim=-1).flatten(-2)
