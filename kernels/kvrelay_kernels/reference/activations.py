"""What each activation, norm and rounding computes."""

from collections.abc import Callable

import torch
from torch.nn import functional

from kvrelay_kernels import ops
from kvrelay_kernels.hadamard import rotate, rotate_back
from kvrelay_kernels.matrix import Matrix
from kvrelay_kernels.quantized import FP4, K_QUANTS, WeightDtype, WeightQuant

ACTIVATIONS: dict[ops.Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    ops.Activation.NONE: lambda x: x,
    ops.Activation.SILU: functional.silu,
    ops.Activation.GELU: lambda x: functional.gelu(x, approximate="tanh"),
    ops.Activation.SIGMOID: torch.sigmoid,
    ops.Activation.SQUARED_RELU: lambda x: x.relu().square(),
    ops.Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    ops.Activation.EXACT_GELU: functional.gelu,
}


def as_left_of(x: torch.Tensor, dtype: WeightDtype) -> torch.Tensor:
    """x as it is rounded for a product with floats of that dtype."""
    return x.bfloat16().float() if dtype == torch.bfloat16 else x


def as_input_of(x: torch.Tensor, weights: Matrix) -> torch.Tensor:
    """x as it is rounded for a product with those weights, as in csrc/quantized_input.h."""
    if isinstance(weights.dtype, torch.dtype) or weights.dtype is WeightQuant.FP8:
        return as_left_of(x, weights.dtype)
    if weights.order is not None:
        return _in_8_bits(x[:, weights.order], 32)[:, weights.order.argsort()]
    span = (FP4 | K_QUANTS).get(weights.dtype, 64 if weights.rotated else 32)
    if weights.rotated:
        return rotate_back(_in_8_bits(rotate(x), span))[:, : weights.inputs]
    return _in_8_bits(x, span)


def _in_8_bits(x: torch.Tensor, span: int) -> torch.Tensor:
    spans = torch.unflatten(functional.pad(x, (0, -x.shape[1] % span)), 1, (-1, span))
    units = spans.abs().amax(-1, keepdim=True).clamp(min=2**-100) / 127
    return ((spans / units).round() * units).flatten(1)[:, : x.shape[1]]


def normed(x: torch.Tensor, norm: ops.Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def capped(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * torch.tanh(x / cap) if cap else x
