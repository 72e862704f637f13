"""The checks that stand between callers and raw pointers."""

from collections.abc import Collection

import torch

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_indices(name: str, values: Collection[int], limit: int) -> None:
    if values and not 0 <= min(values) <= max(values) < limit:
        worst = min(values) if min(values) < 0 else max(values)
        raise ValueError(f"{name} {worst} is not within 0..{limit - 1}")


def require_floats(name: str, tensor: torch.Tensor, device: torch.device, *shape: int) -> None:
    """The tensor is contiguous float32 on the device, with exactly this shape."""
    require(tensor.dtype == torch.float32, f"{name} is {tensor.dtype}, not float32")
    in_place = tensor.device == device and tensor.is_contiguous()
    require(in_place, f"{name} is not contiguous memory on {device}")
    require(tensor.shape == shape, f"{name} has shape {tuple(tensor.shape)}, not {shape}")


def require_apart(x: torch.Tensor, out: torch.Tensor) -> None:
    apart = x.data_ptr() + x.nbytes <= out.data_ptr() or out.data_ptr() + out.nbytes <= x.data_ptr()
    require(apart, "an op's output overlaps its input")


def pair_of(dtype: torch.dtype) -> int:
    """How many terms of a sum are stored side by side: the BF16 dot product takes two at once."""
    require(dtype in FLOAT_DTYPES, f"{dtype} is not one of {FLOAT_DTYPES}")
    return 2 if dtype == torch.bfloat16 else 1
