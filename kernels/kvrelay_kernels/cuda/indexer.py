"""The indexer of sparse attention: scores every entry for a row, and selects the best."""

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from kvrelay_kernels import ops
from kvrelay_kernels.cuda import pages, quantized_kv
from kvrelay_kernels.cuda.language import Block, Pointer, count_rows, dot, kernel, narrow
from kvrelay_kernels.cuda.launch import Step, launch
from kvrelay_kernels.cuda.pages import load_tile, tile_dims
from kvrelay_kernels.cuda.quantized_kv import Vectors

ROWS_AT_ONCE = 256  # So that their scores need little memory.
KEYS, SCORES = tl.constexpr(32), tl.constexpr(1024)  # What a program takes at once.


def scratch_bytes(op: ops.SelectKeys) -> int:
    rotated = op.batch.max_rows * op.values_width * bool(op.batch.cache.layout.codes)
    return 4 * (_score_count(op) + rotated)


def run_select_keys(op: ops.SelectKeys, step: Step) -> None:
    batch, queries, ranks = step.batch, op.queries, step.scratch.view(torch.int32)
    sizes = {"KV": pages.layer_of(op), "CONTEXT": op.batch.max_context, "TOP_K": op.top_k}
    if queries is not None and (codes := op.batch.cache.layout.codes):
        room = ranks[_score_count(op) :][: queries.numel()].view(torch.float32).view_as(queries)
        pieces = Vectors(batch.counts, step.rows, op.query_heads * op.layer.pieces, queries)
        queries = quantized_kv.rotate(codes[1].rotation, pieces, room)
    for first in range(0, step.rows, ROWS_AT_ONCE):
        rows = min(step.rows - first, ROWS_AT_ONCE)
        if queries is not None:
            launch(
                *(_rank, (rows, cdiv(4 * step.gpu.processors, rows)), batch.counts, first),
                *(batch.positions, *pages.tables_of(op, batch), queries, op.weights),
                *(pages.elements_of(op), pages.lookups_of(op)[1], ranks),
                HALF=pages.halves_of(op)[1],
                HEADS=op.query_heads,
                LANES=max(next_power_of_2(op.query_heads), 16),
                KEEPS_FIRST=op.keeps_first,
                **sizes,
            )
        launch(
            *(_select, (rows,), batch.counts, first, batch.positions, ranks, op.out),
            GROUP=op.layer.rate if op.whole_groups else 1,
            **sizes,
        )


def _score_count(op: ops.SelectKeys) -> int:
    return int(cdiv(min(op.batch.max_rows, ROWS_AT_ONCE) * op.batch.max_context, 4)) * 4


