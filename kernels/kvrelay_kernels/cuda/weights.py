"""Weights on a GPU: [slab][column][inputs], where a slab is the inputs of one step along K.

A slab of quantized weights is 32 bytes wide. With under 8 bits, a byte holds the low 4 bits of
inputs i and i + 32, and any higher bits follow each run's header.
"""

import torch
import triton.language as tl
from torch.nn import functional
from triton import cdiv

from kvrelay_kernels.bit_planes import high_bits, high_words, raised_by, unsigned_codes
from kvrelay_kernels.checks import require
from kvrelay_kernels.cuda.language import Block, Pointer, kernel
from kvrelay_kernels.matrix import Matrix, Packing, Unpacked
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.quantized import Quantized, Weight, WeightQuant

FLOAT_SLAB, CODE_SLAB = tl.constexpr(64), tl.constexpr(32)
PANEL = 256  # The widest tile. Weights are padded to it, so that their loads need no mask.
CHUNK_ROWS = 8 * PANEL


def pack(source: Unpacked, device: torch.device) -> Matrix:
    """If gated, each column of the gate is followed by that of the up projection."""
    packing, whole = Packing(source, PANEL, 1, device), list[torch.Tensor]()
    for first, rows in packing.chunks(CHUNK_ROWS):
        parts = _in_slabs(rows)
        whole = whole or [
            each.new_empty(len(each), packing.columns, *each.shape[2:]) for each in parts
        ]
        for target, part in zip(whole, parts, strict=True):
            target[:, first : first + CHUNK_ROWS] = part
    return packing.finish(*whole)


def unpack(matrix: Matrix, outputs: torch.Tensor) -> Matrix:
    """These outputs of each expert, in float32 on the host, as the reference would pack them."""
    halves = 1 + matrix.gated
    own = (halves * outputs[:, None] + torch.arange(halves)).flatten()
    columns = (matrix.columns(PANEL) * torch.arange(matrix.experts)[:, None] + own).flatten()
    columns = columns.to(matrix.data.device)
    bias, factors = (t if t is None else t[columns].to(HOST) for t in (matrix.bias, matrix.factors))
    order = None if matrix.order is None else matrix.order.to(HOST)
    slabs = matrix.data[:, columns].transpose(0, 1).to(HOST)
    floats = slabs.flatten(1)[:, : matrix.inputs].float()
    if isinstance(coding := matrix.dtype, WeightQuant) and matrix.headers is not None:
        bits, runs, words = coding.bits, cdiv(matrix.inputs, matrix.run), matrix.header_words
        numbers = slabs if bits == 8 else torch.cat([slabs & 15, slabs >> 4], dim=2)
        codes = numbers.flatten(1)[:, : runs * matrix.run].unflatten(1, (runs, -1))
        all_words = words + matrix.run * (bits % 4) // 32
        headers = matrix.headers[: runs * all_words, columns].T.unflatten(1, (runs, -1)).to(HOST)
        if bits % 4:
            codes = codes | high_bits(headers[..., words:], bits)
        codes, headers = (codes - raised_by(coding)).view(torch.int8), headers[..., :words]
        floats = Quantized(
            coding, codes, headers.contiguous(), matrix.inputs, order, factors
        ).floats()
    sizes = matrix.inputs, len(outputs), matrix.gated, matrix.experts
    return Matrix(floats, torch.float32, *sizes, bias)


def check_packed(matrix: Matrix, device: torch.device) -> None:
    shape = matrix.experts * matrix.columns(PANEL), CODE_SLAB if matrix.run else FLOAT_SLAB
    ours = matrix.data.shape[1:] == shape and matrix.data.device == device
    require(ours, "the matrix was not packed by these kernels")


def padded_inputs(matrix: Matrix) -> int:
    return int(cdiv(matrix.inputs, FLOAT_SLAB.value) * FLOAT_SLAB.value)


def form_of(matrix: Matrix) -> dict[str, object]:
    """WORDS counts a run's header, and BITS is 0 for floats."""
    coding = matrix.dtype if isinstance(matrix.dtype, WeightQuant) else None
    return {
        "CODING": coding and coding.value,
        "BITS": coding.bits if coding else 0,
        "RUN": matrix.run,
        "WORDS": matrix.header_words,
        "COLUMNS": matrix.data.shape[1],
    }


