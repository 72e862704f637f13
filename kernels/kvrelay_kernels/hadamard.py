"""The rotation that spreads an outlier over 64 inputs, so that rounding them to 8 bits loses less.

Weights that are quantized at load for a CPU are stored rotated, and a matmul rotates its input the
same way, which leaves their product as it was. cpu/csrc/quantized_input.h has the same rotation.
"""

import functools

import torch
from torch.nn import functional

SIZE = 64
GRID = 2**17  # SIZE whole numbers up to this add up exactly in float32, and so in any order.


@functools.cache
def matrix() -> torch.Tensor:
    """Hadamard's, after signs that keep equal inputs from adding up to one large one."""

    def sign(bits: int) -> int:
        return 1 - bits.bit_count() % 2 * 2

    rows = [[sign(k & k >> 3) * sign(k & j) for j in range(SIZE)] for k in range(SIZE)]
    return torch.tensor(rows) / 8


def rotate(rows: torch.Tensor) -> torch.Tensor:
    """Pads them to a multiple of SIZE."""
    return (_blocks(rows) @ matrix()).flatten(1)


def rotate_exactly(rows: torch.Tensor) -> torch.Tensor:
    """The same after rounding to 18 bits, so that every machine gets the same result."""
    blocks = _blocks(rows.float())
    units = blocks.abs().amax(-1, keepdim=True).clamp_(min=2**-100) * (1 / GRID)
    return ((blocks / units).round_() @ matrix()).mul_(units).flatten(1)


def rotate_back(rows: torch.Tensor) -> torch.Tensor:
    return (_blocks(rows) @ matrix().T).flatten(1)


def _blocks(rows: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(functional.pad(rows, (0, -rows.shape[1] % SIZE)), 1, (-1, SIZE))
