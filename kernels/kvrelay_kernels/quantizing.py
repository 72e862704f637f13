"""Quantizes float weights at load, with the same result on every machine.

So every operation here is elementwise, or a sum that is exact in any order. A GPU divides by a
constant by multiplying, so all devices do.
"""

import torch
from torch.nn import functional

from kvrelay_kernels.quantized import (
    K_QUANTS,
    USUAL_RUN,
    KScales,
    Quantized,
    Weight,
    WeightDtype,
    WeightQuant,
)

GRID = 4095  # A group is fitted as whole numbers up to this, so that float32 sums it exactly.
MARGINS = (0.2, 0.0), (-0.2, 0.4), (0.4, -0.2), (0.0, 0.2)
"""The fits to try: how many steps a group's weights reach past the lowest and the highest code.

A search over random groups found these four to be the best together.
"""
LARGEST_MULTIPLIER = 127


def convert(weight: Weight, dtype: WeightDtype | None) -> Weight:
    """Converts to `dtype`, except that a quantized weight is never quantized again."""
    if isinstance(dtype, torch.dtype):
        return (weight.floats() if isinstance(weight, Quantized) else weight).to(dtype)
    return quantize(weight, dtype) if dtype and isinstance(weight, torch.Tensor) else weight


def own_run(coding: WeightQuant, inputs: int) -> int:
    """The run that `quantize` uses. Inputs are padded to whole runs."""
    if coding in K_QUANTS:
        return 256 if -inputs % 256 < 128 else 128
    return USUAL_RUN


def quantize(weight: torch.Tensor, coding: WeightQuant) -> Quantized:
    """`coding` is INT8, FP8 or a K-quant."""
    run = own_run(coding, inputs := weight.shape[1])
    runs = functional.pad(weight.float(), (0, -inputs % run)).unflatten(1, (-1, run))
    if coding in K_QUANTS:
        groups = runs.unflatten(2, (-1, K_QUANTS[coding]))
        codes, parts = _symmetric(groups) if coding is WeightQuant.Q6K else _fitted(groups, coding)
        return Quantized.from_k_quant(coding, codes.flatten(2).to(torch.int8), parts, inputs)
    steps = runs.abs().amax(-1, keepdim=True) * (1 / (448 if coding is WeightQuant.FP8 else 127))
    scales = steps.clamp_(min=2**-100).bfloat16().float()
    if coding is WeightQuant.FP8:
        codes = (runs / scales).to(torch.float8_e4m3fn).view(torch.int8)
    else:
        codes = (runs / scales).round_().to(torch.int8)  # Rounding the scale moves none past 127.
    return Quantized(coding, codes, scales.view(torch.int32), inputs)


def _symmetric(groups: torch.Tensor) -> tuple[torch.Tensor, KScales]:
    """Q6K. The weight furthest from zero gets the code -32, since there is no code 32."""
    lowest, highest = groups.amin(-1), groups.amax(-1)
    furthest = torch.where(highest > -lowest, highest, lowest)
    scales, multipliers, steps = _in_two_levels(furthest * (-1 / 32))
    return _nearest(groups, steps).clamp_(-32, 31), KScales(scales, multipliers)


def _fitted(groups: torch.Tensor, coding: WeightQuant) -> tuple[torch.Tensor, KScales]:
    """Q4K and Q5K. Each pair of margins gives codes, and least squares their step and offset.

    The pair with the least error wins.
    """
    top, count = 2**coding.bits - 1, groups.shape[-1]
    lowest, highest = groups.amin(-1), groups.amax(-1)
    unit = (highest - lowest).clamp_(min=2**-100) * (1 / GRID)
    grid = (groups - lowest[..., None]).div_(unit[..., None]).round_()
    total, fits = grid.sum(-1), []
    for below, above in MARGINS:  # None is half a step, so every code is in range.
        codes = (grid * ((top + below + above) / GRID)).sub_(below).round_()
        sums = codes.sum(-1)
        variance = (count * (codes * codes).sum(-1) - sums * sums).clamp_(min=1)
        covariance = count * codes.mul_(grid).sum(-1) - sums * total
        step = covariance / variance
        fits.append((step * covariance, step, (total - step * sums) * (1 / count)))
    merit, step, offset = fits[0]  # The squared error falls as the merit rises.
    for other in fits[1:]:
        pairs = zip(other, (merit, step, offset), strict=True)
        merit, step, offset = [torch.where(other[0] > merit, new, old) for new, old in pairs]
    scales, multipliers, steps = _in_two_levels(step * unit)
    min_scales, mins, depths = _in_two_levels(-(lowest + offset * unit))
    codes = _nearest(groups + depths[..., None], steps).clamp_(0, top)
    return codes, KScales(scales, multipliers, min_scales, mins)


def _in_two_levels(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns a float16 for each run, a byte for each of its groups, and their products."""
    largest = values.abs().amax(-1, keepdim=True) * (1 / LARGEST_MULTIPLIER)
    scales = (largest + 2**-24).half()  # float16's least step, so that a tiny one is rounded up.
    multipliers = (values / scales).round_().clamp_(-LARGEST_MULTIPLIER, LARGEST_MULTIPLIER)
    return scales[..., 0], multipliers.to(torch.int8), multipliers * scales


def _nearest(groups: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    return (groups / torch.where(steps == 0, 1, steps)[..., None]).round_()
