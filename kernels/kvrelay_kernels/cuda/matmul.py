"""Weights on a GPU, and the ops that read them.

Whatever the tile, an output is one sum along K, in steps of DEPTH. No tile has under 64 rows,
since a smaller one would take another instruction on some GPUs.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton.language as tl

from kvrelay_kernels import int8, ops
from kvrelay_kernels.checks import require
from kvrelay_kernels.cuda.device_batch import DeviceBatch
from kvrelay_kernels.cuda.language import (
    Pointer,
    divide_up,
    dot,
    kernel,
    launch,
    narrow,
    power_of_two,
    widen,
)

if TYPE_CHECKING:
    from kvrelay_kernels.cuda.devices import Gpu

DEPTH = tl.constexpr(int8.RUN)
PANEL = 256  # The widest tile. Weights are padded to it, so that their loads need no mask.
MOST_STAGES = 8


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


TILES = (Tile(128, 256, 8), Tile(128, 128, 8), Tile(128, 64, 4), Tile(64, 64, 4), Tile(64, 32, 4))


def pack(
    weight: torch.Tensor, bias: torch.Tensor | None, gated: bool, dtype: torch.dtype
) -> ops.Matrix:
    """As [column][K]. A gate's column lies beside the one that it gates."""
    inputs, outputs = ops.matrix_shape(weight, bias, gated)

    def padded(columns: torch.Tensor, width: int) -> torch.Tensor:
        parts = columns.reshape(1 + gated, outputs, -1).transpose(0, 1)
        whole = columns.new_zeros((divide_up(len(columns), PANEL) * PANEL, width))
        whole[: len(columns)].unflatten(0, (outputs, -1))[..., : parts.shape[2]] = parts
        return whole

    if bias is not None:
        bias = padded(bias.to(weight.device, torch.float32), 1).flatten()
    if dtype != torch.int8:
        return ops.Matrix(padded(weight.to(dtype), _depth(inputs)), bias, inputs, outputs, gated)
    values, scales = int8.quantize(padded(weight, _depth(inputs)))
    return ops.Matrix(values.flatten(1), bias, inputs, outputs, gated, scales.T.contiguous())


def check_packed(matrix: ops.Matrix, device: torch.device) -> None:
    columns = divide_up(matrix.outputs * (1 + matrix.gated), PANEL) * PANEL
    ours = matrix.data.shape == (columns, _depth(matrix.inputs)) and matrix.data.device == device
    require(ours, "the matrix was not packed by these kernels")


def scratch_bytes(op: ops.Matmul) -> int:
    return op.batch.max_rows * _depth(op.weights.inputs) * _left_dtype(op.weights).itemsize