def _in_slabs(rows: Weight) -> list[torch.Tensor]:
    """Returns the slabs, and for quantized weights also the headers, as [run][word][column]."""
    numbers = unsigned_codes(rows).flatten(1) if isinstance(rows, Quantized) else rows
    slabs = functional.pad(numbers, (0, -numbers.shape[1] % FLOAT_SLAB.value))
    slabs = slabs.unflatten(1, (-1, FLOAT_SLAB.value))
    if not isinstance(rows, Quantized):
        return [slabs.transpose(0, 1)]
    halves, headers, bits = slabs.unflatten(2, (2, -1)), rows.headers, rows.coding.bits
    codes = halves.flatten(1, 2) if bits == 8 else halves[:, :, 0] & 15 | halves[:, :, 1] << 4
    if 4 < bits < 8:
        headers = torch.cat([headers, high_words(numbers.view_as(rows.codes), bits)], dim=2)
    missing_runs = slabs[0].numel() // rows.run - headers.shape[1]
    return [codes.transpose(0, 1), functional.pad(headers, (0, 0, 0, missing_runs)).flatten(1).T]


@kernel
def decode(
    codes: Block,
    headers: Pointer,
    start: Block,
    k: Block,
    CODING: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    WORDS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Block:
    """Dequantizes to float32. `headers` points at the column's first word, and `codes` are those of
    the inputs start + k, where start is a multiple of 32 and k is below 32.
    """
    extra: tl.constexpr = BITS % 4
    header = headers + start // RUN * (WORDS + RUN * extra // 32) * COLUMNS
    word, place = tl.load(header), start % RUN
    if extra:
        highs = header + (WORDS + place * extra // 32) * COLUMNS
        high = tl.load(highs)
        if extra == 2:
            high = tl.where(k < 16, high, tl.load(highs + COLUMNS))
        high = high >> k % 4 * 8 + k // 4 * extra % 8 & (1 << extra) - 1
        codes = codes.to(tl.int32) | high << 4
    if WORDS > 1:
        return _decode_k_quant(codes, header, word, place, k, BITS, RUN, WORDS, COLUMNS)
    elif CODING == "mxfp4" or CODING == "nvfp4":  # noqa: RET505 (Triton would compile what follows)
        return _decode_fp4(codes, word >> 8 * ((place + k) // (RUN // 4)), CODING)
    else:
        return _decode_run(codes, word, CODING, BITS)


@kernel
def _decode_run(codes: Block, headers: Block, CODING: tl.constexpr, BITS: tl.constexpr) -> Block:
    """Places each code in a float's bits, which beats a conversion."""
    scales, zeros = (headers & -256).to(tl.float32, bitcast=True), headers << 24 >> 24
    if CODING == "fp8":
        halves = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        return halves.to(tl.float16, bitcast=True).to(tl.float32) * (scales * 256)
    else:  # noqa: RET505 (Triton would compile what follows a return)
        return tl.fma(
            _raised(codes, BITS), scales, (-(3 << BITS - 1) - zeros).to(tl.float32) * scales
        )


@kernel
def _raised(codes: Block, BITS: tl.constexpr) -> Block:
    """2**BITS plus the unsigned code, as a float."""
    return (codes.to(tl.int32) << 23 - BITS | 127 + BITS << 23).to(tl.float32, bitcast=True)


@kernel
def _decode_k_quant(
    codes: Block,
    header: Pointer,
    halves: Block,
    place: Block,
    k: Block,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    WORDS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Block:
    size: tl.constexpr = 16 if BITS == 6 else 32
    per_field: tl.constexpr = RUN // size // 4
    multipliers = header + (1 + place // size // 4) * COLUMNS
    shift = 24 - 8 * (place // size % 4)
    if size == 16:
        shift -= 8 * (k // size)
    scale = halves.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    scale *= (tl.load(multipliers) << shift >> 24).to(tl.float32)
    values = (_raised(codes, BITS) - (96 if BITS == 6 else 1 << BITS)) * scale
    if 1 + per_field < WORDS:
        mins = (tl.load(multipliers + per_field * COLUMNS) << shift >> 24).to(tl.float32)
        values -= (halves >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * mins
    return values


@kernel
def _decode_fp4(codes: Block, scales: Block, CODING: tl.constexpr) -> Block:
    """`scales` are bytes. In float16's bits an E2M1 number is too small by 2**14."""
    codes, scales = codes.to(tl.int32), scales & 255
    halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.int16)
    numbers = halves.to(tl.float16, bitcast=True).to(tl.float32) * 16384
    if CODING == "mxfp4":
        return numbers * (scales << 23).to(tl.float32, bitcast=True)
    else:  # noqa: RET505 (Triton would compile what follows a return)
        small = ((scales & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        return numbers * (small.to(tl.float32) * 256)
