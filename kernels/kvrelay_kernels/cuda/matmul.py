"""Matmul on a GPU. With any tile, an output is one sum along K by the same instruction.

The weights are the left operand, because that one may come from registers, where quantized weights
are unpacked, and the right one may be as narrow as a small batch.
"""

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from kvrelay_kernels import ops
from kvrelay_kernels.cuda.by_row import copy_rows
from kvrelay_kernels.cuda.experts import find_tile
from kvrelay_kernels.cuda.language import (
    HOPPER,
    Pointer,
    activate,
    capped,
    count_rows,
    dot,
    kernel,
    narrow,
)
from kvrelay_kernels.cuda.launch import Step, Tile, launch
from kvrelay_kernels.cuda.weights import (
    CODE_SLAB,
    FLOAT_SLAB,
    decode,
    form_of,
    padded_inputs,
)
from kvrelay_kernels.matrix import Matrix

MOST_STAGES, LEAST_STAGES = 8, 3
LEAST_ROWS_FOR_TMA = 128  # Smaller tiles are memory-bound, and plain loads start sooner.


TILES = (
    Tile(128, 256, 8),
    Tile(128, 128, 8),
    Tile(64, 64, 4),
    Tile(32, 64, 4, 2),
    Tile(16, 64, 4, 2),
)


def scratch_bytes(op: ops.Matmul) -> int:
    return len(op.out) * padded_inputs(op.weights) * _input_dtype(op.weights).itemsize


