"""What each activation, norm and rounding computes."""

from collections.abc import Callable

import torch
from torch.nn import functional

from kvrelay_kernels import ops
from kvrelay_kernels.quantized import FP4, WeightDtype, WeightQuant

ACTIVATIONS: dict[ops.Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    ops.Activation.NONE: lambda x: x,
    ops.Activation.SILU: functional.silu,
    ops.Activation.GELU: lambda x: functional.gelu(x, approximate="tanh"),
    ops.Activation.SIGMOID: torch.sigmoid,
    ops.Activation.SQUARED_RELU: lambda x: x.relu().square(),
    ops.Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    ops.Activation.EXACT_GELU: functional.gelu,
}
_LARGEST_INPUT = dict.fromkeys((WeightQuant.INT8, WeightQuant.INT4), 32767)
_LARGEST_INPUT |= dict.fromkeys(FP4, 21845)  # As in csrc/tile_quantized.h.


def as_left_of(x: torch.Tensor, dtype: WeightDtype) -> torch.Tensor:
    """x as it is rounded for a product with that dtype."""
    if isinstance(dtype, WeightQuant) and dtype in _LARGEST_INPUT:
        unit = x.abs().amax(-1, keepdim=True).clamp(min=2**-100) / _LARGEST_INPUT[dtype]
        return (x / unit).round() * unit
    return x.bfloat16().float() if dtype == torch.bfloat16 else x


def normed(x: torch.Tensor, norm: ops.Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def capped(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * torch.tanh(x / cap) if cap else x
