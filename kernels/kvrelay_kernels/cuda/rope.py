"""Rotates queries and keys, and stores keys and values."""

import triton.language as tl
from triton import cdiv, next_power_of_2

from kvrelay_kernels import ops
from kvrelay_kernels.cuda import pages, quantized_kv
from kvrelay_kernels.cuda.by_row import parts_of
from kvrelay_kernels.cuda.language import Block, Pointer, count_rows, kernel, narrow
from kvrelay_kernels.cuda.launch import Step, launch
from kvrelay_kernels.cuda.pages import locate
from kvrelay_kernels.cuda.quantized_kv import Pages, Vectors

HEADS = tl.constexpr(16)  # What a program takes.


def run_rotate(op: ops.Rotate, step: Step) -> None:
    batch, (weight, _, epsilon) = step.batch, parts_of(op.norm)
    heads = op.sizes["width"] // op.head_dim
    launch(
        *(_rotate_heads, (step.rows, cdiv(heads, HEADS.value)), batch.counts, op.x, op.rotations),
        *(batch.rotation_rows, weight, epsilon),
        COUNT=heads,
        DIMS=op.head_dim,
        FIRST=op.first_dim,
        HALF=op.sizes["rotated"] // 2,
        INTERLEAVED=op.interleaved,
        SIGN=-1 if op.inverse else 1,
        EARLIER=op.earlier,
    )


def run_rope_store(op: ops.RopeStore, step: Step) -> None:
    batch, layer, halves = step.batch, pages.layer_of(op), pages.halves_of(op)
    programs = sum(cdiv(n, HEADS.value) for n in (op.query_heads + op.kv_heads, op.kv_heads))
    tables = batch.positions, *pages.tables_of(op, batch)
    (query_norm, _, epsilon), of_values = parts_of(op.norms and op.norms[0]), op.value_norm
    norms = query_norm, op.norms and op.norms[1].weight, epsilon, *parts_of(of_values)[::2]
    launch(
        *(_rope_store, (step.rows, programs), batch.counts, *tables, op.qkv, op.rotations),
        *(batch.rotation_rows, *norms, pages.elements_of(op)),
        KV=layer,
        KEYS=halves[0],
        VALUES=halves[1],
        QUERY_HEADS=op.query_heads,
    )
    for index, code in enumerate(op.batch.cache.layout.codes):
        floats = op.qkv[:, (op.query_heads + index * op.kv_heads) * op.key_dim :]
        vectors = Vectors(batch.counts, step.rows, op.kv_heads * layer.pieces, floats)
        strides = (
            layer.head_stride,
            layer.block_stride,
            layer.span,
            layer.layer_stride,
            layer.rate,
            layer.lane,
            layer.lead,
        )
        first = pages.elements_of(op)[halves[index].start :]
        quantized_kv.encode(code, vectors, Pages(*tables, first, layer.block_size, *strides))


