"""Hyper-connections: a layer reads a mix of several residual streams, and adds to each of them."""

import triton.language as tl
from triton import cdiv, next_power_of_2

from kvrelay_kernels import ops
from kvrelay_kernels.cuda.language import Block, Pointer, activate, count_rows, kernel
from kvrelay_kernels.cuda.launch import Step, launch

COLUMNS = tl.constexpr(512)  # What a program takes of each stream.


def run_read_streams(op: ops.ReadStreams, step: Step) -> None:
    _launch(_read_streams, op, step, op.streams)


def run_write_streams(op: ops.WriteStreams, step: Step) -> None:
    _launch(_write_streams, op, step, op.x, ITERATIONS=op.iterations)


def _launch(
    function: object, op: ops.ReadStreams | ops.WriteStreams, step: Step, x: object, **options: int
) -> None:
    width = op.sizes["width"]
    launch(
        *(function, (step.rows, cdiv(width, COLUMNS.value)), step.batch.counts, x, op.mixes),
        *(op.scales, op.bias, float(op.epsilon), op.out),
        WIDTH=width,
        STREAMS=op.sizes["streams_width"] // width,
        MIXES=op.sizes["mixes_width"],
        **options,
    )


@kernel
def _logits(mixes: Pointer, scales: Pointer, bias: Pointer, at: Block, wanted: Block) -> Block:
    return tl.load(mixes + at, wanted, 0.0) * tl.load(scales + at, wanted, 0.0) + tl.load(
        bias + at, wanted, 0.0
    )


@kernel
def _read_streams(
    counts: Pointer,
    streams: Pointer,
    mixes: Pointer,
    scales: Pointer,
    bias: Pointer,
    epsilon: float,
    out: Pointer,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    MIXES: tl.constexpr,
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if row >= count_rows(counts):
        return
    i = tl.arange(0, next_power_of_2(STREAMS))[:, None]
    weights = activate(_logits(mixes + row * MIXES, scales, bias, i, i < STREAMS), "SIGMOID")
    inside = (i < STREAMS) & (k[None, :] < WIDTH)
    values = tl.load(streams + (row * STREAMS + i) * WIDTH + k[None, :], inside, 0.0)
    tl.store(out + row * WIDTH + k, tl.sum(values * (weights + epsilon), 0), k < WIDTH)


@kernel
def _write_streams(
    counts: Pointer,
    x: Pointer,
    mixes: Pointer,
    scales: Pointer,
    bias: Pointer,
    epsilon: float,
    out: Pointer,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    MIXES: tl.constexpr,
    ITERATIONS: tl.constexpr,
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if row >= count_rows(counts):
        return
    stream, mixes = tl.arange(0, next_power_of_2(STREAMS)), mixes + row * MIXES
    i, j = stream[:, None], stream[None, :]
    exists = (i < STREAMS) & (j < STREAMS)
    logits = _logits(mixes, scales, bias, (2 + i) * STREAMS + j, exists)
    logits = tl.where(j < STREAMS, logits, float("-inf"))
    matrix = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    matrix = tl.where(exists, matrix / tl.sum(matrix, 1, keep_dims=True) + epsilon, 0.0)
    for turn in range(ITERATIONS):
        if turn > 0:
            matrix = tl.where(exists, matrix / (tl.sum(matrix, 1, keep_dims=True) + epsilon), 0.0)
        matrix = tl.where(exists, matrix / (tl.sum(matrix, 0, keep_dims=True) + epsilon), 0.0)
    target = out + (row * STREAMS + i) * WIDTH + k[None, :]
    inside = (i < STREAMS) & (k[None, :] < WIDTH)
    mixed = tl.sum(matrix[:, :, None] * tl.load(target, inside, 0.0)[:, None, :], 0)
    of_x = 2 * activate(_logits(mixes, scales, bias, STREAMS + i, i < STREAMS), "SIGMOID")
    mixed += of_x * tl.load(x + row * WIDTH + k, k < WIDTH, 0.0)[None, :]
    tl.debug_barrier()  # It writes where other threads have read.
    tl.store(target, mixed, inside)