def tiles_for(op: ops.Matmul, step: Step) -> list[Tile]:
    """Those that fit the GPU and the step, the largest first, each with its pipeline stages."""
    gpu, size, tiles = step.gpu, _input_dtype(op.weights).itemsize, []
    most_sums = 64 * 32 if size == 4 else 128 * 256  # float32 has no tensor cores.
    if op.added is not None:  # What adapters add takes as many registers as the sums.
        most_sums = min(most_sums, 128 * 128)
    for tile in TILES:
        stage_bytes = (tile.rows + tile.columns) * FLOAT_SLAB.value * tile.unroll * size
        stages = (gpu.shared_bytes - (16 << 10)) // stage_bytes
        fits = tile.rows <= max(_rows_each(op, step), 16) and tile.rows * tile.columns <= most_sums
        if (fits and stages >= LEAST_STAGES) or tile is TILES[-1]:
            # With more programs than SMs, fewer stages let two share an SM and hide their stalls.
            shares = gpu.processors < _programs(op, step, tile) and stages // 2 >= LEAST_STAGES
            tiles.append(tile._replace(stages=min(stages // 2 if shares else stages, MOST_STAGES)))
    return tiles


def choose_tile(op: ops.Matmul, step: Step) -> Tile:
    """The one that was timed as the fastest, or else the largest that gives every SM work."""
    if tuned := step.tuned.get((op, next_power_of_2(step.rows))):
        return tuned
    tiles, least = tiles_for(op, step), 0.7 * step.gpu.processors
    return next((tile for tile in tiles if _programs(op, step, tile) >= least), tiles[-1])


def run_matmul(op: ops.Matmul, step: Step) -> None:
    run_with_tile(op, step, choose_tile(op, step))


def run_with_tile(op: ops.Matmul, step: Step, tile: Tile) -> None:
    batch, gpu = step.batch, step.gpu
    weights, routes, assignments = op.weights, op.routes, step.rows * op.top_k
    padded = padded_inputs(weights)
    inputs = step.scratch.view(_input_dtype(weights))[: assignments * padded].view(
        assignments, padded
    )
    order, starts = (routes.order, routes.starts) if routes else (None, None)
    # Each row is gathered, normalized and rounded once, and not in every tile that reads it.
    gather = {"sources": order, "order": weights.order, "SOURCES_PER_ROW": op.assignments_per_input}
    gather |= {"weights": routes.weights if routes and op.weighs_inputs else None}
    copy_rows(step, op.x, inputs, op.norm, TOP_K=op.top_k, **gather)
    columns = weights.outputs * (1 + weights.gated)
    grid = cdiv(assignments, tile.rows) + _busy_experts(op, step) - 1, cdiv(columns, tile.columns)
    operands = inputs, weights.data
    if by_tma := gpu.capability >= HOPPER.value and tile.rows >= LEAST_ROWS_FOR_TMA:
        slab = weights.data.shape[2]
        operands = (
            TensorDescriptor.from_tensor(inputs, [tile.rows, slab]),
            TensorDescriptor.from_tensor(weights.data.flatten(0, 1), [tile.columns, slab]),
        )
    launch(
        *(_multiply, grid, batch.counts, *operands, weights.headers, weights.factors),
        *(weights.bias, op.added, batch.adapters, order, starts, op.out),
        **form_of(weights),
        PADDED=padded,
        OUTPUTS=weights.outputs,
        EXPERTS=weights.experts,
        GATED=weights.gated,
        ACTIVATION=op.activation.name,
        LIMIT=float(op.limit),
        UP_OFFSET=float(op.up_offset),
        CAP=float(op.cap),
        SCALE=float(op.scale),
        ACCUMULATE=op.accumulate,
        MULTIPLY=op.multiply,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        UNROLL=tile.unroll,
        BY_TMA=by_tma,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _busy_experts(op: ops.Matmul, step: Step) -> int:
    return min(step.rows * op.top_k, op.weights.experts)


def _rows_each(op: ops.Matmul, step: Step) -> int:
    return int(next_power_of_2(step.rows) * op.top_k // _busy_experts(op, step))


def _programs(op: ops.Matmul, step: Step, tile: Tile) -> int:
    columns = op.weights.outputs * (1 + op.weights.gated) * _busy_experts(op, step)
    return int(cdiv(_rows_each(op, step), tile.rows) * cdiv(columns, tile.columns))


def _input_dtype(weights: Matrix) -> torch.dtype:
    return torch.bfloat16 if weights.run else weights.data.dtype


@kernel
def _multiply(
    counts: Pointer,
    inputs: Pointer,
    weights: Pointer,
    headers: Pointer,
    factors: Pointer,
    bias: Pointer,
    added: Pointer,
    adapters: Pointer,
    sorted_rows: Pointer,
    starts: Pointer,
    out: Pointer,
    CODING: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    WORDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    CAP: tl.constexpr,
    SCALE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    MULTIPLY: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    BY_TMA: tl.constexpr,
) -> None:
    expert, first, end = 0, tl.program_id(0) * TILE_ROWS, count_rows(counts)
    if starts is not None:
        expert, first, end = find_tile(starts, tl.program_id(0), EXPERTS, TILE_ROWS)
    if first >= end:
        return
    row = (first + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    first_column = expert * (COLUMNS // EXPERTS) + tl.program_id(1) * TILE_COLUMNS
    column = first_column + tl.arange(0, TILE_COLUMNS)[:, None]
    width: tl.constexpr = FLOAT_SLAB if CODING is None else CODE_SLAB
    parts: tl.constexpr = 2 if BITS > 0 and BITS < 8 else 1
    k, live = tl.arange(0, width)[None, :], row < end
    if not BY_TMA:
        inputs, weights = inputs + row * PADDED + k, weights + column * width + k
    sums = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
    for slab in tl.range(PADDED // (parts * width), loop_unroll_factor=UNROLL):
        if BY_TMA:
            stored = weights.load([slab * COLUMNS + first_column, 0])
        else:
            stored = tl.load(weights + tl.cast(slab, tl.int64) * (COLUMNS * width))
        for part in tl.static_range(parts):
            start, tile = (slab * parts + part) * width, stored
            if CODING is not None:
                codes = stored >> 4 * part & 15 if parts == 2 else stored
                tile = decode(codes, headers + column, start, k, CODING, BITS, RUN, WORDS, COLUMNS)
                tile = narrow(tile, tl.bfloat16)
            x = inputs.load([first, start]) if BY_TMA else tl.load(inputs + start, live, 0.0)
            sums = dot(tile, tl.trans(x), sums)
    if factors is not None:
        sums *= tl.load(factors + column)
    if bias is not None:
        sums += tl.load(bias + column)
    results = tl.trans(sums)
    if added is not None:  # A gated matrix has the gate's and up's columns in turns.
        halves: tl.constexpr = 2 if GATED else 1
        place = first_column + tl.arange(0, TILE_COLUMNS)[None, :]
        adapted = (tl.load(adapters + row, live, -1) >= 0) & (place < halves * OUTPUTS)
        source = added + (row * halves + place % halves) * OUTPUTS + place // halves
        results = tl.where(adapted, results + tl.load(source, adapted, 0.0), results)
    if GATED:
        gate, up = tl.split(tl.reshape(results, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        if LIMIT > 0:
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + UP_OFFSET
        results = activate(gate, ACTIVATION) * up
    else:
        results = activate(results, ACTIVATION)
    results = capped(results, CAP)
    if SCALE != 1:
        results *= SCALE
    if sorted_rows is not None:
        row = tl.load(sorted_rows + row, live, 0).to(tl.int64)
    # Half at a time, or the old values would not fit in the registers beside the new.
    half: tl.constexpr = results.shape[1] // 2
    by_half = tl.split(tl.permute(tl.reshape(results, (TILE_ROWS, 2, half)), (0, 2, 1)))
    for index in tl.static_range(2):
        output, own = (2 * tl.program_id(1) + index) * half + tl.arange(0, half), by_half[index]
        target, wanted = out + row * OUTPUTS + output[None, :], live & (output[None, :] < OUTPUTS)
        if MULTIPLY:
            own *= tl.load(target, wanted)
        if ACCUMULATE:
            own += tl.load(target, wanted)
        tl.store(target, own, wanted)
