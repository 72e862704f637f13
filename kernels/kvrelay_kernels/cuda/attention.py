"""Paged attention, with one kernel for prompts and streams.

Keys are taken in tiles and segments that lie at fixed positions. Each segment's softmax starts
afresh, and segments are folded in order. So a small batch can give them to separate programs and
fold them afterwards, with the same bits as a program that takes them all.
"""

import math
from typing import TYPE_CHECKING

import torch
import triton.language as tl

from kvrelay_kernels import ops
from kvrelay_kernels.cuda import compact, unpacking
from kvrelay_kernels.cuda.compact import Pages, Vectors
from kvrelay_kernels.cuda.device_batch import DeviceBatch
from kvrelay_kernels.cuda.language import (
    Block,
    Pointer,
    capped,
    count_rows,
    divide_up,
    dot,
    kernel,
    launch,
    narrow,
    power_of_two,
)
from kvrelay_kernels.cuda.unpacking import unpack

if TYPE_CHECKING:
    from kvrelay_kernels.cuda.devices import Gpu

LANES = tl.constexpr(64)  # Queries in a program: the heads that share a KV head, for some rows.
SEGMENT = tl.constexpr(512)
NO_SCORE = tl.constexpr(-1e30)  # Finite, so that a segment with no visible key weighs zero.
MAX_HEAD_DIM = 256
MOST_ROWS_TO_SPLIT = 32
ROPE_HEADS = 16


def tile_rows(op: ops.Attend) -> int:
    return int(LANES.value) // (op.query_heads // op.batch.cache.layout.heads)


def scratch_bytes(op: ops.Attend) -> int:
    """For each segment of each query: its largest score, its mass, and its sums."""
    queries = min(op.batch.max_rows, MOST_ROWS_TO_SPLIT) * op.query_heads
    return 4 * queries * _segments(op) * (_padded_dims(op) + 4)


