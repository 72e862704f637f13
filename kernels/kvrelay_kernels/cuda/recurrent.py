"""The ops with recurrent state. Prefill runs decode's loop over tokens, for the same bits.

The grid has a program for each row. That of a sequence's first row keeps a part of the state in
registers through all of the sequence's rows, and the others return at once.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from kvrelay_kernels import cells, ops
from kvrelay_kernels.cuda.language import Block, Blocks, Pointer, activate, count_rows, kernel
from kvrelay_kernels.cuda.launch import Step, launch

NO_CELL, SAME_SEQUENCE = tl.constexpr(cells.NO_CELL), tl.constexpr(cells.SAME_SEQUENCE)
STRIP, CHANNELS = tl.constexpr(ops.STRIP), tl.constexpr(128)


class Shares(NamedTuple):
    """How states lie in the pool. `struct state_layer` in cpu/csrc/api.h has the same sizes."""

    layers: int
    heads: int
    piece_floats: int
    state_blocks: int
    per_share: int


def run_convolve(op: ops.Convolve, step: Step) -> None:
    taps, channels = op.weights.shape
    launch(
        _convolve,
        (step.rows, cdiv(channels, CHANNELS.value)),
        *_state_of(op, step),
        *(op.x, op.weights, op.bias, op.out),
        SHARES=_shares_of(op),
        WIDTH=channels,
        TAPS=taps,
        ACTIVATION=op.activation.name,
        num_warps=1,
    )


def run_scan(op: ops.Scan, step: Step) -> None:
    launch(
        _scan,
        (step.rows, op.heads, cdiv(op.value_dim, ops.STRIP)),
        *_state_of(op, step),
        *(op.x[0, op.queries_at :], op.x[0, op.keys_at :], op.x[0, op.values_at :], op.gates),
        *(op.log_rates, op.step_bias, op.skip, op.out, float(op.least_step), float(op.most_step)),
        SHARES=_shares_of(op),
        WIDTH=op.x.shape[1],
        KEY_DIM=op.key_dim,
        VALUE_DIM=op.value_dim,
        HEADS_PER_KEY=op.heads_per_key,
        FIRST_HEAD=op.first_head,
        HEADS=op.heads,
        ALL_HEADS=len(op.log_rates),
        DELTA_RULE=op.delta_rule,
        num_warps=4,
    )


def _state_of(op: ops.Convolve | ops.Scan, step: Step) -> tuple[torch.Tensor | int, ...]:
    """The arguments that both kernels begin with."""
    batch, tables = step.batch, op.batch.tables
    by_row = batch.source_cells, batch.target_cells, batch.table_starts
    pool = (
        batch.blocks[(tables.groups - 1) * tables.width :],
        tables.cache.memory.view(torch.float32),
    )
    return batch.counts, *by_row, *pool, op.state.offset


def _shares_of(op: ops.Convolve | ops.Scan) -> Shares:
    layout, state_blocks = op.batch.cache.layout, op.batch.tables.state_blocks
    piece_floats = layout.share_floats // layout.layers
    return Shares(layout.layers, layout.heads, piece_floats, state_blocks, op.state.per_share)


@kernel
def _locate(
    table: Pointer, cell: Block, share: Block, at: Block, wanted: Block, SHARES: tl.constexpr
) -> Block:
    """Where in the pool the floats `at` are, of a share of the state in a cell."""
    piece = at // SHARES.piece_floats
    block = tl.load(table + cell * SHARES.state_blocks + piece // SHARES.layers, wanted, 0)
    layer = block.to(tl.int64) * SHARES.layers + piece % SHARES.layers
    return (layer * SHARES.heads + share) * SHARES.piece_floats + at % SHARES.piece_floats


@kernel
def _goes_on(source_cells: Pointer, row: Block, rows: Block) -> Block:
    return tl.load(source_cells + row, row < rows, NO_CELL) == SAME_SEQUENCE


@kernel
def _softplus(x: Block) -> Block:
    """Dividing by what 1 + small was rounded to keeps the digits of a small result."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, small, tl.log(1 + small) * small / rounded)


@kernel
def _convolve(
    counts: Pointer,
    source_cells: Pointer,
    target_cells: Pointer,
    table_starts: Pointer,
    blocks: Pointer,
    pool: Pointer,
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
    source = tl.load(source_cells + row, row < rows, SAME_SEQUENCE)
    if source == SAME_SEQUENCE:
        return
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    table, inside = blocks + tl.load(table_starts + row), channel < WIDTH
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
        history, target = inputs[1:], tl.load(target_cells + row)
        if target != NO_CELL:
            for tap in tl.static_range(TAPS - 1):
                stored = _locate(table, target, share, at + tap * SHARES.per_share, inside, SHARES)
                tl.store(pool + stored, history[tap], inside)
        row += 1
        going = _goes_on(source_cells, row, rows)


@kernel
def _scan(
    counts: Pointer,
    source_cells: Pointer,
    target_cells: Pointer,
    table_starts: Pointer,
    blocks: Pointer,
    pool: Pointer,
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
    DELTA_RULE: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), count_rows(counts)
    source = tl.load(source_cells + row, row < rows, SAME_SEQUENCE)
    if source == SAME_SEQUENCE:
        return
    own, strip, k = tl.program_id(1), tl.program_id(2), tl.arange(0, next_power_of_2(KEY_DIM))
    head, column = FIRST_HEAD + own, strip * STRIP + tl.arange(0, STRIP)
    table, share = blocks + tl.load(table_starts + row), own // SHARES.per_share
    first = (own % SHARES.per_share * tl.num_programs(2) + strip) * KEY_DIM
    at = offset + (first + k)[:, None] * STRIP + tl.arange(0, STRIP)[None, :]
    inside = tl.broadcast_to((k < KEY_DIM)[:, None], at.shape)
    wanted = inside & (source != NO_CELL)
    matrix = tl.load(pool + _locate(table, source, share, at, wanted, SHARES), wanted, 0.0)
    tl.debug_barrier()  # The state may be stored where it was loaded from.
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + head)
    going = source != SAME_SEQUENCE
    while going:
        dims = row * WIDTH + head // HEADS_PER_KEY * KEY_DIM + k
        query, key = (
            tl.load(queries + dims, k < KEY_DIM, 0.0),
            tl.load(keys + dims, k < KEY_DIM, 0.0),
        )
        value = tl.load(values + row * WIDTH + head * VALUE_DIM + column, column < VALUE_DIM, 0.0)
        gate = gates + row * (2 * ALL_HEADS if DELTA_RULE else ALL_HEADS) + head
        step = tl.minimum(tl.maximum(_softplus(tl.load(gate) + bias), least_step), most_step)
        matrix *= tl.exp(-rate * step)
        if DELTA_RULE:
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            strength = activate(tl.load(gate + ALL_HEADS), "SIGMOID")
            update = (value - tl.sum(matrix * key[:, None], 0)) * strength
        else:
            update = value * step
        matrix = tl.fma(key[:, None], update[None, :], matrix)
        result = tl.sum(matrix * query[:, None], 0)
        if skip is not None:
            result += value * tl.load(skip + head)
        tl.store(out + (row * HEADS + own) * VALUE_DIM + column, result, column < VALUE_DIM)
        target = tl.load(target_cells + row)
        if target != NO_CELL:
            tl.store(pool + _locate(table, target, share, at, inside, SHARES), matrix, inside)
        row += 1
        going = _goes_on(source_cells, row, rows)
