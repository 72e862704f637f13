"""The ops with recurrent state. Prefill runs decode's loop over tokens, for the same bits.

The grid has a program for each row. That of a sequence's first row keeps a part of the state in
registers through all of the sequence's rows, and the others return at once.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from kvrelay_kernels import cells, ops
from kvrelay_kernels.cuda.language import (
    Block,
    Blocks,
    Pointer,
    activate,
    count_rows,
    kernel,
    softplus,
)
from kvrelay_kernels.cuda.launch import Step, launch

NO_CELL, SAME_SEQUENCE = tl.constexpr(cells.NO_CELL), tl.constexpr(cells.SAME_SEQUENCE)
STRIP, CHANNELS = tl.constexpr(ops.STRIP), tl.constexpr(128)

_Recurrent = ops.Compress | ops.Convolve | ops.Scan


class States(NamedTuple):
    """Each row's cells (state slots) and block table, through which its state is found."""

    source_cells: torch.Tensor
    target_cells: torch.Tensor
    table_starts: torch.Tensor
    blocks: torch.Tensor
    pool: torch.Tensor


class Shares(NamedTuple):
    """How states lie in the pool. `struct state_layer` in cpu/csrc/api.h has the same sizes."""

    layers: int
    heads: int
    piece_floats: int
    state_blocks: int
    per_share: int


def run_convolve(op: ops.Convolve, step: Step) -> None:
    taps, channels = op.weights.shape
    _launch(
        *(_convolve, (step.rows, cdiv(channels, CHANNELS.value)), op, step),
        *(op.x, op.weights, op.bias, op.out),
        WIDTH=channels,
        TAPS=taps,
        ACTIVATION=op.activation.name,
        num_warps=1,
    )


def run_compress(op: ops.Compress, step: Step) -> None:
    (rate, width), channels = op.bias.shape, op.sizes["channels"]
    _launch(
        *(_compress, (step.rows, cdiv(channels, CHANNELS.value)), op, step),
        *(step.batch.positions, op.x, op.gates, op.bias, op.out),
        HALVES=width // channels,
        RATE=rate,
        LEAD=op.lead,
        num_warps=1,
    )


def run_scan(op: ops.Scan, step: Step) -> None:
    _launch(
        *(_scan, (step.rows, op.heads, cdiv(op.value_dim, ops.STRIP)), op, step),
        *(op.x[0, op.queries_at :], op.x[0, op.keys_at :], op.x[0, op.values_at :], op.gates),
        *(op.log_rates, op.step_bias, op.skip, op.out, float(op.least_step), float(op.most_step)),
        WIDTH=op.x.shape[1],
        KEY_DIM=op.key_dim,
        VALUE_DIM=op.value_dim,
        HEADS_PER_KEY=op.heads_per_key,
        FIRST_HEAD=op.first_head,
        HEADS=op.heads,
        ALL_HEADS=len(op.log_rates),
        ALL_GATES=len(op.step_bias),
        LEAST_LOG_DECAY=float(op.least_log_decay),
        DELTA_RULE=op.delta_rule,
        num_warps=4,
    )


def _launch(
    function: object,
    grid: tuple[int, ...],
    op: _Recurrent,
    step: Step,
    *rest: object,
    **options: object,
) -> None:
    """Adds the arguments that all of these kernels take."""
    batch, tables, layout = step.batch, op.batch.tables, op.batch.cache.layout
    blocks = batch.blocks[(tables.groups - 1) * tables.width :]
    pool = tables.cache.memory.view(torch.float32)
    states = States(batch.source_cells, batch.target_cells, batch.table_starts, blocks, pool)
    piece = layout.share_floats // layout.layers
    shares = Shares(layout.layers, layout.heads, piece, tables.state_blocks, op.state.per_share)
    launch(function, grid, batch.counts, states, op.state.offset, *rest, SHARES=shares, **options)


