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
from kvrelay_kernels.cuda import quantized_kv, unpacking
from kvrelay_kernels.cuda.by_row import parts_of
from kvrelay_kernels.cuda.language import Block, Pointer, capped, count_rows, dot, kernel, narrow
from kvrelay_kernels.cuda.launch import DeviceBatch, Step, launch
from kvrelay_kernels.cuda.quantized_kv import Pages, Vectors
from kvrelay_kernels.cuda.unpacking import unpack

LANES = tl.constexpr(64)  # The queries in a program: one KV head's query heads, for some rows.
SEGMENT = tl.constexpr(512)
NO_SCORE = tl.constexpr(-1e30)  # Finite, so that a segment with no visible key weighs zero.
MAX_HEAD_DIM = 256
MOST_ROWS_TO_SPLIT = 32
ROPE_HEADS = tl.constexpr(16)


def tile_rows(op: ops.Attend) -> int:
    return int(LANES.value) // (op.query_heads // op.batch.cache.layout.heads)


def scratch_bytes(op: ops.Attend) -> int:
    """Room for each segment of each query: its largest score, its total weight, and its sums."""
    queries = min(op.batch.max_rows, MOST_ROWS_TO_SPLIT) * op.query_heads
    return 4 * queries * _segments(op) * (_padded_dims(op) + 4)


def run_rope_store(op: ops.RopeStore, step: Step) -> None:
    layout, batch, rows = op.batch.cache.layout, step.batch, step.rows
    grid = rows, cdiv(op.query_heads + 2 * layout.heads, ROPE_HEADS.value)
    tables = batch.positions, batch.table_starts, _tables(op, batch)
    query_norm, _, epsilon = parts_of(op.norms and op.norms[0])
    norms = query_norm, op.norms and op.norms[1].weight, epsilon
    launch(
        *(_rope_store, grid, batch.counts, *tables, op.qkv, op.rotations),
        *(batch.rotation_rows, *norms, _layer(op)),
        KV=layout,
        QUERY_HEADS=op.query_heads,
    )
    for half, code in enumerate(layout.codes):
        floats = op.qkv[:, (op.query_heads + half * layout.heads) * layout.head_dim :]
        first_head = _layer(op)[half * layout.slots * layout.widths[0] :]
        strides = layout.slots * sum(layout.widths), layout.block_elements
        pages = Pages(*tables, first_head, layout.block_size, *strides)
        quantized_kv.encode(code, Vectors(batch.counts, rows, layout.heads, floats), pages)