def rope_store(op: ops.RopeStore, batch: DeviceBatch, rows: int) -> None:
    layout = op.batch.cache.layout
    grid = rows, divide_up(op.query_heads + 2 * layout.heads, ROPE_HEADS)
    tables = batch.positions, batch.table_starts, batch.blocks
    norms = (
        (*(norm.weight for norm in op.norms), float(op.norms[0].epsilon))
        if op.norms
        else (None, None, 0.0)
    )
    launch(
        *(_rope_store, grid, batch.counts, *tables, op.qkv, op.rotations),
        *(batch.rotation_rows, *norms, _layer(op)),
        **_shape(op),
        HALF=power_of_two(layout.head_dim // 2),
        HEADS_AT_ONCE=ROPE_HEADS,
    )
    for half, code in enumerate(layout.codes):
        floats = op.qkv[:, (op.query_heads + half * layout.heads) * layout.head_dim :]
        first_head = _layer(op)[half * layout.slots * layout.widths[0] :]
        strides = layout.slots * sum(layout.widths), layout.block_bytes // 2
        pages = Pages(*tables, first_head, layout.block_size, *strides)
        compact.encode(code, Vectors(batch.counts, rows, layout.heads, floats), pages)


def attend(
    op: ops.Attend, batch: DeviceBatch, rows: int, tiles: int, scratch: torch.Tensor, gpu: "Gpu"
) -> None:
    layout, dims, split = op.batch.cache.layout, _padded_dims(op), rows <= MOST_ROWS_TO_SPLIT
    shares = min(divide_up(4 * gpu.processors, tiles * layout.heads), _segments(op)) if split else 1
    key_bytes = dims * layout.floats.itemsize
    most_keys = 32 if layout.codes else 64  # Unpacking more would spill registers.
    partials, tables = scratch.view(torch.float32), (batch.table_starts, batch.blocks)
    key_code, value_code = codes = layout.codes or (None, None)
    guides = [code and unpacking.guide_to(code, dims, op.out.device) for code in codes]
    turn = key_code.turn if key_code else None
    turn_back = value_code.turn_back if value_code else None
    stages = (3 if key_bytes <= 512 else 2) - (gpu.shared_bytes < 128 << 10)
    # Rotated queries wait in `out`: a program reads its own before it writes over them.
    queries = compact.turn(turn, Vectors(batch.counts, rows, op.query_heads, op.qkv), op.out)
    launch(
        *(
            _attend,
            (tiles * layout.heads, shares),
            batch.counts,
            batch.tile_starts,
            batch.positions,
        ),
        *(*tables, queries, _layer(op), *guides, op.out, partials, int(split)),
        **_shape(op),
        STRIDE=queries.stride(0),
        ROOM=layout.slots,
        KEY_WIDTH=layout.widths[0],
        VALUE_WIDTH=layout.widths[1],
        PADDED=dims,
        SEGMENTS=_segments(op),
        KEYS=min(max((16 << 10) // key_bytes, 16), most_keys),
        SCALE=op.scale * math.log2(math.e),
        CAP=op.cap * math.log2(math.e),
        WINDOW=op.window,
        KEY_FORM=unpacking.form_of(key_code),
        VALUE_FORM=unpacking.form_of(value_code),
        num_warps=4 if key_bytes <= 256 else 8,
        num_stages=1 if layout.codes else stages,
    )
    if split:
        launch(
            *(_gather_segments, (rows, op.query_heads), batch.counts, batch.positions),
            *(partials, op.out),
            QUERY_HEADS=op.query_heads,
            DIMS=layout.head_dim,
            PADDED=dims,
            SEGMENTS=_segments(op),
            WINDOW=op.window,
            num_warps=1,
        )
    compact.turn(turn_back, Vectors(batch.counts, rows, op.query_heads, op.out), op.out)


def _segments(op: ops.Attend) -> int:
    return divide_up(op.batch.max_context, SEGMENT.value)


def _padded_dims(op: ops.Attend) -> int:
    layout = op.batch.cache.layout
    return max(power_of_two(layout.head_dim), unpacking.LEAST_COLUMNS if layout.codes else 16)


def _layer(op: ops.RopeStore | ops.Attend) -> torch.Tensor:
    cache, layout = op.batch.cache, op.batch.cache.layout
    return cache.memory[0, op.layer * layout.block_bytes // layout.layers :].view(layout.element)


def _shape(op: ops.RopeStore | ops.Attend) -> dict[str, int]:
    layout = op.batch.cache.layout
    return {
        "QUERY_HEADS": op.query_heads,
        "KV_HEADS": layout.heads,
        "DIMS": layout.head_dim,
        "SLOTS": layout.block_size,
        "BLOCK": layout.block_bytes // layout.element.itemsize,
        "COMPACT": bool(layout.codes),
    }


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
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    COMPACT: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= count_rows(counts):
        return
    position, dim = tl.load(positions + row), tl.arange(0, HALF)[None, :]
    head = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    inside = (head < QUERY_HEADS + 2 * KV_HEADS) & (dim < DIMS // 2)
    source = qkv + (row * (QUERY_HEADS + 2 * KV_HEADS) + head) * DIMS + dim
    a, b = tl.load(source, inside, 0.0), tl.load(source + DIMS // 2, inside, 0.0)
    turns = head < QUERY_HEADS + KV_HEADS
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIMS + epsilon)
        norm = tl.where(head < QUERY_HEADS, query_norm + dim, key_norm + dim)
        a = tl.where(turns, a * scale * tl.load(norm, inside), a)
        b = tl.where(turns, b * scale * tl.load(norm + DIMS // 2, inside), b)
    rotation = rotations + tl.load(rotation_rows + row) * DIMS
    cosine = tl.load(rotation + dim, dim < DIMS // 2)
    sine = tl.load(rotation + DIMS // 2 + dim, dim < DIMS // 2)
    a, b = tl.where(turns, a * cosine - b * sine, a), tl.where(turns, b * cosine + a * sine, b)
    tl.debug_barrier()  # Several threads may have loaded one element.
    tl.store(source, a, inside & turns)
    tl.store(source + DIMS // 2, b, inside & turns)

    if not COMPACT:
        block = tl.load(blocks + tl.load(table_starts + row) + position // SLOTS).to(tl.int64)
        half = tl.where(turns, 2 * (head - QUERY_HEADS), 2 * (head - QUERY_HEADS - KV_HEADS) + 1)
        target = layer + block * BLOCK + (half * SLOTS + position % SLOTS) * DIMS + dim
        kept = inside & (head >= QUERY_HEADS)
        tl.store(target, narrow(a, layer.dtype.element_ty), kept)
        tl.store(target + DIMS // 2, narrow(b, layer.dtype.element_ty), kept)


@kernel
def _fold(
    top: Block, mass: Block, sums: Block, next_top: Block, next_mass: Block, next_sums: Block
) -> tuple[Block, Block, Block]:
    new_top = tl.maximum(top, next_top)
    old, new = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    return new_top, mass * old + next_mass * new, sums * old[:, None] + next_sums * new[:, None]


@kernel
def _earliest(position: Block, WINDOW: tl.constexpr) -> Block:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@kernel
def _dims(guide: Pointer, PADDED: tl.constexpr) -> Block:
    """The dim in each column of a tile."""
    column = tl.arange(0, PADDED)[None, :]
    return column if guide is None else tl.load(guide + column)


@kernel
def _tile(
    tokens: Pointer, guide: Pointer, FORM: tl.constexpr, DIMS: tl.constexpr, PADDED: tl.constexpr
) -> Block:
    if guide is None:
        dim = tl.arange(0, PADDED)[None, :]
        return tl.load(tokens + dim, dim < DIMS, 0.0)
    else:  # noqa: RET505 (Triton would compile what follows a return)
        return unpack(tokens, guide, FORM, PADDED)


@kernel
def _attend(
    counts: Pointer,
    tile_starts: Pointer,
    positions: Pointer,
    table_starts: Pointer,
    blocks: Pointer,
    qkv: Pointer,
    layer: Pointer,
    key_guide: Pointer,
    value_guide: Pointer,
    out: Pointer,
    partials: Pointer,
    split: int,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    COMPACT: tl.constexpr,
    STRIDE: tl.constexpr,
    ROOM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    SEGMENTS: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KEY_FORM: tl.constexpr,
    VALUE_FORM: tl.constexpr,
) -> None:
    count_rows(counts)
    tile = tl.load(counts + 1) - 1 - tl.program_id(0) // KV_HEADS  # The longest start first.
    if tile < 0:
        return
    first, end = tl.load(tile_starts + tile), tl.load(tile_starts + tile + 1)
    lane, kv_head = tl.arange(0, LANES), tl.program_id(0) % KV_HEADS
    row = (first + lane // (QUERY_HEADS // KV_HEADS)).to(tl.int64)
    head = kv_head * (QUERY_HEADS // KV_HEADS) + lane % (QUERY_HEADS // KV_HEADS)
    live, dim = row < end, _dims(key_guide, PADDED)
    position, lowest = tl.load(positions + row, live, 0), tl.load(positions + first)
    length = lowest + end - first
    floats: tl.constexpr = tl.bfloat16 if COMPACT else layer.dtype.element_ty
    queries = qkv + (row * STRIDE + head * DIMS)[:, None] + dim
    queries = narrow(tl.load(queries, live[:, None] & (dim < DIMS), 0.0), floats)
    table, query = blocks + tl.load(table_starts + first), row * QUERY_HEADS + head
    own_head = layer + kv_head * (ROOM * (KEY_WIDTH + VALUE_WIDTH))

    top = tl.full((LANES,), NO_SCORE, tl.float32)
    mass, sums = tl.zeros((LANES,), tl.float32), tl.zeros((LANES, PADDED), tl.float32)
    earliest = _earliest(lowest, WINDOW) // KEYS * KEYS
    own_first = (earliest // SEGMENT + tl.program_id(1)) * SEGMENT
    for begin in range(own_first, length, tl.num_programs(1) * SEGMENT):
        own_top = tl.full((LANES,), NO_SCORE, tl.float32)
        own_mass, own_sums = tl.zeros((LANES,), tl.float32), tl.zeros((LANES, PADDED), tl.float32)
        for start in range(tl.maximum(begin, earliest), tl.minimum(begin + SEGMENT, length), KEYS):
            at = start + tl.arange(0, KEYS)
            stored = tl.minimum(at, length - 1).to(tl.uint32)  # Later slots may even hold NaN.
            block, slot = tl.load(table + stored // SLOTS).to(tl.int64) * BLOCK, stored % SLOTS
            keys = own_head + (block + slot * KEY_WIDTH)[:, None]
            values = own_head + (block + ROOM * KEY_WIDTH + slot * VALUE_WIDTH)[:, None]
            key_tile = _tile(keys, key_guide, KEY_FORM, DIMS, PADDED)
            value_tile = _tile(values, value_guide, VALUE_FORM, DIMS, PADDED)
            scores = dot(queries, tl.trans(key_tile), tl.zeros((LANES, KEYS), tl.float32))
            scores = capped(scores, CAP / SCALE)
            if WINDOW:
                scores = tl.where(at[None, :] > position[:, None] - WINDOW, scores, float("-inf"))
            if start + KEYS > lowest + 1:
                scores = tl.where(at[None, :] <= position[:, None], scores, float("-inf"))
            new_top = tl.maximum(own_top, tl.max(scores, 1) * SCALE)
            weights = tl.exp2(tl.fma(scores, SCALE, -new_top[:, None]))
            fade = tl.exp2(own_top - new_top)
            own_top, own_mass = new_top, own_mass * fade + tl.sum(weights, 1)
            own_sums = dot(narrow(weights, floats), value_tile, own_sums * fade[:, None])
        dim = _dims(value_guide, PADDED)
        inside = live[:, None] & (dim < DIMS)
        if split:
            partial = partials + (query * SEGMENTS + begin // SEGMENT) * (PADDED + 4)
            tl.store(partial[:, None] + dim, own_sums, inside)
            tl.store(partial + PADDED, own_top, live)
            tl.store(partial + PADDED + 1, own_mass, live)
        else:
            top, mass, sums = _fold(top, mass, sums, own_top, own_mass, own_sums)
    if split == 0:
        dim = _dims(value_guide, PADDED)
        tl.store(
            out + (query * DIMS)[:, None] + dim, sums / mass[:, None], live[:, None] & (dim < DIMS)
        )


@kernel
def _gather_segments(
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
    mass, sums = tl.zeros((1,), tl.float32), tl.zeros((1, PADDED), tl.float32)
    position = tl.load(positions + row)
    for segment in range(_earliest(position, WINDOW) // SEGMENT, position // SEGMENT + 1):
        partial = partials + (query * SEGMENTS + segment) * (PADDED + 4)
        own_top, own_mass = tl.load(partial + PADDED), tl.load(partial + PADDED + 1)
        top, mass, sums = _fold(top, mass, sums, own_top, own_mass, tl.load(partial[:, None] + dim))
    tl.store(out + (query * DIMS)[:, None] + dim, sums / mass[:, None], dim < DIMS)