@kernel
def _locate(
    table: Pointer, cell: Block, share: Block, at: Block, wanted: Block, SHARES: tl.constexpr
) -> Block:
    """Maps offsets `at` in one KV head's share of the state in `cell` to offsets in the pool."""
    piece = at // SHARES.piece_floats
    block = tl.load(table + cell * SHARES.state_blocks + piece // SHARES.layers, wanted, 0)
    layer = block.to(tl.int64) * SHARES.layers + piece % SHARES.layers
    return (layer * SHARES.heads + share) * SHARES.piece_floats + at % SHARES.piece_floats


@kernel
def _table_of(states: Blocks, row: Block) -> Pointer:
    return states.blocks + tl.load(states.table_starts + row)


@kernel
def _goes_on(states: Blocks, row: Block, rows: Block) -> Block:
    return tl.load(states.source_cells + row, row < rows, NO_CELL) == SAME_SEQUENCE


@kernel
def _convolve(
    counts: Pointer,
    states: Blocks,
    offset: int,
    x: Pointer,
    weights: Pointer,
    bias: Pointer,
    out: Pointer,
    SHARES: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), count_rows(counts)
    source = tl.load(states.source_cells + row, row < rows, SAME_SEQUENCE)
    if source == SAME_SEQUENCE:
        return
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    pool, table, inside = states.pool, _table_of(states, row), channel < WIDTH
    share, at = channel // SHARES.per_share, offset + channel % SHARES.per_share
    history: Blocks = ()
    for tap in tl.static_range(TAPS - 1):
        wanted = inside & (source != NO_CELL)
        place = _locate(table, source, share, at + tap * SHARES.per_share, wanted, SHARES)
        history += (tl.load(pool + place, wanted, 0.0),)
    tl.debug_barrier()  # The state may be stored where it was loaded from.
    going = source != SAME_SEQUENCE
    while going:
        inputs = history + (tl.load(x + row * WIDTH + channel, inside, 0.0),)  # noqa: RUF005
        sums = tl.zeros((CHANNELS,), tl.float32)
        if bias is not None:
            sums = tl.load(bias + channel, inside, 0.0)
        for tap in tl.static_range(TAPS):
            sums = tl.fma(tl.load(weights + tap * WIDTH + channel, inside, 0.0), inputs[tap], sums)
        tl.store(out + row * WIDTH + channel, activate(sums, ACTIVATION), inside)
        history, target = inputs[1:], tl.load(states.target_cells + row)
        if target != NO_CELL:
            for tap in tl.static_range(TAPS - 1):
                stored = _locate(table, target, share, at + tap * SHARES.per_share, inside, SHARES)
                tl.store(pool + stored, history[tap], inside)
        row += 1
        going = _goes_on(states, row, rows)


@kernel
def _compress(
    counts: Pointer,
    states: Blocks,
    offset: int,
    positions: Pointer,
    x: Pointer,
    gates: Pointer,
    bias: Pointer,
    out: Pointer,
    SHARES: tl.constexpr,
    HALVES: tl.constexpr,
    RATE: tl.constexpr,
    LEAD: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), count_rows(counts)
    source = tl.load(states.source_cells + row, row < rows, SAME_SEQUENCE)
    if source == SAME_SEQUENCE:
        return
    channels: tl.constexpr = SHARES.per_share
    half = tl.arange(0, HALVES)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    pool, table, column = states.pool, _table_of(states, row), half * channels + channel[None, :]
    at, inside = offset + column + 2 * half * channels, (channel[None, :] < channels) & (half >= 0)
    wanted = inside & (source != NO_CELL)
    top = tl.load(pool + _locate(table, source, 0, at, wanted, SHARES), wanted, 0.0)
    total = tl.load(pool + _locate(table, source, 0, at + channels, wanted, SHARES), wanted, 0.0)
    sums = tl.load(pool + _locate(table, source, 0, at + 2 * channels, wanted, SHARES), wanted, 0.0)
    tl.debug_barrier()  # The state may be stored where it was loaded from.
    going = source != SAME_SEQUENCE
    while going:
        place = (tl.load(positions + row) + LEAD) % RATE
        if place == 0:
            top, total, sums = _moved_on(top, half), _moved_on(total, half), _moved_on(sums, half)
        own = row * HALVES * channels + column
        gate = tl.load(gates + own, inside, 0.0)
        gate += tl.load(bias + place * HALVES * channels + column, inside, 0.0)
        old = tl.where(total == 0, gate, top)
        top = tl.maximum(old, gate)
        kept, weight = tl.exp(old - top), tl.exp(gate - top)
        total, sums = total * kept + weight, sums * kept + tl.load(x + own, inside, 0.0) * weight
        tl.store(
            out + row * channels + column - half * channels,
            sums / total,
            inside & (half == HALVES - 1),
        )
        target = tl.load(states.target_cells + row)
        if target != NO_CELL:
            tl.store(pool + _locate(table, target, 0, at, inside, SHARES), top, inside)
            tl.store(pool + _locate(table, target, 0, at + channels, inside, SHARES), total, inside)
            tl.store(
                pool + _locate(table, target, 0, at + 2 * channels, inside, SHARES), sums, inside
            )
        row += 1
        going = _goes_on(states, row, rows)


@kernel
def _moved_on(halves: Block, half: Block) -> Block:
    """The second half takes over from the first, which starts again from zero."""
    return tl.where(half == 1, tl.sum(tl.where(half == 0, halves, 0.0), 0, keep_dims=True), 0.0)


@kernel
def _scan(
    counts: Pointer,
    states: Blocks,
    offset: int,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    gates: Pointer,
    log_rates: Pointer,
    step_bias: Pointer,
    skip: Pointer,
    out: Pointer,
    least_step: float,
    most_step: float,
    SHARES: tl.constexpr,
    WIDTH: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    ALL_GATES: tl.constexpr,
    LEAST_LOG_DECAY: tl.constexpr,
    DELTA_RULE: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), count_rows(counts)
    source = tl.load(states.source_cells + row, row < rows, SAME_SEQUENCE)
    if source == SAME_SEQUENCE:
        return
    own, strip, k = tl.program_id(1), tl.program_id(2), tl.arange(0, next_power_of_2(KEY_DIM))
    head, column = FIRST_HEAD + own, strip * STRIP + tl.arange(0, STRIP)
    pool, table, share = states.pool, _table_of(states, row), own // SHARES.per_share
    first = (own % SHARES.per_share * tl.num_programs(2) + strip) * KEY_DIM
    at = offset + (first + k)[:, None] * STRIP + tl.arange(0, STRIP)[None, :]
    inside = tl.broadcast_to((k < KEY_DIM)[:, None], at.shape)
    wanted = inside & (source != NO_CELL)
    matrix = tl.load(pool + _locate(table, source, share, at, wanted, SHARES), wanted, 0.0)
    tl.debug_barrier()  # The state may be stored where it was loaded from.
    gate = head if ALL_GATES == ALL_HEADS else head * KEY_DIM + tl.minimum(k, KEY_DIM - 1)[:, None]
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + gate)
    going = source != SAME_SEQUENCE
    while going:
        dims = row * WIDTH + head // HEADS_PER_KEY * KEY_DIM + k
        query = tl.load(queries + dims, k < KEY_DIM, 0.0)
        key = tl.load(keys + dims, k < KEY_DIM, 0.0)
        value = tl.load(values + row * WIDTH + head * VALUE_DIM + column, column < VALUE_DIM, 0.0)
        of_row = gates + row * (ALL_GATES + ALL_HEADS if DELTA_RULE else ALL_GATES)
        step = tl.minimum(
            tl.maximum(softplus(tl.load(of_row + gate) + bias), least_step), most_step
        )
        if LEAST_LOG_DECAY == 0:
            matrix *= tl.exp(-rate * step)
        else:
            gated = activate(rate * (tl.load(of_row + gate) + bias), "SIGMOID")
            matrix *= tl.exp(LEAST_LOG_DECAY * gated)
        if DELTA_RULE:
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            strength = activate(tl.load(of_row + ALL_GATES + head), "SIGMOID")
            update = (value - tl.sum(matrix * key[:, None], 0)) * strength
        else:
            update = value * step
        matrix = tl.fma(key[:, None], update[None, :], matrix)
        result = tl.sum(matrix * query[:, None], 0)
        if skip is not None:
            result += value * tl.load(skip + head)
        tl.store(out + (row * HEADS + own) * VALUE_DIM + column, result, column < VALUE_DIM)
        target = tl.load(states.target_cells + row)
        if target != NO_CELL:
            tl.store(pool + _locate(table, target, share, at, inside, SHARES), matrix, inside)
        row += 1
        going = _goes_on(states, row, rows)
