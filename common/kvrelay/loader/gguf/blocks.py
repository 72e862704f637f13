"""Unpacks rows of GGUF's blocks into `Quantized` with the very same values, or into floats."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Kind

from kvrelay_kernels.quantized import INTEGERS, K_QUANTS, KScales, Quantized, WeightQuant

FLOATS = {Kind.BF16: torch.bfloat16, Kind.F16: torch.float16, Kind.F32: torch.float32}
SHORT_K_RUN = 128

Bytes = torch.Tensor
"""uint8, as [output][block][byte]."""


class Form(NamedTuple):
    """How a kind of block is held."""

    coding: WeightQuant
    run: int
    mins: bool = False

    def bytes_per_weight(self, inputs: int) -> float:
        padded = inputs + -inputs % self.run
        return self.coding.bytes_per_weight(self.run, mins=self.mins) * padded / inputs


def common_form(kinds: Sequence[Kind]) -> Form | None:
    """The form of a matrix that is stacked from these kinds. None if only floats can hold it."""
    if not all(kind in _KINDS for kind in kinds):
        return None
    forms = [_KINDS[kind][0] for kind in kinds]
    codings = {form.coding for form in forms}
    if len(codings) > 1 and not (codings <= set(INTEGERS) or codings <= set(K_QUANTS)):
        return None
    widest = max(forms, key=lambda form: form.coding.bits)
    return widest._replace(mins=any(form.mins for form in forms))


def to_quantized(kind: Kind, rows: torch.Tensor) -> Quantized:
    """`rows` is uint8, as [output][byte]."""
    return _KINDS[kind][1](rows.unflatten(1, (-1, GGML_QUANT_SIZES[kind][1])))


def to_floats(kind: Kind, rows: torch.Tensor) -> torch.Tensor:
    if kind in FLOATS:
        return rows.view(FLOATS[kind])
    return torch.from_numpy(quants.dequantize(rows.numpy(), kind))


def can_unpack(kind: Kind) -> bool:
    try:
        to_floats(kind, torch.zeros(1, GGML_QUANT_SIZES[kind][1], dtype=torch.uint8))
    except NotImplementedError:
        return False
    return True


def in_short_runs(weight: Quantized) -> Quantized:
    """The same K-quant, with each run cut in two."""
    words = weight.headers.contiguous().view(torch.int8)
    scales = words[..., None, :4].expand(-1, -1, 2, -1)
    lists = words[..., 4:].split(weight.run // K_QUANTS[weight.coding], dim=-1)
    headers = torch.cat([scales, *(each.unflatten(-1, (2, -1)) for each in lists)], dim=-1)
    codes = weight.codes.view(len(weight.codes), -1, SHORT_K_RUN)
    return Quantized(weight.coding, codes, headers.flatten(1, 2).view(torch.int32), weight.inputs)


def _fields(packed: Bytes, bits: int, width: int) -> Bytes:
    """Of each `width` bytes, the lowest `bits` of every byte come first, then the next ones."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    shifted = torch.unflatten(packed, -1, (-1, 1, width)) >> shifts
    return shifted.bitwise_and_(2**bits - 1).flatten(2)


def _half(pair: Bytes) -> torch.Tensor:
    return pair.contiguous().view(torch.float16)[..., 0]


def _signed(codes: Bytes, zero: int = 0) -> torch.Tensor:
    return codes.view(torch.int8) - zero


def _integers(coding: WeightQuant, codes: torch.Tensor, scale: Bytes) -> Quantized:
    return Quantized.from_groups(coding, codes.flatten(1), 32, _half(scale))


def _k_quant(coding: WeightQuant, codes: torch.Tensor, parts: KScales) -> Quantized:
    return Quantized.from_k_quant(coding, codes, parts, codes[0].numel())


def _q4_0(blocks: Bytes) -> Quantized:
    scale, low = blocks.split([2, 16], -1)
    return _integers(WeightQuant.INT4, _signed(_fields(low, 4, 16), 8), scale)


