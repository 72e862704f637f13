"""Codes of 5 and 6 bits are stored as their low 4 bits, with the rest in words of their own."""

import torch

from kvrelay_kernels.quantized import INTEGERS, Quantized, WeightQuant


def unsigned_codes(rows: Quantized) -> torch.Tensor:
    """uint8, as [output][run][input]. Signed codes are raised by half of their range."""
    signed = rows.coding in INTEGERS or rows.coding is WeightQuant.Q6K
    return rows.codes.view(torch.uint8) + (signed << rows.coding.bits - 1)


def high_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """int32, as [output][run][word]. A word has the high bits of 32 or 16 consecutive codes.

    Its byte j has those of the codes j, j + 4, j + 8 and so on, lowest first.
    """
    extra = bits - 4
    quads = torch.unflatten(codes >> 4, -1, (-1, 8 // extra, 4))
    words = quads.view(torch.int32)[..., 0]
    shifts = torch.arange(0, 8, extra, dtype=torch.int32, device=codes.device)
    return (words << shifts).sum(-1, dtype=torch.int32)