def choose_tile(gpu: "Gpu", rows: int, columns: int, dtype: torch.dtype) -> tuple[Tile, int]:
    """The largest that still gives every processor work, and how many steps it loads ahead."""
    # int8 takes a second set of sums, and float32 has no tensor cores.
    most_sums = {torch.int8: 128 * 128, torch.float32: 64 * 32}.get(dtype, 128 * 256)
    for tile in TILES:
        stage_bytes = (tile.rows + tile.columns) * DEPTH.value * max(dtype.itemsize, 2)
        stages = min((gpu.shared_bytes - (16 << 10)) // stage_bytes, MOST_STAGES)
        programs = divide_up(rows, tile.rows) * divide_up(columns, tile.columns)
        fits = tile.rows <= max(rows, 64) and tile.rows * tile.columns <= most_sums and stages >= 3
        if fits and programs >= 0.9 * gpu.processors:
            break
    # With work for several programs on each processor, they hide each other's waits.
    return tile, min(stages, 4) if programs > 2 * gpu.processors else stages


def matmul(
    op: ops.Matmul, batch: DeviceBatch, rows: int, scratch: torch.Tensor, gpu: "Gpu"
) -> None:
    weights, norm = op.weights, op.norm
    left, depth = scratch.view(_left_dtype(weights)), _depth(weights.inputs)
    width = power_of_two(depth)
    launch(
        *(_prepare, (rows,), batch.counts, op.x, norm.weight if norm else None, left),
        EPSILON=norm.epsilon if norm else 0.0,
        INPUTS=weights.inputs,
        PADDED=depth,
        WIDTH=width,
        num_warps=min(max(width // 512, 4), 16),
    )
    columns = weights.outputs * (1 + weights.gated)
    tile, stages = choose_tile(gpu, power_of_two(rows), columns, weights.data.dtype)
    grid = divide_up(rows, tile.rows), divide_up(columns, tile.columns)
    launch(
        *(_multiply, grid, batch.counts, left, weights.data, weights.scales, weights.bias, op.out),
        PADDED=depth,
        COLUMNS=len(weights.data),
        OUTPUTS=weights.outputs,
        GATED=weights.gated,
        ACCUMULATE=op.accumulate,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        num_warps=tile.warps,
        num_stages=stages,
    )


def embed(op: ops.Embed, batch: DeviceBatch, rows: int) -> None:
    table = op.table
    launch(
        *(_embed, (rows,), batch.counts, batch.tokens, table.data, table.scales, op.out),
        FIRST=op.first_token,
        TOKENS=table.outputs,
        COLUMNS=len(table.data),
        INPUTS=table.inputs,
        PADDED=_depth(table.inputs),
        WIDTH=power_of_two(table.inputs),
    )


def select_rows(op: ops.SelectRows, batch: DeviceBatch, rows: int) -> None:
    count = op.x.shape[1]
    arguments = batch.counts, batch.sources, op.x, op.out
    launch(_select_rows, (rows,), *arguments, COUNT=count, WIDTH=power_of_two(count))


def _depth(inputs: int) -> int:
    return divide_up(inputs, int8.RUN) * int8.RUN


def _left_dtype(weights: ops.Matrix) -> torch.dtype:
    return torch.bfloat16 if weights.data.dtype == torch.int8 else weights.data.dtype


@kernel
def _prepare(
    counts: Pointer,
    x: Pointer,
    norm: Pointer,
    left: Pointer,
    EPSILON: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Norms and rounds a row once, and not in each of the tiles that read it."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts):
        return
    k = tl.arange(0, WIDTH)
    values = tl.load(x + row * INPUTS + k, k < INPUTS, 0.0)
    if norm is not None:
        values *= tl.rsqrt(tl.sum(values * values) / INPUTS + EPSILON)
        values *= tl.load(norm + k, k < INPUTS, 0.0)
    tl.store(left + row * PADDED + k, narrow(values, left.dtype.element_ty), k < PADDED)


@kernel
def _multiply(
    counts: Pointer,
    left: Pointer,
    weights: Pointer,
    scales: Pointer,
    bias: Pointer,
    out: Pointer,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    count = tl.load(counts)
    if tl.program_id(0) * TILE_ROWS >= count:
        return
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    k = tl.arange(0, DEPTH)
    inputs = left + row * PADDED + k[None, :]
    panel = weights + column.to(tl.int64) * PADDED + k[:, None]
    live = row < count
    sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for step in range(PADDED // DEPTH):
        a, b = tl.load(inputs + step * DEPTH, live, 0.0), tl.load(panel + step * DEPTH)
        if scales is None:
            sums = dot(a, b, sums)
        else:
            exact = narrow(b.to(tl.float32), tl.bfloat16)
            run = dot(a, exact, tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32))
            sums = tl.fma(run, widen(tl.load(scales + step * COLUMNS + column)), sums)
    if bias is not None:
        sums += tl.load(bias + column)
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        sums = gate / (1 + tl.exp(-gate)) * up
    output = tl.program_id(1) * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    target, wanted = out + row * OUTPUTS + output, live & (output < OUTPUTS)
    if ACCUMULATE:
        sums += tl.load(target, wanted)
    tl.store(target, sums, wanted)


@kernel
def _embed(
    counts: Pointer,
    tokens: Pointer,
    table: Pointer,
    scales: Pointer,
    out: Pointer,
    FIRST: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts):
        return
    token, k = tl.load(tokens + row).to(tl.int64) - FIRST, tl.arange(0, WIDTH)
    held = (k < INPUTS) & (token >= 0) & (token < TOKENS)
    values = widen(tl.load(table + token * PADDED + k, held, 0.0))
    if scales is not None:
        values *= widen(tl.load(scales + k // DEPTH * COLUMNS + token, held, 0.0))
    tl.store(out + row * INPUTS + k, values, k < INPUTS)


@kernel
def _select_rows(
    counts: Pointer,
    sources: Pointer,
    x: Pointer,
    out: Pointer,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts):
        return
    source, k = tl.load(sources + row).to(tl.int64), tl.arange(0, WIDTH)
    tl.store(out + row * COUNT + k, tl.load(x + source * COUNT + k, k < COUNT), k < COUNT)