def run_attend(op: ops.Attend, step: Step) -> None:
    batch, rows, tiles, scratch, _, gpu = step
    layout, dims, split = op.batch.cache.layout, _padded_dims(op), rows <= MOST_ROWS_TO_SPLIT
    splits = min(cdiv(4 * gpu.processors, tiles * layout.heads), _segments(op)) if split else 1
    key_bytes = dims * layout.floats.itemsize
    most_keys = 32 if layout.codes else 64  # Unpacking more would spill registers.
    partials, tables = scratch.view(torch.float32), (batch.table_starts, _tables(op, batch))
    key_code, value_code = codes = layout.codes or (None, None)
    lookups = [code and unpacking.lookup_table(code, dims, op.out.device) for code in codes]
    rotation = key_code.rotation if key_code else None
    inverse = value_code.inverse_rotation if value_code else None
    stages = (3 if key_bytes <= 512 else 2) - (gpu.shared_bytes < 128 << 10)
    # The rotated queries are kept in `out`. A program reads its own before it overwrites them.
    unrotated = Vectors(batch.counts, rows, op.query_heads, op.qkv)
    queries = quantized_kv.rotate(rotation, unrotated, op.out)
    grid = tiles * layout.heads, splits
    launch(
        *(_attend, grid, batch.counts, batch.tile_starts, batch.positions),
        *(*tables, queries, _layer(op), *lookups, op.out, partials, int(split)),
        QUERY_HEADS=op.query_heads,
        KV=layout,
        STRIDE=queries.stride(0),
        PADDED=dims,
        SEGMENTS=_segments(op),
        KEYS=min(max((16 << 10) // key_bytes, 16), most_keys),
        SCALE=op.scale * math.log2(math.e),
        CAP=op.cap * math.log2(math.e),
        WINDOW=op.window,
        SKIPS_FIRST=op.skips_first,
        KEY_FORMAT=unpacking.format_of(key_code),
        VALUE_FORMAT=unpacking.format_of(value_code),
        num_warps=4 if key_bytes <= 256 else 8,
        num_stages=1 if layout.codes else stages,
    )
    if split:
        launch(
            *(_merge_segments, (rows, op.query_heads), batch.counts, batch.positions),
            *(partials, op.out),
            QUERY_HEADS=op.query_heads,
            DIMS=layout.head_dim,
            PADDED=dims,
            SEGMENTS=_segments(op),
            WINDOW=op.window,
            num_warps=1,
        )
    quantized_kv.rotate(inverse, Vectors(batch.counts, rows, op.query_heads, op.out), op.out)


def _segments(op: ops.Attend) -> int:
    return int(cdiv(op.batch.max_context, SEGMENT.value))


def _padded_dims(op: ops.Attend) -> int:
    layout = op.batch.cache.layout
    return max(next_power_of_2(layout.head_dim), unpacking.LEAST_COLUMNS if layout.codes else 16)


def _layer(op: ops.RopeStore | ops.Attend) -> torch.Tensor:
    cache, layout = op.batch.cache, op.batch.cache.layout
    return cache.memory[0].view(layout.layers, -1)[op.layer.index].view(layout.element)


def _tables(op: ops.RopeStore | ops.Attend, batch: DeviceBatch) -> torch.Tensor:
    return batch.blocks[op.layer.group * op.batch.tables.width :]


@kernel
def _rope_store(
    counts: Pointer,
    positions: Pointer,
    table_starts: Pointer,
    blocks: Pointer,
    qkv: Pointer,
    rotations: Pointer,
    rotation_rows: Pointer,
    query_norm: Pointer,
    key_norm: Pointer,
    epsilon: float,
    layer: Pointer,
    KV: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= count_rows(counts):
        return
    position, dim = (
        tl.load(positions + row),
        tl.arange(0, next_power_of_2(KV.head_dim // 2))[None, :],
    )
    head = tl.program_id(1) * ROPE_HEADS + tl.arange(0, ROPE_HEADS)[:, None]
    inside = (head < QUERY_HEADS + 2 * KV.heads) & (dim < KV.head_dim // 2)
    source = qkv + (row * (QUERY_HEADS + 2 * KV.heads) + head) * KV.head_dim + dim
    a, b = tl.load(source, inside, 0.0), tl.load(source + KV.head_dim // 2, inside, 0.0)
    rotates = head < QUERY_HEADS + KV.heads
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / KV.head_dim + epsilon)
        norm = tl.where(head < QUERY_HEADS, query_norm + dim, key_norm + dim)
        a = tl.where(rotates, a * scale * tl.load(norm, inside), a)
        b = tl.where(rotates, b * scale * tl.load(norm + KV.head_dim // 2, inside), b)
    rotation = rotations + tl.load(rotation_rows + row) * KV.head_dim
    cosine = tl.load(rotation + dim, dim < KV.head_dim // 2)
    sine = tl.load(rotation + KV.head_dim // 2 + dim, dim < KV.head_dim // 2)
    a, b = tl.where(rotates, a * cosine - b * sine, a), tl.where(rotates, b * cosine + a * sine, b)
    tl.debug_barrier()  # Several threads may have loaded one element.
    tl.store(source, a, inside & rotates)
    tl.store(source + KV.head_dim // 2, b, inside & rotates)

    if layer.dtype.element_ty != tl.int16:  # Quantized KV is stored by another kernel.
        table = blocks + tl.load(table_starts + row)
        block = layer + tl.load(table + position // KV.block_size).to(tl.int64) * KV.block_elements
        half = tl.where(rotates, 2 * (head - QUERY_HEADS), 2 * (head - QUERY_HEADS - KV.heads) + 1)
        target = block + (half * KV.block_size + position % KV.block_size) * KV.head_dim + dim
        kept = inside & (head >= QUERY_HEADS)
        tl.store(target, narrow(a, layer.dtype.element_ty), kept)
        tl.store(target + KV.head_dim // 2, narrow(b, layer.dtype.element_ty), kept)


@kernel
def _merge(
    top: Block, total: Block, sums: Block, next_top: Block, next_total: Block, next_sums: Block
) -> tuple[Block, Block, Block]:
    new_top = tl.maximum(top, next_top)
    old, new = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    return new_top, total * old + next_total * new, sums * old[:, None] + next_sums * new[:, None]


@kernel
def _earliest(position: Block, WINDOW: tl.constexpr) -> Block:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@kernel
def _dims(lookup: Pointer, PADDED: tl.constexpr) -> Block:
    """The dim in each column of a tile."""
    column = tl.arange(0, PADDED)[None, :]
    return column if lookup is None else tl.load(lookup + column)


@kernel
def _tile(
    tokens: Pointer, lookup: Pointer, FORMAT: tl.constexpr, DIMS: tl.constexpr, PADDED: tl.constexpr
) -> Block:
    if lookup is None:
        dim = tl.arange(0, PADDED)[None, :]
        return tl.load(tokens + dim, dim < DIMS, 0.0)
    else:  # noqa: RET505 (Triton would compile what follows a return)
        return unpack(tokens, lookup, FORMAT, PADDED)


@kernel
def _attend(
    counts: Pointer,
    tile_starts: Pointer,
    positions: Pointer,
    table_starts: Pointer,
    blocks: Pointer,
    qkv: Pointer,
    layer: Pointer,
    key_lookup: Pointer,
    value_lookup: Pointer,
    out: Pointer,
    partials: Pointer,
    split: int,
    QUERY_HEADS: tl.constexpr,
    KV: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDED: tl.constexpr,
    SEGMENTS: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    SKIPS_FIRST: tl.constexpr,
    KEY_FORMAT: tl.constexpr,
    VALUE_FORMAT: tl.constexpr,
) -> None:
    count_rows(counts)
    tile = tl.load(counts + 1) - 1 - tl.program_id(0) // KV.heads  # Long tiles are launched first.
    if tile < 0:
        return
    first, end = tl.load(tile_starts + tile), tl.load(tile_starts + tile + 1)
    lane, kv_head = tl.arange(0, LANES), tl.program_id(0) % KV.heads
    row = (first + lane // (QUERY_HEADS // KV.heads)).to(tl.int64)
    head = kv_head * (QUERY_HEADS // KV.heads) + lane % (QUERY_HEADS // KV.heads)
    live, dim = row < end, _dims(key_lookup, PADDED)
    position, lowest = tl.load(positions + row, live, 0), tl.load(positions + first)
    length = lowest + end - first
    floats: tl.constexpr = layer.dtype.element_ty if key_lookup is None else tl.bfloat16
    queries = qkv + (row * STRIDE + head * KV.head_dim)[:, None] + dim
    queries = narrow(tl.load(queries, live[:, None] & (dim < KV.head_dim), 0.0), floats)
    table, query = blocks + tl.load(table_starts + first), row * QUERY_HEADS + head
    own_head = layer + kv_head * (KV.slots * (KV.widths[0] + KV.widths[1]))

    top = tl.full((LANES,), NO_SCORE, tl.float32)
    total, sums = tl.zeros((LANES,), tl.float32), tl.zeros((LANES, PADDED), tl.float32)
    oldest = _earliest(lowest, WINDOW)
    earliest = oldest // KEYS * KEYS
    own_first = (earliest // SEGMENT + tl.program_id(1)) * SEGMENT
    for begin in range(own_first, length, tl.num_programs(1) * SEGMENT):
        own_top = tl.full((LANES,), NO_SCORE, tl.float32)
        own_total, own_sums = tl.zeros((LANES,), tl.float32), tl.zeros((LANES, PADDED), tl.float32)
        for start in range(tl.maximum(begin, earliest), tl.minimum(begin + SEGMENT, length), KEYS):
            at = start + tl.arange(0, KEYS)
            # Slots outside these bounds may hold NaN, which a weight of zero would not cancel.
            stored = tl.minimum(tl.maximum(at, oldest) if WINDOW else at, length - 1).to(tl.uint32)
            block = tl.load(table + stored // KV.block_size).to(tl.int64) * KV.block_elements
            slot = stored % KV.block_size
            keys = own_head + (block + slot * KV.widths[0])[:, None]
            values = own_head + (block + KV.slots * KV.widths[0] + slot * KV.widths[1])[:, None]
            key_tile = _tile(keys, key_lookup, KEY_FORMAT, KV.head_dim, PADDED)
            value_tile = _tile(values, value_lookup, VALUE_FORMAT, KV.head_dim, PADDED)
            scores = dot(queries, tl.trans(key_tile), tl.zeros((LANES, KEYS), tl.float32))
            scores = capped(scores, CAP / SCALE)
            if WINDOW:
                scores = tl.where(at[None, :] > position[:, None] - WINDOW, scores, float("-inf"))
            if SKIPS_FIRST:
                scores = tl.where(at[None, :] > 0, scores, float("-inf"))
            if start + KEYS > lowest + 1:
                scores = tl.where(at[None, :] <= position[:, None], scores, float("-inf"))
            new_top = tl.maximum(own_top, tl.max(scores, 1) * SCALE)
            weights = tl.exp2(tl.fma(scores, SCALE, -new_top[:, None]))
            rescale = tl.exp2(own_top - new_top)
            own_top, own_total = new_top, own_total * rescale + tl.sum(weights, 1)
            own_sums = dot(narrow(weights, floats), value_tile, own_sums * rescale[:, None])
        dim = _dims(value_lookup, PADDED)
        inside = live[:, None] & (dim < KV.head_dim)
        if split:
            partial = partials + (query * SEGMENTS + begin // SEGMENT) * (PADDED + 4)
            tl.store(partial[:, None] + dim, own_sums, inside)
            tl.store(partial + PADDED, own_top, live)
            tl.store(partial + PADDED + 1, own_total, live)
        else:
            top, total, sums = _merge(top, total, sums, own_top, own_total, own_sums)
    if split == 0:
        dim = _dims(value_lookup, PADDED)
        target = out + (query * KV.head_dim)[:, None] + dim
        tl.store(target, sums / total[:, None], live[:, None] & (dim < KV.head_dim))


@kernel
def _merge_segments(
    counts: Pointer,
    positions: Pointer,
    partials: Pointer,
    out: Pointer,
    QUERY_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    PADDED: tl.constexpr,
    SEGMENTS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= count_rows(counts):
        return
    query = row * QUERY_HEADS + tl.program_id(1) + tl.arange(0, 1)
    dim = tl.arange(0, PADDED)[None, :]
    top = tl.full((1,), NO_SCORE, tl.float32)
    total, sums = tl.zeros((1,), tl.float32), tl.zeros((1, PADDED), tl.float32)
    position = tl.load(positions + row)
    for segment in range(_earliest(position, WINDOW) // SEGMENT, position // SEGMENT + 1):
        partial = partials + (query * SEGMENTS + segment) * (PADDED + 4)
        own_top, own_total = tl.load(partial + PADDED), tl.load(partial + PADDED + 1)
        top, total, sums = _merge(
            top, total, sums, own_top, own_total, tl.load(partial[:, None] + dim)
        )
    tl.store(out + (query * DIMS)[:, None] + dim, sums / total[:, None], dim < DIMS)
