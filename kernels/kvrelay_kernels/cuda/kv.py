"""A KV cache whose checksums, copies and conversions run on its own GPU."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton import cdiv

from kvrelay_kernels import checksum
from kvrelay_kernels.checks import FLOAT_DTYPES
from kvrelay_kernels.cuda import quantized_kv
from kvrelay_kernels.cuda.language import Block, Pointer, kernel, narrow, widen
from kvrelay_kernels.cuda.launch import launch
from kvrelay_kernels.kv_cache import KvCache, Region
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.memory import upload
from kvrelay_kernels.quantized_kv.code import Code, KvQuant, is_codable

STEP, MULTIPLIER = tl.constexpr(checksum.STEP), tl.constexpr(checksum.MULTIPLIER)
WORDS, ELEMENTS = tl.constexpr(4096), tl.constexpr(1024)  # What a program takes at once.


class CudaKvCache(KvCache):
    """Calls are synchronous, on a stream of their own, so they do not wait for a running step."""

    def fill_state(
        self, blocks: Sequence[int], floats: range, source: KvCache, skip: int = 0
    ) -> None:
        with self._transferring():
            super().fill_state(blocks, floats, source, skip)

    def _gather(self, cells: torch.Tensor, blocks: Sequence[int]) -> torch.Tensor:
        with self._transferring():
            return super()._gather(cells, blocks)

    def _checksums(self, blocks: Sequence[int]) -> list[int]:
        words, device = self.memory.view(torch.int64), self.memory.device
        with self._transferring():
            table = upload(np.array(blocks, np.int32), device)
            sums = torch.zeros(len(blocks), dtype=torch.int64, device=device)
            grid = len(blocks), cdiv(words.shape[1], WORDS.value)
            launch(_checksum, grid, words, table, sums, words.shape[1])
            return list(map(int, sums.cpu().numpy().view(np.uint64)))

    def _move(self, source: Region, target: Region, tokens: range) -> None:
        theirs, layout = source.cache.layout, self.layout
        recodes = theirs.dtype != layout.dtype and (theirs.codes or layout.codes)
        with self._transferring():
            if recodes or tokens.step > 1:
                self._convert(source, target, tokens)
                return
            layers, heads = (each.stop - each.start for each in (target.layers, target.heads))
            for half, width in enumerate(layout.widths):
                places = *_place(source, half), *_place(target, half)
                grid = len(tokens), layers, cdiv(heads * width, ELEMENTS.value)
                launch(_move_tokens, grid, *places, heads, width)

    @contextmanager
    def _transferring(self) -> Iterator[None]:
        stream = _transfer_stream(self.memory.device)
        # A thread starts on GPU 0, and leaving a stream's context would open a CUDA context there.
        with torch.cuda.device(stream.device if stream else -1), torch.cuda.stream(stream):
            yield
            if stream:
                stream.synchronize()

    def _encode(self, code: Code, vectors: torch.Tensor) -> torch.Tensor:
        return quantized_kv.encode_all(code, vectors.to(self.memory.device))

    def _decode(self, code: Code, units: torch.Tensor) -> torch.Tensor:
        return quantized_kv.decode_all(code, units)


def compile_transfers(layout: KvLayout, device: torch.device) -> None:
    """Compiles ahead of time, so that no transfer from any kind of peer waits for the compiler."""
    ours = CudaKvCache.allocate(layout, 1, device)
    ours.checksums([0])
    for dtype in (*FLOAT_DTYPES, *(KvQuant if all(map(is_codable, layout.dims)) else ())):
        ours.fill([0], range(1), CudaKvCache.allocate(replace(layout, dtype=dtype), 1, device))


@functools.cache
def _transfer_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None


def _place(region: Region, half: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The cache's elements, and the numbers by which `_locate` finds those of the region."""
    cache = region.cache
    layout, view = cache.layout, cache.halves[half][:, :, :, region.layers, region.heads]
    start = (view.data_ptr() - cache.memory.data_ptr()) // layout.element.itemsize
    sizes = layout.block_size, layout.pair, view.shape[-1]
    numbers = [start, region.offset, *sizes, *view.stride(), *region.blocks]
    return cache.memory.view(layout.element), upload(np.array(numbers, np.int64), view.device)


@kernel
def _locate(numbers: Pointer, head: Block, dim: Block) -> Block:
    token = tl.load(numbers + 1) + tl.program_id(0)
    size, pair, strides = tl.load(numbers + 2), tl.load(numbers + 3), numbers + 5
    slot, block = token % size, tl.load(strides + 7 + token // size)
    at = tl.load(numbers) + block * tl.load(strides) + tl.program_id(1) * tl.load(strides + 3)
    at += slot // pair * tl.load(strides + 1) + slot % pair * tl.load(strides + 2)
    run = tl.load(numbers + 4).to(tl.int32)
    within = dim // run * tl.load(strides + 5) + dim % run * tl.load(strides + 6)
    return at + head * tl.load(strides + 4) + within


@kernel
def _move_tokens(
    source: Pointer, theirs: Pointer, target: Pointer, ours: Pointer, heads: int, dims: int
) -> None:
    element = tl.program_id(2) * ELEMENTS + tl.arange(0, ELEMENTS)
    head, dim = element // dims, element % dims
    values = widen(tl.load(source + _locate(theirs, head, dim), head < heads))
    values = narrow(values, target.dtype.element_ty)
    tl.store(target + _locate(ours, head, dim), values, head < heads)


@kernel
def _checksum(words: Pointer, blocks: Pointer, sums: Pointer, count: int) -> None:
    block = tl.load(blocks + tl.program_id(0)).to(tl.int64)
    at = tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    mixed = tl.load(words + block * count + at, at < count, 0).to(tl.uint64, bitcast=True)
    mixed += (at + 1).to(tl.uint64) * STEP
    mixed = (mixed ^ mixed >> 32) * MULTIPLIER
    total = tl.sum(tl.where(at < count, mixed ^ mixed >> 32, 0))
    tl.atomic_add(sums + tl.program_id(0), total.to(tl.int64, bitcast=True))
