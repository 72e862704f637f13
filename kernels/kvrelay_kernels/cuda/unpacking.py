"""Dequantizes a tile of quantized KV in registers.

A thread takes a group of 16 codes, which fill as many units as a code has bits, so every shift is
a constant. A tile's columns are then out of order, and attention reorders its queries and outputs.
"""

import functools
import math

import torch
import triton.language as tl

from kvrelay_kernels.cuda.language import Block, Blocks, Pointer, kernel
from kvrelay_kernels.quantized_kv.code import Code, Section

GROUP = tl.constexpr(16)
LEAST_COLUMNS = 64  # A group for each stream of each section.


def format_of(code: Code | None) -> tuple[int, ...] | None:
    """The format as a constant: the unit of the first scale, then each section's bits."""
    return (code.first_scale, *(each.book.bits for each in code.sections)) if code else None


@functools.cache
def lookup_table(code: Code, columns: int, device: torch.device) -> torch.Tensor:
    """A lookup table: each column's dim, then a row of units and one of levels for each section."""
    parts = [_groups(code, section, columns // len(code.sections)) for section in code.sections]
    lookup = torch.zeros(1 + 2 * len(parts), columns, dtype=torch.int32)
    lookup[0] = torch.tensor([dims for dims, _ in parts]).T.flatten()
    for index, ((_, units), section) in enumerate(zip(parts, code.sections, strict=True)):
        lookup[1 + 2 * index, : len(units)] = torch.tensor(units)
        levels = section.book.levels.view(torch.int32)[:columns]  # FP8's are never looked up.
        lookup[2 + 2 * index, : len(levels)] = levels
    return lookup.to(device)


def _groups(code: Code, section: Section, columns: int) -> tuple[list[int], list[int]]:
    """A section's dims and units, stream after stream. Padding is a dim that does not exist."""
    bits, count = section.book.bits, section.dims // code.streams
    padding = -count % (16 // math.gcd(bits, 16))
    dims: list[int] = []
    units: list[int] = []
    for stream in range(code.streams):
        dims += range(section.first_dim + stream, section.first_dim + section.dims, code.streams)
        dims += [code.dims] * padding
        own = range(section.first_unit + stream, code.units, code.streams)[: -(-count * bits // 16)]
        units += [*own, *[0] * ((count + padding) * bits // 16 - len(own))]
    return dims + [code.dims] * (columns - len(dims)), units


@kernel
def unpack(tokens: Pointer, lookup: Pointer, FORMAT: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """Returns the tile in float32, scaled but not rotated back."""
    groups: tl.constexpr = COLUMNS // GROUP // (len(FORMAT) - 1)
    # On one axis, so that neighbouring threads read one token.
    count: tl.constexpr = tokens.shape[0] * groups
    starts = tl.reshape(tl.broadcast_to(tokens, (tokens.shape[0], groups)), (count,))
    group = tl.arange(0, count) % groups
    tile = _section(starts, group, lookup + COLUMNS, FORMAT[0], FORMAT[1], COLUMNS)
    if len(FORMAT) > 2:
        second = _section(starts, group, lookup + 3 * COLUMNS, FORMAT[0] + 1, FORMAT[2], COLUMNS)
        tile = tl.join(tile, second)
    return tl.reshape(tile, (tokens.shape[0], COLUMNS))


@kernel
def _section(
    tokens: Pointer,
    group: Block,
    lookup: Pointer,
    SCALE_UNIT: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Block:
    scale = (tl.load(tokens + SCALE_UNIT).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    units: Blocks = ()
    for index in tl.static_range(BITS):
        unit = tl.load(tokens + tl.load(lookup + group * BITS + index))
        units += (unit.to(tl.int32) & 0xFFFF,)
    return _numbers(units, lookup + COLUMNS, scale, 0, 1)


@kernel
def _numbers(
    units: Blocks, levels: Pointer, scale: Block, FIRST: tl.constexpr, STEP: tl.constexpr
) -> Block:
    """Every STEP-th number of each group, from FIRST on, joined along new axes."""
    if STEP < GROUP:
        return tl.join(
            _numbers(units, levels, scale, FIRST, 2 * STEP),
            _numbers(units, levels, scale, FIRST + STEP, 2 * STEP),
        )
    else:  # noqa: RET505 (Triton would compile what follows a return)
        bits: tl.constexpr = len(units)
        word = units[FIRST * bits // 16]
        if FIRST * bits % 16 + bits > 16:
            word |= units[FIRST * bits // 16 + 1] << 16
        if bits == 8:  # E4M3's sign and its other bits move apart, and its exponent is raised.
            level = (word << 24 - FIRST % 2 * 8 >> 4 & -0x78100000) + (960 << 20)
        else:
            level = tl.load(levels + (word >> FIRST * bits % 16 & (1 << bits) - 1))
        return level.to(tl.float32, bitcast=True) * scale
