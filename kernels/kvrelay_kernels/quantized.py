"""The common format of quantized weights, whichever library wrote the checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple, Self

import torch
from torch.nn import functional

from kvrelay_kernels.checks import require

SHORTEST_RUN, LONGEST_PLAIN_RUN = 32, 128  # A K-quant's may be 256.
USUAL_RUN = 64  # Where the weights leave a choice. One scale for a whole row doubled the error.


class WeightQuant(Enum):
    INT8 = "int8"
    INT5 = "int5"
    """Only in runs of 32."""
    INT4 = "int4"
    FP8 = "fp8"
    """E4M3."""
    MXFP4 = "mxfp4"
    """E2M1, with a power of two as the scale of each 32."""
    NVFP4 = "nvfp4"
    """E2M1, with an E4M3 scale for each 16."""
    Q4K = "q4k"
    """A K-quant, as in GGUF: codes from 0 to 15, with a multiplier and a min for each 32."""
    Q5K = "q5k"
    """The same, with codes from 0 to 31."""
    Q6K = "q6k"
    """Codes from -32 to 31, with a multiplier, and perhaps a min, for each 16."""

    @property
    def bits(self) -> int:
        return next(int(character) for character in self.value if character.isdigit())

    def header_words(self, run: int, *, mins: bool = False) -> int:
        """How many int32 describe one run of an output. `mins` says whether Q6K has any."""
        if self not in K_QUANTS:
            return 1
        return 1 + run // K_QUANTS[self] // 4 * (2 if mins or self is not WeightQuant.Q6K else 1)

    def bytes_per_weight(self, run: int, *, mins: bool = False) -> float:
        return self.bits / 8 + 4 * self.header_words(run, mins=mins) / run


FP4 = {WeightQuant.MXFP4: 32, WeightQuant.NVFP4: 16}
"""The 4-bit floats, and how many weights share a scale. A run has four such groups."""
K_QUANTS = {WeightQuant.Q4K: 32, WeightQuant.Q5K: 32, WeightQuant.Q6K: 16}
"""The K-quants, and how many weights share a multiplier. A run has 128 or 256 weights."""
INTEGERS = WeightQuant.INT4, WeightQuant.INT5, WeightQuant.INT8
"""The codings with one scale and one zero for a run, narrowest first."""
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

WeightDtype = torch.dtype | WeightQuant


class KScales(NamedTuple):
    """In a K-quant, a weight is code * scale * multiplier - min_scale * min."""

    scales: torch.Tensor
    """float16, as [output][run]."""
    multipliers: torch.Tensor
    """int8, as [output][run][group]."""
    min_scales: torch.Tensor | None = None
    mins: torch.Tensor | None = None
    """These two are as the first two."""


@dataclass(frozen=True, eq=False)
class Quantized:
    """A weight is (code - zero) * scale, except as `KScales` says.

    A run is 32 to 256 inputs of one output, which share a header.
    """

    coding: WeightQuant
    codes: torch.Tensor
    """int8, as [output][run][input], padded. For FP8 and FP4 they are its bits."""
    headers: torch.Tensor
    """int32, as [output][run][word]. One word: the top 24 bits of the float32 scale, then the zero.

    For FP4, which has no zeros, each byte is the scale of a quarter of the run, lowest first.
    For a K-quant, the first word has the scale and the min scale. The multipliers' bytes follow,
    and then any mins'.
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
        run = SHORTEST_RUN if coding is WeightQuant.INT5 else run_for(group, inputs)
        if missing := -inputs % run:
            codes = functional.pad(codes, (0, missing))
        headers = (scales.float().view(torch.int32) + 0x80) & ~0xFF
        if zeros is not None:
            headers |= zeros.int() & 0xFF
        headers = headers[:, torch.arange(0, inputs, run) // group, None]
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
        factors = torch.full([len(codes)], factor, dtype=torch.float32)
        runs = codes.view(len(codes), -1, run)
        return cls(coding, runs, headers[..., None], inputs, None, factors)

    @classmethod
    def from_k_quant(
        cls, coding: WeightQuant, codes: torch.Tensor, parts: KScales, inputs: int
    ) -> Self:
        """From int8 codes, as [output][run][input]."""
        scales, multipliers, min_scales, mins = parts
        halves = scales, torch.zeros_like(scales) if min_scales is None else min_scales
        fields = [torch.stack(halves, dim=-1).view(torch.int8), multipliers]
        headers = torch.cat(fields if mins is None else [*fields, mins], dim=-1)
        return cls(coding, codes, headers.view(torch.int32), inputs)

    @property
    def has_zeros(self) -> bool:
        """Whether it has any zeros or mins."""
        if self.coding in K_QUANTS:
            return self._k_scales().mins is not None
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
        if self.coding in K_QUANTS:
            return self._k_quant_floats()[:, : self.inputs]
        is_fp8 = self.coding is WeightQuant.FP8
        codes = self.codes.view(torch.float8_e4m3fn) if is_fp8 else self.codes
        headers = self.headers
        values = codes.float().sub_(headers << 24 >> 24).mul_((headers & ~0xFF).view(torch.float32))
        values = values.flatten(1)[:, : self.inputs]
        return values if self.order is None else values[:, self.order.argsort()]

    def widened(self, coding: WeightQuant) -> Self:
        """The same weights, in a coding of the same kind with at least as many bits.

        A Q6K gets mins, so that it can be stacked with any other K-quant.
        """
        if coding is not WeightQuant.Q6K:
            return replace(self, coding=coding)
        scales, multipliers, min_scales, mins = self._k_scales()
        both = multipliers, torch.zeros_like(multipliers) if mins is None else mins
        repeats = K_QUANTS[self.coding] // K_QUANTS[coding]
        multipliers, mins = (each.repeat_interleave(repeats, dim=-1) for each in both)
        parts = KScales(scales, multipliers, min_scales, mins)
        return self.from_k_quant(coding, self.codes, parts, self.inputs)

    def _fp4_floats(self) -> torch.Tensor:
        kind = torch.float8_e4m3fn if self.coding is WeightQuant.NVFP4 else torch.float8_e8m0fnu
        scales = self.headers.contiguous().view(kind).flatten(1).float()
        values: torch.Tensor = _E2M1.to(scales.device)[self.codes.int()].view(*scales.shape, -1)
        values *= scales[..., None]
        return values.flatten(1)

    def _k_scales(self) -> KScales:
        headers, groups = self.headers.contiguous(), self.run // K_QUANTS[self.coding]
        scales, min_scales = headers.view(torch.float16)[..., :2].unbind(-1)
        multipliers, *mins = headers.view(torch.int8)[..., 4:].split(groups, dim=-1)
        return KScales(scales, multipliers, min_scales, *mins)

    def _k_quant_floats(self) -> torch.Tensor:
        scales, multipliers, min_scales, mins = self._k_scales()
        values = torch.unflatten(self.codes, 2, (multipliers.shape[2], -1)).float()
        values *= (scales.float()[..., None] * multipliers)[..., None]
        if min_scales is not None and mins is not None:
            values -= (min_scales.float()[..., None] * mins)[..., None]
        return values.flatten(1)


Weight = torch.Tensor | Quantized


def run_for(group: int, inputs: int) -> int:
    if group >= inputs:
        return USUAL_RUN if inputs % LONGEST_PLAIN_RUN else LONGEST_PLAIN_RUN
    require(group % SHORTEST_RUN == 0, f"its groups of {group} are no multiple of {SHORTEST_RUN}")
    return math.gcd(group, LONGEST_PLAIN_RUN)


def stack(parts: Sequence[Weight]) -> Weight:
    """Concatenates weights along their outputs. Narrower codes are widened, which is exact."""
    if len(parts) == 1:
        return parts[0]
    coded = [part for part in parts if isinstance(part, Quantized)]
    if not coded:
        return torch.cat([part for part in parts if isinstance(part, torch.Tensor)])
    codings = {part.coding for part in coded}
    differ = len({(part.coding, part.headers.shape[2]) for part in coded}) > 1
    if differ and (codings <= set(INTEGERS) or codings <= set(K_QUANTS)):
        widest = max(codings, key=lambda coding: coding.bits)
        coded = [part.widened(widest) for part in coded]
    forms = {(p.coding, p.run, p.order is None or p.order.numpy().tobytes()) for p in coded}
    require(len(coded) == len(parts) and len(forms) == 1, "they are not quantized alike")
    codes, headers = [part.codes for part in coded], [part.headers for part in coded]
    factors = [part.factors for part in coded if part.factors is not None]
    whole = replace(coded[0], codes=torch.cat(codes), headers=torch.cat(headers))
    return replace(whole, factors=torch.cat(factors)) if factors else whole
