"""Checks of shapes and indices. The C and Triton kernels check nothing themselves."""

from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_indices(name: str, values: Collection[int], limit: int) -> None:
    if values and not 0 <= min(values) <= max(values) < limit:
        worst = min(values) if min(values) < 0 else max(values)
        raise ValueError(f"{name} {worst} is not within 0..{limit - 1}")


class Ranges:
    """Checks each row of an int32 array against a named range, all rows at once."""

    def __init__(self, **ranges: range) -> None:
        self._ranges = ranges
        self._starts = np.array([[each.start] for each in ranges.values()], np.int32)
        self._sizes = np.array([[len(each)] for each in ranges.values()], np.uint32)

    def check(self, values: NDArray[np.int32]) -> None:
        if values.dtype != np.int32 or values.shape[:-1] != (len(self._ranges),):
            names = ", ".join(self._ranges)
            raise ValueError(f"{values.dtype} of shape {values.shape} is not int32 rows of {names}")
        outside = (values - self._starts).view(np.uint32) >= self._sizes
        if np.count_nonzero(outside):
            row, column = np.argwhere(outside)[0]
            name, allowed = list(self._ranges.items())[row]
            found = f"{name.replace('_', ' ')} {values[row, column]}"
            raise ValueError(f"{found} is not within {allowed.start}..{allowed.stop - 1}")


def require_tensor(
    name: str, tensor: Tensor, device: torch.device, *shape: int, dtype: torch.dtype = torch.float32
) -> None:
    if tensor.dtype != dtype:
        raise ValueError(f"{name} is {tensor.dtype}, not {dtype}")
    if tensor.device != device or not tensor.is_contiguous():
        raise ValueError(f"{name} is not contiguous memory on {device}")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {shape}")


def require_apart(x: Tensor, out: Tensor) -> None:
    apart = x.data_ptr() + x.nbytes <= out.data_ptr() or out.data_ptr() + out.nbytes <= x.data_ptr()
    require(apart, "an op's output overlaps its input")


def pair_of(dtype: torch.dtype) -> int:
    """2 for BF16, whose dot-product instruction takes terms in adjacent pairs, and otherwise 1."""
    require(dtype in FLOAT_DTYPES, f"{dtype} is not one of {FLOAT_DTYPES}")
    return 2 if dtype == torch.bfloat16 else 1
