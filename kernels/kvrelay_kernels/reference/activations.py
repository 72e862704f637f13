"""What each activation computes."""

from collections.abc import Callable

import torch
from torch.nn import functional

from kvrelay_kernels import ops

ACTIVATIONS: dict[ops.Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    ops.Activation.NONE: lambda x: x,
    ops.Activation.SILU: functional.silu,
    ops.Activation.GELU: lambda x: functional.gelu(x, approximate="tanh"),
    ops.Activation.SIGMOID: torch.sigmoid,
    ops.Activation.SQUARED_RELU: lambda x: x.relu().square(),
}
