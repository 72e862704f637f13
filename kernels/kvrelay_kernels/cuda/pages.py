"""How kernels find a layer's KV in the pool, and load tiles of it."""

from typing import NamedTuple

import torch
import triton.language as tl
from triton import next_power_of_2

from kvrelay_kernels import ops
from kvrelay_kernels.cuda import unpacking
from kvrelay_kernels.cuda.language import Block, Pointer, kernel, narrow
from kvrelay_kernels.cuda.launch import DeviceBatch
from kvrelay_kernels.cuda.unpacking import unpack

OverHeads = ops.RopeStore | ops.Attend | ops.SelectKeys


class Half(NamedTuple):
    """The keys or the values of a layer. Sizes are those of one piece, in elements."""

    dims: int
    width: int
    start: int
    columns: int
    """How many it takes in a tile."""
    format: tuple[int, ...] | None


class Layer(NamedTuple):
    """The constants by which a kernel finds a layer's KV."""

    heads: int
    pieces: int
    span: int
    block_size: int
    block_stride: int
    layer_stride: int
    head_stride: int
    rate: int
    lane: int
    lead: int


def layer_of(op: OverHeads) -> Layer:
    layout = op.batch.cache.layout
    head_stride = layout.slots * sum(layout.widths)
    strides = layout.block_elements, layout.heads * head_stride, head_stride
    return Layer(
        op.kv_heads,
        op.layer.pieces,
        op.layer.span,
        layout.block_size,
        *strides,
        op.layer.rate,
        op.layer.lane,
        op.layer.lead,
    )


def halves_of(op: OverHeads) -> list[Half]:
    layout = op.batch.cache.layout
    least = unpacking.LEAST_COLUMNS if layout.codes else 16
    starts, codes = (0, layout.slots * layout.widths[0]), layout.codes or (None, None)
    return [
        Half(dims, width, start, max(next_power_of_2(dims), least), unpacking.format_of(code))
        for dims, width, start, code in zip(layout.dims, layout.widths, starts, codes, strict=True)
    ]


def tile_columns(op: OverHeads, half: Half) -> int:
    return int(next_power_of_2(op.layer.pieces)) * half.columns


def lookups_of(op: OverHeads) -> list[torch.Tensor | None]:
    """With quantized KV: the tables for unpacking keys and values."""
    codes, device = op.batch.cache.layout.codes or (None, None), op.batch.device
    pairs = zip(codes, halves_of(op), strict=True)
    return [unpacking.lookup_table(c, half.columns, device) if c else None for c, half in pairs]


def elements_of(op: OverHeads) -> torch.Tensor:
    cache, layout = op.batch.cache, op.batch.cache.layout
    return cache.memory[0].view(layout.layers, -1)[op.layer.index].view(layout.element)


def tables_of(op: OverHeads, batch: DeviceBatch) -> tuple[torch.Tensor, torch.Tensor]:
    return batch.table_starts, batch.blocks[op.layer.group * op.batch.tables.width :]


@kernel
def locate(
    table: Pointer, position: Block, piece: Block, KV: tl.constexpr, HALF: tl.constexpr
) -> Block:
    """Where a piece of a token starts. The pieces are numbered through all of the layer's heads."""
    block = tl.load(table + position // KV.block_size).to(tl.int64) * KV.block_stride
    within = piece % KV.span * KV.layer_stride + piece // KV.span * KV.head_stride
    return block + within + HALF.start + position % KV.block_size * HALF.width


@kernel
def tile_dims(lookup: Pointer, KV: tl.constexpr, HALF: tl.constexpr) -> tuple[Block, Block]:
    """The head's dim in each column of a tile, and whether there is one."""
    column = tl.arange(0, next_power_of_2(KV.pieces) * HALF.columns)[None, :]
    piece, dim = column // HALF.columns, column % HALF.columns
    if lookup is not None:
        dim = tl.load(lookup + dim)
    return piece * HALF.dims + dim, (piece < KV.pieces) & (dim < HALF.dims)


@kernel
def load_tile(
    layer: Pointer,
    table: Pointer,
    positions: Block,
    head: Block,
    lookup: Pointer,
    KV: tl.constexpr,
    HALF: tl.constexpr,
) -> Block:
    """One head's keys or values at these positions, with its pieces side by side."""
    pieces: tl.constexpr = next_power_of_2(KV.pieces)
    if lookup is None:
        column = tl.arange(0, pieces * HALF.columns)[None, :]
        piece, dim = column // HALF.columns, column % HALF.columns
        at = locate(table, positions[:, None], head * KV.pieces + piece, KV, HALF)
        return tl.load(layer + at + dim, (piece < KV.pieces) & (dim < HALF.dims), 0.0)
    else:  # noqa: RET505 (Triton would compile what follows a return)
        piece = head * KV.pieces + tl.minimum(tl.arange(0, pieces), KV.pieces - 1)
        at = locate(table, positions[:, None], piece[None, :], KV, HALF)
        tokens = layer + tl.reshape(at, (positions.shape[0] * pieces,))[:, None]
        tile = unpack(tokens, lookup, HALF.format, HALF.columns)
        # Narrowed last, since Triton fails on a reshape that goes straight into a dot.
        return narrow(tl.reshape(tile, (positions.shape[0], pieces * HALF.columns)), tl.bfloat16)
