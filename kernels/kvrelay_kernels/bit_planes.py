"""Codes of 5 and 6 bits are stored as their low 4 bits, with the rest in words of their own."""

import torch

from kvrelay_kernels.quantized import INTEGERS, Quantized, WeightQuant


def unsigned_codes(rows: Quantized) -> torch.Tensor:
    """uint8, as [output][run][input]. Signed codes are raised by half of their range."""
    return rows.codes.view(torch.uint8) + raised_by(rows.coding)


def raised_by(coding: WeightQuant) -> int:
    return (coding in INTEGERS or coding is WeightQuant.Q6K) << coding.bits - 1


def high_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """int32, as [output][run][word]. A word has the high bits of 32 or 16 consecutive codes.

    Its byte j has those of the codes j, j + 4, j + 8 and so on, lowest first.
    """
    extra = bits - 4
    quads = torch.unflatten(codes >> 4, -1, (-1, 8 // extra, 4))
    words = quads.view(torch.int32)[..., 0]
    shifts = torch.arange(0, 8, extra, dtype=torch.int32, device=codes.device)
    return (words << shifts).sum(-1, dtype=torch.int32)


def high_bits(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `high_words`: uint8, as [output][run][input], above the low 4 bits."""
    extra = bits - 4
    place = torch.arange(32 // extra)
    highs = words[..., None] >> place % 4 * 8 + place // 4 * extra & (1 << extra) - 1
    return (highs << 4).flatten(2).byte()
