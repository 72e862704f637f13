"""What each activation, norm and rounding computes."""

from collections.abc import Callable

import torch
from torch.nn import functional

from kvrelay_kernels import ops
from kvrelay_kernels.quantized import WeightDtype, WeightQuant, inputs_per_scale

ACTIVATIONS: dict[ops.Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    ops.Activation.NONE: lambda x: x,
    ops.Activation.SILU: functional.silu,
    ops.Activation.GELU: lambda x: functional.gelu(x, approximate="tanh"),
    ops.Activation.SIGMOID: torch.sigmoid,
    ops.Activation.SQUARED_RELU: lambda x: x.relu().square(),
    ops.Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    ops.Activation.EXACT_GELU: functional.gelu,
}


def as_left_of(x: torch.Tensor, dtype: WeightDtype, run: int = 0) -> torch.Tensor:
    """x as it is rounded for a product with that dtype. `run` is that of quantized weights."""
    if isinstance(dtype, WeightQuant) and dtype is not WeightQuant.FP8:
        size = inputs_per_scale(dtype, run)
        groups = torch.unflatten(functional.pad(x, (0, -x.shape[-1] % size)), -1, (-1, size))
        tops = groups.abs().amax(-1, keepdim=True).clamp(min=2**-100)
        return ((groups * (torch.tensor(127.0) / tops)).round() * (tops / 127)).flatten(-2)[
            ..., : x.shape[-1]
        ]
    return x.bfloat16().float() if dtype == torch.bfloat16 else x


def normed(x: torch.Tensor, norm: ops.Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def capped(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * torch.tanh(x / cap) if cap else x