@kernel
def _rank(
    counts: Pointer,
    first_row: int,
    positions: Pointer,
    table_starts: Pointer,
    blocks: Pointer,
    all_queries: Pointer,
    all_weights: Pointer,
    layer: Pointer,
    lookup: Pointer,
    ranks: Pointer,
    KV: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    KEEPS_FIRST: tl.constexpr,
    CONTEXT: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Writes each entry's score as an integer that orders as it does."""
    row, head = (first_row + tl.program_id(0)).to(tl.int64), tl.arange(0, LANES)[:, None]
    length = (tl.load(positions + row, row < count_rows(counts), 0) + 1 + KV.lead) // KV.rate
    if length <= TOP_K:
        return
    floats: tl.constexpr = layer.dtype.element_ty if lookup is None else tl.bfloat16
    dim, exists = tile_dims(lookup, KV, HALF)
    queries = all_queries + (row * HEADS + head) * (KV.pieces * HALF.dims) + dim
    queries = narrow(tl.load(queries, (head < HEADS) & exists, 0.0), floats)
    weights = tl.load(all_weights + row * HEADS + head, head < HEADS, 0.0)
    table = blocks + tl.load(table_starts + row)
    for start in range(tl.program_id(1) * KEYS, length, tl.num_programs(1) * KEYS):
        at = start + tl.arange(0, KEYS)
        stored = tl.minimum(at + 1, length) * KV.rate - 1 - KV.lead - KV.lane
        keys = load_tile(layer, table, stored, 0, lookup, KV, HALF)
        scores = dot(queries, tl.trans(keys), tl.zeros((LANES, KEYS), tl.float32))
        score = tl.sum(tl.maximum(scores, 0.0) * weights, 0)
        bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
        rank = bits ^ (bits >> 31 & 0x7FFFFFFF)
        if KEEPS_FIRST:
            rank = tl.where(at == 0, 0x7FFFFFFF, rank)
        tl.store(ranks + tl.program_id(0).to(tl.int64) * CONTEXT + at, rank, at < length)


@kernel
def _count_from(ranks: Pointer, length: Block, bounds: Block) -> Block:
    """How many ranks reach each bound."""
    counts = tl.zeros(bounds.shape, tl.int32)
    for start in range(0, length, SCORES):
        at = start + tl.arange(0, SCORES)[None, :]
        reached = (at < length) & (tl.load(ranks + at, at < length, 0) >= bounds[:, None])
        counts += tl.sum(reached.to(tl.int32), 1)
    return counts


@kernel
def _lowest_chosen(ranks: Pointer, length: Block, TOP_K: tl.constexpr) -> tuple[Block, Block]:
    """Finds that rank four bits at a time. Also returns how many of just that rank are chosen."""
    lowest, above = tl.full((), -(1 << 31), tl.int64), tl.zeros((), tl.int32)
    for shift in tl.static_range(28, -4, -4):
        bounds = lowest + (tl.arange(0, 16).to(tl.int64) << shift)
        reaching = _count_from(ranks, length, bounds.to(tl.int32))
        lowest = tl.max(tl.where(reaching >= TOP_K, bounds, lowest))
        above = tl.maximum(above, tl.max(tl.where(reaching < TOP_K, reaching, 0)))
    return lowest, TOP_K - above


@kernel
def _select(
    counts: Pointer,
    first_row: int,
    positions: Pointer,
    ranks: Pointer,
    out: Pointer,
    GROUP: tl.constexpr,
    KV: tl.constexpr,
    CONTEXT: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    row = (first_row + tl.program_id(0)).to(tl.int64)
    if row >= count_rows(counts):
        return
    tokens, out = tl.load(positions + row) + 1 + KV.lead, out + row * ((TOP_K + 1) * GROUP)
    length, ranks = tokens // KV.rate, ranks + tl.program_id(0).to(tl.int64) * CONTEXT
    scored = tl.where(length > TOP_K, length, 0)
    lowest, ties = _lowest_chosen(ranks, scored, TOP_K)
    written = tl.full((), -KV.lead if GROUP > 1 else 0, tl.int32)
    for start in range(0, length, SCORES):
        at = start + tl.arange(0, SCORES)
        rank = tl.load(ranks + at, at < scored, 0x7FFFFFFF)
        tied = ((at < length) & (rank == lowest)).to(tl.int32)
        chosen = ((at < length) & (rank > lowest)) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))
        place = 1 + written + (tl.cumsum(chosen.to(tl.int32), 0) - 1) * GROUP
        first = (at * GROUP if GROUP > 1 else (at + 1) * KV.rate - 1 - KV.lane) - KV.lead
        for offset in range(GROUP):
            position = first + offset
            tl.store(out + place + offset, position.to(tl.float32), chosen & (position >= 0))
        ties, written = ties - tl.sum(tied), written + tl.sum(chosen.to(tl.int32)) * GROUP
    tail, rest = tl.arange(0, next_power_of_2(GROUP)), tokens % GROUP
    tl.store(out + 1 + written + tail, (tokens - KV.lead - rest + tail).to(tl.float32), tail < rest)
    tl.store(out, (written + rest).to(tl.float32))
