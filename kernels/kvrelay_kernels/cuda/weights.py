"""Weights on a GPU: [slab][column][inputs], where a slab is the inputs of one step along K.

A slab of quantized weights is 32 bytes wide. With 4 bits, a byte holds inputs i and i + 32.
"""

import torch
import triton.language as tl
from torch.nn import functional
from triton import cdiv

from kvrelay_kernels.checks import require
from kvrelay_kernels.cuda.language import Block, kernel
from kvrelay_kernels.matrix import Matrix, Packing, Unpacked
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


def check_packed(matrix: Matrix, device: torch.device) -> None:
    shape = matrix.experts * matrix.columns(PANEL), CODE_SLAB if matrix.run else FLOAT_SLAB
    ours = matrix.data.shape[1:] == shape and matrix.data.device == device
    require(ours, "the matrix was not packed by these kernels")


def padded_inputs(matrix: Matrix) -> int:
    return int(cdiv(matrix.inputs, FLOAT_SLAB.value) * FLOAT_SLAB.value)


def form_of(matrix: Matrix) -> dict[str, object]:
    coding = matrix.dtype.value if isinstance(matrix.dtype, WeightQuant) else None
    return {"CODING": coding, "RUN": matrix.run, "COLUMNS": matrix.data.shape[1]}


def _in_slabs(rows: Weight) -> list[torch.Tensor]:
    """Returns the slabs, and for quantized weights also the headers, as [run][column]."""
    numbers = rows.codes.flatten(1) if isinstance(rows, Quantized) else rows
    slabs = functional.pad(numbers, (0, -numbers.shape[1] % FLOAT_SLAB.value))
    slabs = slabs.unflatten(1, (-1, FLOAT_SLAB.value))
    if not isinstance(rows, Quantized):
        return [slabs.transpose(0, 1)]
    if rows.coding in (WeightQuant.INT8, WeightQuant.INT4):
        slabs = slabs.view(torch.uint8) + 2 ** (rows.coding.bits - 1)
    halves = slabs.view(torch.uint8).unflatten(2, (2, -1))
    codes = halves.flatten(1, 2)
    if rows.coding.bits == 4:
        codes = halves[:, :, 0] | halves[:, :, 1] << 4
    missing_runs = slabs[0].numel() // rows.run - rows.headers.shape[1]
    headers = functional.pad(rows.headers, (0, missing_runs))
    return [codes.transpose(0, 1), headers.T]


@kernel
def decode(codes: Block, headers: Block, CODING: tl.constexpr) -> Block:
    """Dequantizes to float32 by placing each code in a float's bits, which beats a conversion."""
    scales, zeros = (headers & -256).to(tl.float32, bitcast=True), headers << 24 >> 24
    if CODING == "fp8":
        halves = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        return halves.to(tl.float16, bitcast=True).to(tl.float32) * (scales * 256)
    else:  # noqa: RET505 (Triton would compile what follows a return)
        bits: tl.constexpr = 4 if CODING == "int4" else 8
        raised = (codes.to(tl.int32) << 23 - bits | 127 + bits << 23).to(tl.float32, bitcast=True)
        return tl.fma(raised, scales, (-(3 << bits - 1) - zeros).to(tl.float32) * scales)


@kernel
def decode_fp4(codes: Block, scales: Block, CODING: tl.constexpr) -> Block:
    """`scales` are bytes. In float16's bits an E2M1 number is too small by 2**14."""
    codes, scales = codes.to(tl.int32), scales & 255
    halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.int16)
    numbers = halves.to(tl.float16, bitcast=True).to(tl.float32) * 16384
    if CODING == "mxfp4":
        return numbers * (scales << 23).to(tl.float32, bitcast=True)
    else:  # noqa: RET505 (Triton would compile what follows a return)
        small = ((scales & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        return numbers * (small.to(tl.float32) * 256)
