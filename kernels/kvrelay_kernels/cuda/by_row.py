"""The ops that launch one program for each row."""

from typing import Any

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from kvrelay_kernels import ops
from kvrelay_kernels.cuda.language import (
    Pointer,
    activate,
    count_rows,
    kernel,
    narrow,
    token_of,
    widen,
)
from kvrelay_kernels.cuda.launch import Step, launch
from kvrelay_kernels.cuda.weights import CODE_SLAB, FLOAT_SLAB, decode, form_of

GATHERED = tl.constexpr(2048)  # The columns that a program gathers or maps.


def over_a_row(count: int) -> dict[str, int]:
    width = next_power_of_2(count)
    return {"WIDTH": width, "num_warps": min(max(width // 512, 4), 16)}


def parts_of(norm: ops.Norm | None) -> tuple[torch.Tensor | None, torch.Tensor | None, float]:
    return (norm.weight, norm.bias, float(norm.epsilon)) if norm else (None, None, 0.0)


def run_embed(op: ops.Embed, step: Step) -> None:
    table, batch = op.table, step.batch
    launch(
        *(_embed, (step.rows,), batch.counts, batch.tokens, step.sampled, batch.positions),
        *(table.data, table.headers, op.positions, op.out, float(op.scale)),
        FIRST=op.first_token,
        TOKENS=table.outputs,
        INPUTS=table.inputs,
        **form_of(table),
        **over_a_row(table.inputs),
    )


def run_select_rows(op: ops.SelectRows, step: Step) -> None:
    copy_rows(step, op.x, op.out, sources=step.batch.sources)


def run_add_normed(op: ops.AddNormed, step: Step) -> None:
    copy_rows(step, op.x, op.out, op.norm, ADD=True, SCALE=float(op.scale))


def run_norm_groups(op: ops.NormGroups, step: Step) -> None:
    width, (weight, _, epsilon) = op.x.shape[1], parts_of(op.norm)
    launch(
        *(_norm_groups, (step.rows, width // op.size), step.batch.counts),
        *(op.x, weight, epsilon, op.out),
        STRIDE=width,
        PERIOD=op.sizes["period"],
        SIZE=op.size,
        **over_a_row(op.size),
    )


def run_copy_columns(op: ops.CopyColumns, step: Step) -> None:
    copy_rows(step, op.x, op.out[:, op.at : op.at + op.count], op.norm, FIRST=op.first)


def run_map_columns(op: ops.MapColumns, step: Step) -> None:
    launch(
        *(_map_columns, (step.rows, cdiv(op.count, GATHERED.value)), step.batch.counts),
        *(
            op.x[:, op.first :],
            op.only,
            op.out[:, op.at :],
            *map(float, (op.scale, op.low, op.high)),
        ),
        STRIDE=op.sizes["width"],
        OUT_STRIDE=op.sizes["out_width"],
        COUNT=op.count,
        ACTIVATION=op.activation.name,
        ADD=op.accumulate,
        MULTIPLY=op.multiply,
    )


def run_gather_columns(op: ops.GatherColumns, step: Step) -> None:
    grid = step.rows, cdiv(len(op.sources), GATHERED.value)
    arguments = step.batch.counts, op.x, op.sources, op.out, float(op.missing)
    launch(_gather_columns, grid, *arguments, COUNT=op.sizes["width"], OUT_COUNT=len(op.sources))


def copy_rows(
    step: Step, x: torch.Tensor, out: torch.Tensor, norm: ops.Norm | None = None, **options: Any
) -> None:
    """out = norm(x). The options are those parameters of `_copy_rows` that have a default."""
    grid, width = (step.rows * options.get("TOP_K", 1),), max(x.shape[1], out.shape[1])
    sizes = {"COUNT": x.shape[1], "OUT_COUNT": out.shape[1], "STRIDE": out.stride(0)}
    arguments = step.batch.counts, x, *parts_of(norm), out
    launch(_copy_rows, grid, *arguments, **sizes, **over_a_row(width), **options)


@kernel
def _embed(
    counts: Pointer,
    tokens: Pointer,
    sampled: Pointer,
    positions: Pointer,
    table: Pointer,
    headers: Pointer,
    by_position: Pointer,
    out: Pointer,
    scale: float,
    FIRST: tl.constexpr,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    CODING: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    WORDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= count_rows(counts):
        return
    token, k = token_of(tokens, sampled, row) - FIRST, tl.arange(0, WIDTH)
    held = (k < INPUTS) & (token >= 0) & (token < TOKENS)
    width: tl.constexpr = FLOAT_SLAB if CODING is None else CODE_SLAB
    in_nibbles: tl.constexpr = BITS > 0 and BITS < 8
    slab = k // (2 * width if in_nibbles else width)
    values = tl.load(table + (slab * COLUMNS + token) * width + k % width, held, 0.0)
    if in_nibbles:
        values = values >> k // width % 2 * 4 & 15
    if CODING is not None:
        own, start = headers + tl.where(held, token, 0), tl.where(held, k - k % width, 0)
        values = decode(values, own, start, k % width, CODING, BITS, RUN, WORDS, COLUMNS)
        values = tl.where(held, values, 0.0)
    values = widen(values) * scale
    if by_position is not None:
        values += tl.load(by_position + tl.load(positions + row) * INPUTS + k, held, 0.0)
    tl.store(out + row * INPUTS + k, values, k < INPUTS)


@kernel
def _norm_groups(
    counts: Pointer,
    x: Pointer,
    weight: Pointer,
    epsilon: float,
    out: Pointer,
    STRIDE: tl.constexpr,
    PERIOD: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    if row >= count_rows(counts):
        return
    column = tl.program_id(1) * SIZE + k
    values = tl.load(x + row * STRIDE + column, k < SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + epsilon)
    values *= tl.load(weight + column % PERIOD, k < SIZE, 0.0)
    tl.store(out + row * STRIDE + column, values, k < SIZE)


@kernel
def _copy_rows(
    counts: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    epsilon: float,
    out: Pointer,
    COUNT: tl.constexpr,
    OUT_COUNT: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    sources: Pointer = None,  # Each row's source in x, times SOURCES_PER_ROW.
    order: Pointer = None,  # Each column's source in x.
    SOURCES_PER_ROW: tl.constexpr = 1,
    TOP_K: tl.constexpr = 1,  # The rows of out for each row of the batch.
    FIRST: tl.constexpr = 0,  # The first column to copy. Columns past the end of x are zeros.
    ADD: tl.constexpr = False,
    SCALE: tl.constexpr = 1,  # For the sum.
    weights: Pointer = None,  # A factor for each of the sources.
) -> None:
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    if row >= count_rows(counts) * TOP_K:
        return
    source = row if sources is None else tl.load(sources + row).to(tl.int64) // SOURCES_PER_ROW
    k = place if order is None else tl.load(order + place, place < COUNT, COUNT)
    values = tl.load(x + source * COUNT + k, k < COUNT, 0.0)
    if bias is not None:
        values = tl.where(k < COUNT, values - tl.sum(values) / COUNT, 0.0)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values) / COUNT + epsilon)
        values *= tl.load(weight + k, k < COUNT, 0.0)
    if bias is not None:
        values += tl.load(bias + k, k < COUNT, 0.0)
    if weights is not None:
        values *= tl.load(weights + tl.load(sources + row))
    target = out + row * STRIDE + place - FIRST
    wanted = (place >= FIRST) & (place < FIRST + OUT_COUNT)
    if ADD:
        values = (values + tl.load(target, wanted)) * SCALE
    tl.store(target, narrow(values, out.dtype.element_ty), wanted)


@kernel
def _map_columns(
    counts: Pointer,
    x: Pointer,
    only: Pointer,
    out: Pointer,
    scale: float,
    low: float,
    high: float,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    MULTIPLY: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * GATHERED + tl.arange(0, GATHERED)
    if row >= count_rows(counts):
        return
    if only is not None:  # noqa: SIM102 (the first condition is decided at compile time)
        if tl.load(only + row) == 0:
            return
    wanted, target = column < COUNT, out + row * OUT_STRIDE + column
    y = tl.load(x + row * STRIDE + column, wanted, 0.0) * scale
    y = activate(tl.where(y > high, high, tl.where(y < low, low, y)), ACTIVATION)
    if ADD:
        y += tl.load(target, wanted, 0.0)
    if MULTIPLY:
        y *= tl.load(target, wanted, 0.0)
    tl.store(target, y, wanted)


@kernel
def _gather_columns(
    counts: Pointer,
    x: Pointer,
    sources: Pointer,
    out: Pointer,
    missing: float,
    COUNT: tl.constexpr,
    OUT_COUNT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * GATHERED + tl.arange(0, GATHERED)
    if row >= count_rows(counts):
        return
    source = tl.load(sources + column, column < OUT_COUNT, -1.0).to(tl.int32)
    values = tl.load(x + row * COUNT + source, source >= 0, missing)
    tl.store(out + row * OUT_COUNT + column, values, column < OUT_COUNT)