@kernel
def _rotate(
    source: Pointer,
    inside: Block,
    rotations: Pointer,
    rotation_row: Block,
    norm: Pointer,
    epsilon: float,
    DIMS: tl.constexpr,
) -> tuple[Block, Block]:
    """Rotates heads in place, and returns their halves. `source` and `norm` are for the first."""
    a, b = tl.load(source, inside, 0.0), tl.load(source + DIMS // 2, inside, 0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIMS + epsilon)
        a = a * scale * tl.load(norm, inside)
        b = b * scale * tl.load(norm + DIMS // 2, inside)
    cosine, sine = 1.0, 0.0
    if rotations is not None:
        dim = tl.arange(0, source.shape[1])[None, :]
        cosine = tl.load(rotations + rotation_row * DIMS + dim, dim < DIMS // 2)
        sine = tl.load(rotations + rotation_row * DIMS + DIMS // 2 + dim, dim < DIMS // 2)
    a, b = a * cosine - b * sine, b * cosine + a * sine
    tl.debug_barrier()  # Several threads may have loaded one element.
    tl.store(source, a, inside)
    tl.store(source + DIMS // 2, b, inside)
    return a, b


@kernel
def _rotate_heads(
    counts: Pointer,
    x: Pointer,
    rotations: Pointer,
    rotation_rows: Pointer,
    norm: Pointer,
    epsilon: float,
    COUNT: tl.constexpr,
    DIMS: tl.constexpr,
    FIRST: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SIGN: tl.constexpr,
    EARLIER: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= count_rows(counts):
        return
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    dim, source = tl.arange(0, next_power_of_2(DIMS))[None, :], x + (row * COUNT + head) * DIMS
    within, turns = tl.maximum(dim - FIRST, 0), (dim >= FIRST) & (dim < FIRST + 2 * HALF)
    pair, second = (within // 2, within % 2) if INTERLEAVED else (within % HALF, within // HALF)
    partner = dim + (1 - 2 * second) * (1 if INTERLEAVED else HALF)
    own = tl.load(source + dim, (head < COUNT) & (dim < DIMS), 0.0)
    other = tl.load(source + partner, (head < COUNT) & turns, 0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / DIMS + epsilon)
        own = own * scale * tl.load(norm + dim, dim < DIMS, 0.0)
        other = other * scale * tl.load(norm + partner, turns, 0.0)
    position = tl.maximum(tl.load(rotation_rows + row) - EARLIER, 0).to(tl.int64)
    cosines = rotations + position * (2 * HALF) + pair
    sine = tl.load(cosines + HALF, turns, 0.0) * ((2 * second - 1) * SIGN)
    rotated = own * tl.load(cosines, turns, 1.0) + other * sine
    tl.debug_barrier()  # It writes where other threads have read.
    tl.store(source + dim, rotated, (head < COUNT) & (dim < DIMS))


@kernel
def _store(
    layer: Pointer,
    table: Pointer,
    position: Block,
    head: Block,
    dim: Block,
    numbers: Block,
    wanted: Block,
    KV: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    if layer.dtype.element_ty != tl.int16:  # Quantized KV is stored by another kernel.
        at = locate(table, position, head * KV.pieces + dim // HALF.dims, KV, HALF)
        tl.store(layer + at + dim % HALF.dims, narrow(numbers, layer.dtype.element_ty), wanted)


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
    value_norm: Pointer,
    value_epsilon: float,
    layer: Pointer,
    KV: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
) -> None:
    """A row's first programs take its queries and keys, and the others its values."""
    row = tl.program_id(0).to(tl.int64)
    if row >= count_rows(counts):
        return
    key_dim: tl.constexpr = KV.pieces * KEYS.dims
    value_dim: tl.constexpr = KV.pieces * VALUES.dims
    rotated: tl.constexpr = QUERY_HEADS + KV.heads
    if (tl.load(positions + row) + 1 + KV.lead) % KV.rate != 0:
        return
    position, table = tl.load(positions + row) - KV.lane, blocks + tl.load(table_starts + row)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    qkv += row * (rotated * key_dim + KV.heads * value_dim)
    if tl.program_id(1) * HEADS < rotated:
        dim = tl.arange(0, next_power_of_2(key_dim // 2))[None, :]
        inside = (head < rotated) & (dim < key_dim // 2)
        halves, rotation_row = qkv + head * key_dim + dim, tl.load(rotation_rows + row).to(tl.int64)
        norm = (
            None
            if query_norm is None
            else tl.where(head < QUERY_HEADS, query_norm + dim, key_norm + dim)
        )
        a, b = _rotate(halves, inside, rotations, rotation_row, norm, epsilon, key_dim)
        own, is_key = head - QUERY_HEADS, inside & (head >= QUERY_HEADS)
        _store(layer, table, position, own, dim, a, is_key, KV, KEYS)
        _store(layer, table, position, own, dim + key_dim // 2, b, is_key, KV, KEYS)
    else:
        kv_head = head - (rotated + HEADS - 1) // HEADS * HEADS
        column = tl.arange(0, next_power_of_2(value_dim))[None, :]
        wanted = (kv_head < KV.heads) & (column < value_dim)
        source = qkv + rotated * key_dim + kv_head * value_dim + column
        values = tl.load(source, wanted, 0.0)
        if value_norm is not None:
            values *= tl.rsqrt(
                tl.sum(values * values, 1, keep_dims=True) / value_dim + value_epsilon
            )
            values *= tl.load(value_norm + column, column < value_dim, 0.0)
            tl.debug_barrier()
            tl.store(source, values, wanted)
        _store(layer, table, position, kv_head, column, values, wanted, KV, VALUES)