def _q5_0(blocks: Bytes) -> Quantized:
    scale, high, low = blocks.split([2, 4, 16], -1)
    codes = _fields(low, 4, 16) | _fields(high, 1, 1) << 4
    return _integers(WeightQuant.INT5, _signed(codes, 16), scale)


def _q8_0(blocks: Bytes) -> Quantized:
    scale, codes = blocks.split([2, 32], -1)
    return _integers(WeightQuant.INT8, _signed(codes), scale)


def _mxfp4(blocks: Bytes) -> Quantized:
    codes = _fields(blocks[..., 1:], 4, 16).flatten(1)
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    return Quantized.from_fp4(WeightQuant.MXFP4, pairs, blocks[..., 0].contiguous())


def _q2_k(blocks: Bytes) -> Quantized:
    both, codes, scale, min_scale = blocks.split([16, 64, 2, 2], -1)
    parts = KScales(_half(scale), _signed(both & 15), _half(min_scale), _signed(both >> 4))
    return _k_quant(WeightQuant.Q6K, _signed(_fields(codes, 2, 32)), parts)


def _q3_k(blocks: Bytes) -> Quantized:
    high, low, low_multipliers, high_multipliers, scale = blocks.split([32, 64, 8, 4, 2], -1)
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    multipliers = _fields(low_multipliers, 4, 8) | _fields(high_multipliers, 2, 4) << 4
    parts = KScales(_half(scale), _signed(multipliers, 32))
    return _k_quant(WeightQuant.Q6K, _signed(codes, 4), parts)


def _six_bit_scales(start: Bytes) -> KScales:
    """From the first 16 bytes of a block of Q4_K or Q5_K.

    The first four multipliers and mins are the low 6 bits of a byte each. The last four have
    their top 2 bits in those bytes, and their low 4 bits in a nibble of the rest.
    """
    scale, min_scale, first, first_mins, rest = start.split([2, 2, 4, 4, 4], -1)
    multipliers, mins = (
        _signed(torch.cat([each & 63, each >> 6 << 4 | nibbles], dim=-1))
        for each, nibbles in ((first, rest & 15), (first_mins, rest >> 4))
    )
    return KScales(_half(scale), multipliers, _half(min_scale), mins)


def _q4_k(blocks: Bytes) -> Quantized:
    start, low = blocks.split([16, 128], -1)
    return _k_quant(WeightQuant.Q4K, _signed(_fields(low, 4, 32)), _six_bit_scales(start))


def _q5_k(blocks: Bytes) -> Quantized:
    start, high, low = blocks.split([16, 32, 128], -1)
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return _k_quant(WeightQuant.Q5K, _signed(codes), _six_bit_scales(start))


def _q6_k(blocks: Bytes) -> Quantized:
    low, high, multipliers, scale = blocks.split([128, 64, 16, 2], -1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    parts = KScales(_half(scale), _signed(multipliers))
    return _k_quant(WeightQuant.Q6K, _signed(codes, 32), parts)


_KINDS: dict[Kind, tuple[Form, Callable[[Bytes], Quantized]]] = {
    Kind.Q4_0: (Form(WeightQuant.INT4, 32), _q4_0),
    Kind.Q5_0: (Form(WeightQuant.INT5, 32), _q5_0),
    Kind.Q8_0: (Form(WeightQuant.INT8, 32), _q8_0),
    Kind.MXFP4: (Form(WeightQuant.MXFP4, 128), _mxfp4),
    Kind.Q2_K: (Form(WeightQuant.Q6K, 256, mins=True), _q2_k),
    Kind.Q3_K: (Form(WeightQuant.Q6K, 256), _q3_k),
    Kind.Q4_K: (Form(WeightQuant.Q4K, 256, mins=True), _q4_k),
    Kind.Q5_K: (Form(WeightQuant.Q5K, 256, mins=True), _q5_k),
    Kind.Q6_K: (Form(WeightQuant.Q6K, 256), _q6_k),
}
