"""Quantized KV on the device: rotating vectors, and quantizing them."""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from kvrelay_kernels.cuda.language import Block, Pointer, count_rows, dot, kernel, narrow, widen
from kvrelay_kernels.cuda.launch import launch
from kvrelay_kernels.quantized_kv import code as codes
from kvrelay_kernels.quantized_kv.code import Code

VECTORS, TINY = tl.constexpr(16), tl.constexpr(codes.TINY)


class Vectors(NamedTuple):
    """Some adjacent heads in each of a batch's rows."""

    counts: torch.Tensor
    most_rows: int
    heads: int
    floats: torch.Tensor

    @property
    def grid(self) -> tuple[int]:
        return (cdiv(self.most_rows * self.heads, VECTORS.value),)


class Pages(NamedTuple):
    """Where each row's quantized units are stored. The strides are in units."""

    positions: torch.Tensor
    table_starts: torch.Tensor
    blocks: torch.Tensor
    first_head: torch.Tensor
    block_size: int
    head_stride: int
    block_stride: int
    span: int = 1
    layer_stride: int = 0
    rate: int = 1
    lane: int = 0
    lead: int = 0


@functools.cache
def on_device(table: torch.Tensor, device: torch.device) -> torch.Tensor:
    return table.to(device)


def rotate(matrix: torch.Tensor | None, x: Vectors, out: torch.Tensor) -> torch.Tensor:
    """Returns x @ matrix, which is in `out`; that may be x. With no matrix it returns x."""
    if matrix is None:
        return x.floats
    launch(
        *(_rotate, x.grid, x.counts, x.floats, on_device(matrix, out.device), out),
        HEADS=x.heads,
        STRIDE=x.floats.stride(0),
        OUT_STRIDE=out.stride(0),
        DIMS=len(matrix),
    )
    return out


def encode(code: Code, x: Vectors, pages: Pages) -> None:
    """Quantizes x into the pages. As a side effect it rotates x in place."""
    rotated = rotate(code.rotation, x, x.floats)
    for index, (book, first_dim, dims, first_unit) in enumerate(code.sections):
        units = cdiv(dims // code.streams * book.bits, 16) * code.streams
        launch(
            *(_encode, x.grid, x.counts, rotated[:, first_dim:], *pages),
            *(on_device(table, rotated.device) for table in book),
            *(x.heads, rotated.stride(0), code.dims, code.units),
            *(first_unit, code.first_scale + index),
            DIMS=dims,
            UNITS=units,
            STREAMS=code.streams,
            BITS=book.bits,
            SCALING=code.scaling.name,
        )


def encode_all(code: Code, vectors: torch.Tensor) -> torch.Tensor:
    """Quantizes loose vectors, by treating them as one sequence in one block."""
    x, count = _each_a_row(vectors.to(torch.float32, copy=True)), len(vectors)
    units = vectors.new_empty(count, code.units, dtype=torch.int16)
    positions = torch.arange(count, dtype=torch.int32, device=units.device)
    zeros = torch.zeros_like(positions)
    encode(code, x, Pages(positions, zeros, zeros, units, count, 0, 0))
    return units


def decode_all(code: Code, units: torch.Tensor) -> torch.Tensor:
    x = _each_a_row(code.unpack(units))
    return rotate(code.inverse_rotation, x, x.floats)


def _each_a_row(vectors: torch.Tensor) -> Vectors:
    count = vectors.new_full((1,), len(vectors), dtype=torch.int32)
    return Vectors(count, len(vectors), 1, vectors)


@kernel
def _rotate(
    counts: Pointer,
    x: Pointer,
    matrix: Pointer,
    out: Pointer,
    HEADS: tl.constexpr,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]).to(tl.int64)
    row, start = vector // HEADS, vector % HEADS * DIMS
    dim = tl.arange(0, next_power_of_2(DIMS))[None, :]
    live, sums = row < count_rows(counts), tl.zeros((VECTORS, dim.shape[1]), tl.float32)
    for first in range(0, DIMS, 16):
        k = first + tl.arange(0, 16)
        left = tl.load(x + row * STRIDE + start + k[None, :], live, 0.0)
        sums = dot(left, tl.load(matrix + k[:, None] * DIMS + dim, dim < DIMS, 0.0), sums)
    tl.debug_barrier()  # It may write where other threads have read.
    tl.store(out + row * OUT_STRIDE + start + dim, sums, live & (dim < DIMS))


