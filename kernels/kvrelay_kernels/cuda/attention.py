"""Paged attention, with one kernel for prefill and decode.

Keys are taken in tiles and segments at fixed positions. Each segment has its own softmax, and the
segments are merged in order. So a small batch can give them to separate programs and merge them
afterwards, as flash decoding does, with the same bits as one program that takes them all.
"""

import math

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from kvrelay_kernels import ops
from kvrelay_kernels.cuda import pages, quantized_kv
from kvrelay_kernels.cuda.language import (
    Block,
    Pointer,
    activate,
    capped,
    count_rows,
    dot,
    kernel,
    narrow,
)
from kvrelay_kernels.cuda.launch import Step, launch
from kvrelay_kernels.cuda.pages import load_tile, tile_dims
from kvrelay_kernels.cuda.quantized_kv import Vectors

MOST_LANES = 64  # The queries in a program: one KV head's query heads, for some rows.
SEGMENT = tl.constexpr(512)
NO_SCORE = tl.constexpr(-1e30)  # Finite, so that a segment with no visible key weighs zero.
LOG2_E = tl.constexpr(math.log2(math.e))
MAX_HEAD_DIM = 256  # Of a piece.
MOST_ROWS_TO_SPLIT = 32
BLOCK_ROWS = tl.constexpr(ops.MOST_BLOCK_ROWS)


