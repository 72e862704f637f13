"""Adapters on a GPU, with one program for each row and part of a matrix."""

import torch
import triton.language as tl

from kvrelay_kernels import ops
from kvrelay_kernels.cuda.language import Pointer, count_rows, kernel, widen
from kvrelay_kernels.cuda.launch import Step, launch

RANKS, WIDTH = tl.constexpr(16), tl.constexpr(512)  # The tile of a factor that is loaded at once.


def run_low_rank(op: ops.LowRank, step: Step) -> None:
    table = op.table
    launch(
        *(_low_rank, (step.rows, table.parts), step.batch.counts, step.batch.adapters),
        *(op.x, table.entries, table.starts, op.out),
        INPUTS=table.inputs,
        PARTS=table.parts,
        COLUMNS=table.columns,
        DTYPE=tl.float32 if table.dtype == torch.float32 else tl.bfloat16,
        num_warps=8,
    )


@kernel
def _low_rank(
    counts: Pointer,
    adapters: Pointer,
    x: Pointer,
    entries: Pointer,
    starts: Pointer,
    out: Pointer,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    row, part, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)
    if row >= count_rows(counts):
        return
    adapter = tl.load(adapters + row)
    if adapter < 0:
        return
    entry = entries + (adapter * PARTS + part) * 3
    down = tl.load(entry).to(tl.pointer_type(DTYPE))
    up = tl.load(entry + 1).to(tl.pointer_type(DTYPE))
    rank, first = tl.load(entry + 2), tl.load(starts + part)
    width = tl.load(starts + part + 1) - first
    x, out = x + row * INPUTS, out + row * COLUMNS + first
    for least in range(0, tl.maximum(rank, 1), RANKS):  # With no rank, one turn writes zeros.
        own = least + tl.arange(0, RANKS)[:, None]
        sums = tl.zeros((RANKS, WIDTH), tl.float32)
        for start in range(0, INPUTS, WIDTH):
            k = start + lane[None, :]
            factor = tl.load(down + own * INPUTS + k, (own < rank) & (k < INPUTS), 0.0)
            sums += widen(factor) * tl.load(x + k, k < INPUTS, 0.0)
        shrunk = tl.sum(sums, 1)[:, None]
        for start in range(0, width, WIDTH):
            column = start + lane
            inside = column < width
            factor = tl.load(
                up + own * width + column[None, :], (own < rank) & inside[None, :], 0.0
            )
            before = tl.load(out + column, inside & (least > 0), 0.0)
            tl.store(out + column, before + tl.sum(shrunk * widen(factor), 0), inside)
        tl.debug_barrier()
