"""Quantizes weights to 8 bits, with the same result on every machine."""

import torch
from torch.nn import functional

RUN = 64
"""How many consecutive inputs share a scale. One scale for a whole row cost twice the error."""
BYTES_PER_WEIGHT = 1 + 2 / RUN


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 values as [output][run][input], padded with zeros, and BF16 scales as [output][run]."""
    runs = functional.pad(weight, (0, -weight.shape[1] % RUN)).unflatten(1, (-1, RUN))
    values = runs.new_empty(runs.shape, dtype=torch.int8)
    scales = runs.new_empty(runs.shape[:2], dtype=torch.bfloat16)
    for start in range(0, len(runs), 256):  # Keeps the float32 copy small.
        rows = slice(start, start + 256)
        part = runs[rows].to(torch.float32, copy=True)
        scales[rows] = (part.abs().amax(-1) / 127).clamp_(min=2**-100)
        # Rounding the scale moves a value by less than a half, so none passes 127.
        values[rows] = part.div_(scales[rows, :, None].float()).round_()
    return values, scales


def dequantize(values: torch.Tensor, scales: torch.Tensor, inputs: int) -> torch.Tensor:
    return (values * scales[..., None].float()).flatten(1)[:, :inputs]
