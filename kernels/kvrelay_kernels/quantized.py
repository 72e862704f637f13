"""The common format of quantized weights, whichever library wrote the checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self

import torch
from torch.nn import functional

from kvrelay_kernels.checks import require

SHORTEST_RUN, LONGEST_RUN = 32, 128
OWN_RUN = 64  # The run that `quantize` uses. One scale for a whole row doubled the error.


class WeightQuant(Enum):
    INT8 = "int8"
    INT4 = "int4"
    FP8 = "fp8"
    """E4M3."""
    MXFP4 = "mxfp4"
    """E2M1, with a power of two as the scale of each 32."""
    NVFP4 = "nvfp4"
    """E2M1, with an E4M3 scale for each 16."""

    @property
    def bits(self) -> int:
        return 8 if self in (WeightQuant.INT8, WeightQuant.FP8) else 4

    def bytes_per_weight(self, run: int) -> float:
        return self.bits / 8 + 4 / run


FP4 = {WeightQuant.MXFP4: 32, WeightQuant.NVFP4: 16}
"""The 4-bit floats, and how many weights share a scale. A run has four such groups."""
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

WeightDtype = torch.dtype | WeightQuant


@dataclass(frozen=True, eq=False)
class Quantized:
    """A weight is (code - zero) * scale. A run is 32 to 128 inputs that share a scale and zero."""

    coding: WeightQuant
    codes: torch.Tensor
    """int8, as [output][run][input], padded. For FP8 and FP4 they are its bits."""
    headers: torch.Tensor
    """int32, as [output][run]: the top 24 bits of the float32 scale, then the zero.

    For FP4, which has no zeros, each byte is the scale of a quarter of the run, lowest first.
    """
    inputs: int
    order: torch.Tensor | None = None
    """The input that each position stands for, if they were reordered (GPTQ's act-order)."""
    factors: torch.Tensor | None = None
    """For FP4: one more scale for each output, in float32."""

    @classmethod
    def from_groups(
        cls,
        coding: WeightQuant,
        codes: torch.Tensor,
        group: int,
        scales: torch.Tensor,
        zeros: torch.Tensor | None = None,
        order: torch.Tensor | None = None,
    ) -> Self:
        """From [output][input] codes, and [output][group] scales and zeros."""
        inputs = codes.shape[1]
        run = run_for(group, inputs)
        if missing := -inputs % run:
            codes = functional.pad(codes, (0, missing))
        headers = (scales.float().view(torch.int32) + 0x80) & ~0xFF
        if zeros is not None:
            headers |= zeros.int() & 0xFF
        headers = headers[:, torch.arange(0, inputs, run) // group]
        return cls(coding, codes.unflatten(1, (-1, run)), headers, inputs, order)

    @classmethod
    def from_fp4(
        cls, coding: WeightQuant, packed: torch.Tensor, scales: torch.Tensor, factor: float = 1
    ) -> Self:
        """From bytes: [output][input / 2] of codes, lowest bits first, and [output][group]."""
        inputs, run = 2 * packed.shape[1], 4 * FP4[coding]
        packed = functional.pad(packed, (0, -inputs % run // 2))
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).view(torch.int8)
        headers = functional.pad(scales, (0, -scales.shape[1] % 4)).clone().view(torch.int32)
        factors = torch.full([len(codes)], factor)
        return cls(coding, codes.view(len(codes), -1, run), headers, inputs, None, factors)

    @property
    def has_zeros(self) -> bool:
        return self.coding not in FP4 and bool((self.headers & 0xFF).any())

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def run(self) -> int:
        return self.codes.shape[2]

    def __getitem__(self, outputs: torch.Tensor | slice | list[int]) -> Self:
        factors = None if self.factors is None else self.factors[outputs]
        return replace(
            self, codes=self.codes[outputs], headers=self.headers[outputs], factors=factors
        )

    def to(self, device: torch.device) -> Self:
        tensors = {k: v for k, v in vars(self).items() if isinstance(v, torch.Tensor)}
        moved: dict[str, Any] = {name: each.to(device) for name, each in tensors.items()}
        return replace(self, **moved)

    def floats(self) -> torch.Tensor:
        if self.factors is not None:
            return self._fp4_floats()[:, : self.inputs] * self.factors[:, None]
        is_fp8 = self.coding is WeightQuant.FP8
        codes = self.codes.view(torch.float8_e4m3fn) if is_fp8 else self.codes
        headers = self.headers[..., None]
        values = codes.float().sub_(headers << 24 >> 24).mul_((headers & ~0xFF).view(torch.float32))
        values = values.flatten(1)[:, : self.inputs]
        return values if self.order is None else values[:, self.order.argsort()]

    def _fp4_floats(self) -> torch.Tensor:
        kind = torch.float8_e4m3fn if self.coding is WeightQuant.NVFP4 else torch.float8_e8m0fnu
        scales = self.headers.contiguous().view(kind).float()
        values = _E2M1.to(scales.device)[self.codes.int()].view(*scales.shape, -1)
        return values.mul_(scales[..., None]).flatten(1)


Weight = torch.Tensor | Quantized


def run_for(group: int, inputs: int) -> int:
    if group >= inputs:
        return OWN_RUN if inputs % LONGEST_RUN else LONGEST_RUN
    require(group % SHORTEST_RUN == 0, f"its groups of {group} are no multiple of {SHORTEST_RUN}")
    return math.gcd(group, LONGEST_RUN)


def stack(parts: Sequence[Weight]) -> Weight:
    """Concatenates weights along their outputs."""
    if len(parts) == 1:
        return parts[0]
    coded = [part for part in parts if isinstance(part, Quantized)]
    if not coded:
        return torch.cat([part for part in parts if isinstance(part, torch.Tensor)])
    forms = {(p.coding, p.run, p.order is None or p.order.numpy().tobytes()) for p in coded}
    require(len(coded) == len(parts) and len(forms) == 1, "they are not quantized alike")
    codes, headers = [part.codes for part in coded], [part.headers for part in coded]
    factors = [part.factors for part in coded if part.factors is not None]
    whole = replace(coded[0], codes=torch.cat(codes), headers=torch.cat(headers))
    return replace(whole, factors=torch.cat(factors)) if factors else whole


def convert(weight: Weight, dtype: WeightDtype | None) -> Weight:
    """Converts to `dtype`, except that a quantized weight is never quantized again."""
    if isinstance(dtype, torch.dtype):
        return (weight.floats() if isinstance(weight, Quantized) else weight).to(dtype)
    return quantize(weight, dtype) if dtype and isinstance(weight, torch.Tensor) else weight


def quantize(weight: torch.Tensor, coding: WeightQuant) -> Quantized:
    """Rounds to the nearest code, with the same result on every machine."""
    runs = functional.pad(weight.float(), (0, -weight.shape[1] % OWN_RUN))
    runs, zeros = runs.unflatten(1, (-1, OWN_RUN)), None
    lowest, highest = runs.amin(-1).clamp_(max=0), runs.amax(-1).clamp_(min=0)
    if coding is WeightQuant.INT4:  # Four bits are too few to waste any on a symmetric range.
        steps = (highest - lowest) * (1 / 15)  # A GPU divides by multiplying, so all do.
    else:
        steps = torch.maximum(highest, -lowest) * (1 / (448 if coding is WeightQuant.FP8 else 127))
    scales = steps.clamp_(min=2**-100).bfloat16().float()
    codes = runs / scales[..., None]
    if coding is WeightQuant.FP8:
        codes = codes.to(torch.float8_e4m3fn).view(torch.int8)
    elif coding is WeightQuant.INT4:
        zeros = -8 - (lowest / scales).round_()
        codes = codes.round_().add_(zeros[..., None]).clamp_(-8, 7).to(torch.int8)
    else:
        codes = codes.round_().to(torch.int8)  # Rounding the scale moves none past 127.
    headers = scales.view(torch.int32) | (0 if zeros is None else zeros.int() & 0xFF)
    return Quantized(coding, codes, headers, weight.shape[1])