@kernel
def _index_of(size: Block, bounds: Pointer, BITS: tl.constexpr) -> Block:
    index = tl.zeros(size.shape, tl.int32)
    for bit in tl.static_range(BITS - 2, -1, -1):
        index += (size >= tl.load(bounds + index + (1 << bit) - 1)).to(tl.int32) << bit
    return index


@kernel
def _encode(
    counts: Pointer,
    x: Pointer,
    positions: Pointer,
    table_starts: Pointer,
    blocks: Pointer,
    first_head: Pointer,
    block_size: int,
    head_stride: int,
    block_stride: int,
    span: int,
    layer_stride: int,
    rate: int,
    lane: int,
    lead: int,
    magnitudes: Pointer,
    bounds: Pointer,
    heads: int,
    stride: int,
    head_dim: int,
    width: int,
    first_unit: int,
    scale_unit: int,
    DIMS: tl.constexpr,
    UNITS: tl.constexpr,
    STREAMS: tl.constexpr,
    BITS: tl.constexpr,
    SCALING: tl.constexpr,
) -> None:
    """Quantizes one section of some vectors."""
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]).to(tl.int64)
    row, head, dim = vector // heads, vector % heads, tl.arange(0, next_power_of_2(DIMS))[None, :]
    live, source = row < count_rows(counts), x + row * stride + head * head_dim
    sizes = tl.abs(tl.load(source + dim, live & (dim < DIMS), 0.0))
    squares = tl.sum(sizes * sizes, 1, keep_dims=True)
    if SCALING == "LARGEST":
        step = tl.max(sizes, 1, keep_dims=True) / 448 + TINY
    else:
        step = tl.sqrt(squares / DIMS + TINY)
    step = widen(narrow(step, tl.bfloat16))
    scale = step
    if SCALING == "UNBIASED":
        chosen = tl.load(magnitudes + _index_of(sizes / step, bounds, BITS))
        overlap = tl.sum(sizes * chosen, 1, keep_dims=True)
        scale = widen(narrow(squares / (overlap + TINY), tl.bfloat16))

    unit = tl.arange(0, next_power_of_2(UNITS))[None, :]
    first_bit, packed = unit // STREAMS * 16, tl.zeros((VECTORS, unit.shape[1]), tl.int32)
    for k in range((15 + BITS) // BITS + 1):  # Each code that may have bits in the unit.
        order = first_bit // BITS + k
        shift = order * BITS - first_bit
        present = live & (order < DIMS // STREAMS) & (shift < 16)
        number = tl.load(source + order * STREAMS + unit % STREAMS, present, 0.0)
        sign = (number < 0).to(tl.int32) << BITS - 1
        code = _index_of(tl.abs(number) / step, bounds, BITS) | sign
        packed |= tl.where(present, code << tl.minimum(shift, 16) + 7 >> 7, 0)

    position = tl.load(positions + row, live, 0).to(tl.int64)
    live, position = live & ((position + 1 + lead) % rate == 0), position - lane
    block = tl.load(blocks + tl.load(table_starts + row, live, 0) + position // block_size, live, 0)
    target = first_head + block.to(tl.int64) * block_stride + head // span * head_stride
    target += head % span * layer_stride + position % block_size * width
    tl.store(target + first_unit + unit, packed.to(tl.int16), live & (unit < UNITS))
    scale_bits = tl.where(squares < float("inf"), scale.to(tl.int32, bitcast=True) >> 16, 0x7FC0)
    tl.store(target + scale_unit, scale_bits.to(tl.int16), live)