def tile_rows(op: ops.Attend) -> int:
    return 1 if op.selected is not None else max(_lanes(op) // _group(op), 1)


def scratch_bytes(op: ops.Attend) -> int:
    rotated = op.batch.max_rows * op.query_heads * op.key_dim * bool(op.batch.cache.layout.codes)
    return 4 * (_partial_floats(op) + rotated)


def run_attend(op: ops.Attend, step: Step) -> None:
    batch, rows, tiles, scratch, _, gpu, _ = step
    layout, split = op.batch.cache.layout, rows <= MOST_ROWS_TO_SPLIT
    programs = tiles * op.kv_heads * cdiv(_group(op), _lanes(op))
    splits = min(cdiv(4 * gpu.processors, programs), _segments(op)) if split else 1
    key_bytes, (keys, values) = _widest(op) * layout.floats.itemsize, pages.halves_of(op)
    most_keys = 32 if layout.codes else 64  # Unpacking more would spill registers.
    stages = (3 if key_bytes <= 512 else 2) - (gpu.shared_bytes < 128 << 10)
    partials, (key_code, value_code) = scratch.view(torch.float32), layout.codes or (None, None)

    def by_piece(x: torch.Tensor) -> Vectors:
        return Vectors(batch.counts, rows, op.query_heads * op.layer.pieces, x)

    queries, latent = op.queries, op.latent_queries
    if key_code and value_code:
        room = partials[_partial_floats(op) : scratch_bytes(op) // 4].view(op.batch.max_rows, -1)
        queries = quantized_kv.rotate(key_code.rotation, by_piece(queries), room)
        if latent is not None:  # A program reads its own from `out` before it overwrites them.
            latent = quantized_kv.rotate(value_code.rotation, by_piece(latent), op.out)
    seen = {"WINDOW": op.window, "SIGHT": op.sight.name, "LIST": op.sizes["list_width"]}
    launch(
        *(_attend, (programs, splits), batch.counts, batch.tile_starts, batch.positions),
        *(*pages.tables_of(op, batch), queries, latent, op.query_scales),
        *(op.selected, op.ahead, op.sinks),
        *(
            pages.elements_of(op),
            *pages.lookups_of(op),
            op.out,
            op.log_totals,
            partials,
        ),
        SPLIT=split,
        QUERY_HEADS=op.query_heads,
        KV=pages.layer_of(op),
        OF_KEYS=keys,
        OF_VALUES=values,
        STRIDE=queries.stride(0),
        LANES=_lanes(op),
        SEGMENTS=_segments(op),
        KEYS=min(max((16 << 10) // key_bytes, 16), most_keys),
        SCALE=op.scale * LOG2_E.value,
        CAP=op.cap * LOG2_E.value,
        SKIPS_FIRST=op.skips_first,
        **seen,
        num_warps=4 if key_bytes <= 256 else 8,
        num_stages=1 if layout.codes or key_bytes > 1024 else stages,
    )
    if split:
        launch(
            *(_merge_segments, (rows, op.query_heads), batch.counts, batch.positions),
            *(batch.table_starts, op.selected, op.ahead, partials, op.sinks, op.out, op.log_totals),
            QUERY_HEADS=op.query_heads,
            DIMS=op.value_dim,
            PADDED=pages.tile_columns(op, values),
            SEGMENTS=_segments(op),
            **seen,
            num_warps=1,
        )
    if value_code:
        quantized_kv.rotate(value_code.inverse_rotation, by_piece(op.out), op.out)


def run_merge_attended(op: ops.MergeAttended, step: Step) -> None:
    heads, dims = op.sizes["heads"], op.sizes["width"] // op.sizes["heads"]
    tensors = op.x, op.x_log_totals, op.out, op.out_log_totals
    launch(_merge_attended, (step.rows, heads), step.batch.counts, *tensors, DIMS=dims)


def _group(op: ops.Attend) -> int:
    return op.query_heads // op.kv_heads


def _widest(op: ops.Attend) -> int:
    return max(pages.tile_columns(op, half) for half in pages.halves_of(op))


def _lanes(op: ops.Attend) -> int:
    """Fewer for the widest heads, whose queries and sums would not fit."""
    return MOST_LANES if _widest(op) <= MAX_HEAD_DIM else 16


def _segments(op: ops.Attend) -> int:
    return int(cdiv(op.sizes["list_width"] or op.batch.max_context, SEGMENT.value))


def _partial_floats(op: ops.Attend) -> int:
    """Room for each segment of each query: its largest score, its total weight, and its sums."""
    queries = min(op.batch.max_rows, MOST_ROWS_TO_SPLIT) * op.query_heads
    return queries * _segments(op) * (pages.tile_columns(op, pages.halves_of(op)[1]) + 4)


@kernel
def _merge(
    top: Block, total: Block, sums: Block, next_top: Block, next_total: Block, next_sums: Block
) -> tuple[Block, Block, Block]:
    new_top = tl.maximum(top, next_top)
    old, new = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    return new_top, total * old + next_total * new, sums * old[:, None] + next_sums * new[:, None]


@kernel
def _finish(
    top: Block, total: Block, sums: Block, sinks: Pointer, head: Block
) -> tuple[Block, Block]:
    """Returns the outputs, and the logarithms of what they were divided by."""
    if sinks is not None:
        total += tl.exp2(tl.minimum(tl.load(sinks + head) * LOG2_E - top, 72.0))
    total = tl.where(total == 0, 1.0, total)  # It saw nothing.
    return sums / total[:, None], (top + tl.log2(total)) / LOG2_E


@kernel
def _visible(
    counts: Pointer,
    positions: Pointer,
    table_starts: Pointer,
    selected: Pointer,
    ahead: Pointer,
    first: Block,
    row: Block,
    WINDOW: tl.constexpr,
    SIGHT: tl.constexpr,
    LIST: tl.constexpr,
) -> tuple[Block, Block]:
    """The oldest and the latest entry that rows of the same sequence as `first` see."""
    start = tl.load(positions + row)
    latest = tl.load(selected + row.to(tl.int64) * LIST).to(tl.int32) - 1 if LIST else start
    if ahead is not None:
        latest += tl.load(ahead + row).to(tl.int32)
    if SIGHT == "BLOCK" or SIGHT == "WHOLE_BLOCK":
        near = first - BLOCK_ROWS + tl.arange(0, 2 * BLOCK_ROWS)
        near = tl.minimum(tl.maximum(near, 0), tl.load(counts) - 1)
        same = tl.load(table_starts + near) == tl.load(table_starts + first)
        block = tl.load(positions + tl.where(same, near, first))
        start = start * 0 + tl.min(block)
        if SIGHT == "WHOLE_BLOCK":
            latest = latest * 0 + tl.max(block)
    if WINDOW == 0:
        start *= 0
    elif SIGHT == "CHUNKED":
        start = start // WINDOW * WINDOW
    else:
        start = tl.maximum(start + 1 - WINDOW, 0)
    return start, latest


@kernel
def _load_queries(
    heads: Pointer,
    factor: Block,
    live: Block,
    lookup: Pointer,
    KV: tl.constexpr,
    HALF: tl.constexpr,
    FLOATS: tl.constexpr,
) -> Block:
    dim, exists = tile_dims(lookup, KV, HALF)
    return narrow(tl.load(heads[:, None] + dim, live[:, None] & exists, 0.0) * factor, FLOATS)


@kernel
def _attend(
    counts: Pointer,
    tile_starts: Pointer,
    positions: Pointer,
    table_starts: Pointer,
    blocks: Pointer,
    all_queries: Pointer,
    all_latent_queries: Pointer,
    query_scales: Pointer,
    selected: Pointer,
    ahead: Pointer,
    sinks: Pointer,
    layer: Pointer,
    key_lookup: Pointer,
    value_lookup: Pointer,
    out: Pointer,
    log_totals: Pointer,
    partials: Pointer,
    SPLIT: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV: tl.constexpr,
    OF_KEYS: tl.constexpr,
    OF_VALUES: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    SKIPS_FIRST: tl.constexpr,
    WINDOW: tl.constexpr,
    SIGHT: tl.constexpr,
    LIST: tl.constexpr,
) -> None:
    group: tl.constexpr = QUERY_HEADS // KV.heads
    parts: tl.constexpr = (group + LANES - 1) // LANES  # Above 1 only if a tile is one row.
    value_dim: tl.constexpr = KV.pieces * OF_VALUES.dims
    padded: tl.constexpr = next_power_of_2(KV.pieces) * OF_VALUES.columns
    floats: tl.constexpr = layer.dtype.element_ty if key_lookup is None else tl.bfloat16
    count_rows(counts)
    # Long tiles are launched first.
    tile = tl.load(counts + 1) - 1 - tl.program_id(0) // (KV.heads * parts)
    if tile < 0:
        return
    first, end = tl.load(tile_starts + tile), tl.load(tile_starts + tile + 1)
    lane = tl.program_id(0) % parts * LANES + tl.arange(0, LANES)
    kv_head = tl.program_id(0) // parts % KV.heads
    row, head = (first + lane // group).to(tl.int64), kv_head * group + lane % group
    live, query = row < end, row * QUERY_HEADS + head
    position = tl.load(positions + row, live, 0)
    factor = 1.0 if query_scales is None else tl.load(query_scales + position)[:, None]
    heads = all_queries + row * STRIDE + head * (KV.pieces * OF_KEYS.dims)
    queries = _load_queries(heads, factor, live, key_lookup, KV, OF_KEYS, floats)
    if all_latent_queries is not None:
        heads = all_latent_queries + query * value_dim
        latent_queries = _load_queries(heads, factor, live, value_lookup, KV, OF_VALUES, floats)
    own_row, table = tl.minimum(row, end - 1), blocks + tl.load(table_starts + first)
    own_oldest, latest = _visible(
        counts, positions, table_starts, selected, ahead, first, own_row, WINDOW, SIGHT, LIST
    )
    oldest, lowest, length = tl.min(own_oldest), tl.min(latest), tl.max(latest) + 1

    top = tl.full((LANES,), NO_SCORE, tl.float32)
    total, sums = tl.zeros((LANES,), tl.float32), tl.zeros((LANES, padded), tl.float32)
    earliest = oldest // KEYS * KEYS
    own_first = (earliest // SEGMENT + tl.program_id(1)) * SEGMENT
    for begin in range(own_first, length, tl.num_programs(1) * SEGMENT):
        own_top = tl.full((LANES,), NO_SCORE, tl.float32)
        own_total, own_sums = tl.zeros((LANES,), tl.float32), tl.zeros((LANES, padded), tl.float32)
        for start in range(tl.maximum(begin, earliest), tl.minimum(begin + SEGMENT, length), KEYS):
            at = start + tl.arange(0, KEYS)
            # Slots outside these bounds may hold NaN, which a weight of zero would not cancel.
            stored = tl.minimum(tl.maximum(at, oldest) if WINDOW else at, length - 1).to(tl.uint32)
            if LIST:
                stored = tl.load(selected + first.to(tl.int64) * LIST + 1 + stored).to(tl.uint32)
            key_tile = load_tile(layer, table, stored, kv_head, key_lookup, KV, OF_KEYS)
            value_tile = load_tile(layer, table, stored, kv_head, value_lookup, KV, OF_VALUES)
            scores = dot(queries, tl.trans(key_tile), tl.zeros((LANES, KEYS), tl.float32))
            if all_latent_queries is not None:
                scores = dot(latent_queries, tl.trans(value_tile), scores)
            scores = capped(scores, CAP / SCALE)
            if WINDOW:
                within = at[None, :] >= own_oldest[:, None]
                scores = tl.where(within, scores, float("-inf"))
            if SKIPS_FIRST:
                scores = tl.where(at[None, :] > 0, scores, float("-inf"))
            if start + KEYS > lowest + 1:
                scores = tl.where(at[None, :] <= latest[:, None], scores, float("-inf"))
            new_top = tl.maximum(own_top, tl.max(scores, 1) * SCALE)
            weights = tl.exp2(tl.fma(scores, SCALE, -new_top[:, None]))
            rescale = tl.exp2(own_top - new_top)
            own_top, own_total = new_top, own_total * rescale + tl.sum(weights, 1)
            own_sums = dot(narrow(weights, floats), value_tile, own_sums * rescale[:, None])
        if SPLIT:
            dim, exists = tile_dims(value_lookup, KV, OF_VALUES)
            partial = partials + (query * SEGMENTS + begin // SEGMENT) * (padded + 4)
            tl.store(partial[:, None] + dim, own_sums, live[:, None] & exists)
            tl.store(partial + padded, own_top, live)
            tl.store(partial + padded + 1, own_total, live)
        else:
            top, total, sums = _merge(top, total, sums, own_top, own_total, own_sums)
    if not SPLIT:
        dim, exists = tile_dims(value_lookup, KV, OF_VALUES)
        target = out + (query * value_dim)[:, None] + dim
        outputs, logs = _finish(top, total, sums, sinks, head)
        tl.store(target, outputs, live[:, None] & exists)
        if log_totals is not None:
            tl.store(log_totals + query, logs, live)


@kernel
def _merge_segments(
    counts: Pointer,
    positions: Pointer,
    table_starts: Pointer,
    selected: Pointer,
    ahead: Pointer,
    partials: Pointer,
    sinks: Pointer,
    out: Pointer,
    log_totals: Pointer,
    QUERY_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    PADDED: tl.constexpr,
    SEGMENTS: tl.constexpr,
    WINDOW: tl.constexpr,
    SIGHT: tl.constexpr,
    LIST: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= count_rows(counts):
        return
    head = tl.program_id(1) + tl.arange(0, 1)
    query, dim = row * QUERY_HEADS + head, tl.arange(0, PADDED)[None, :]
    top = tl.full((1,), NO_SCORE, tl.float32)
    total, sums = tl.zeros((1,), tl.float32), tl.zeros((1, PADDED), tl.float32)
    oldest, latest = _visible(
        counts, positions, table_starts, selected, ahead, row, row, WINDOW, SIGHT, LIST
    )
    for segment in range(oldest // SEGMENT, (latest + SEGMENT) // SEGMENT):
        partial = partials + (query * SEGMENTS + segment) * (PADDED + 4)
        own_top, own_total = tl.load(partial + PADDED), tl.load(partial + PADDED + 1)
        top, total, sums = _merge(
            top, total, sums, own_top, own_total, tl.load(partial[:, None] + dim)
        )
    target = out + (query * DIMS)[:, None] + dim
    outputs, logs = _finish(top, total, sums, sinks, head)
    tl.store(target, outputs, dim < DIMS)
    if log_totals is not None:
        tl.store(log_totals + query, logs)


@kernel
def _merge_attended(
    counts: Pointer,
    x: Pointer,
    x_logs: Pointer,
    out: Pointer,
    out_logs: Pointer,
    DIMS: tl.constexpr,
) -> None:
    row, dim = tl.program_id(0).to(tl.int64), tl.arange(0, next_power_of_2(DIMS))
    if row >= count_rows(counts):
        return
    head = row * tl.num_programs(1) + tl.program_id(1)
    above, at = tl.load(x_logs + head) - tl.load(out_logs + head), head * DIMS + dim
    own = tl.load(out + at, dim < DIMS) * activate(-above, "SIGMOID")
    tl.store(out + at, own + tl.load(x + at, dim < DIMS) * activate(above, "SIGMOID"), dim < DIMS)
