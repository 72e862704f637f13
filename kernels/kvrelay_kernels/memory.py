"""Large buffers, on huge pages where the system has them, and uploads to a device."""

import contextlib
import math
import mmap
import sys
from typing import Any, Self

import torch
from numpy.typing import NDArray

HUGE_PAGE_BYTES = 2 << 20
HOST = torch.device("cpu")


def resident_zeros(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = HOST
) -> torch.Tensor:
    """Zeros whose pages are already in memory, so that no step pays for faulting them in."""
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE_BYTES or device != HOST:
        return torch.zeros(shape, dtype=dtype, device=device)
    return Arena(size).take(shape, dtype)


def pinned(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """The array, in memory that the device can copy from while the host goes on."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return pinned(array, device).to(device, non_blocking=True)


class Arena(mmap.mmap):
    """Cuts tensors from one mapping, which they keep alive. So small ones share huge pages."""

    def __new__(cls, size: int) -> Self:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANON
        return super().__new__(cls, -1, size + HUGE_PAGE_BYTES, flags=flags)

    def __init__(self, size: int) -> None:
        self._next = -torch.frombuffer(self, dtype=torch.uint8).data_ptr() % HUGE_PAGE_BYTES
        # Not for the last part, whose huge page would be paid for whole.
        ask_for_huge_pages(self, self._next + size - size % HUGE_PAGE_BYTES)
        self.bytes_left = size

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        taken = torch.frombuffer(self, dtype=torch.uint8, count=size, offset=self._next)
        self._next += size + -size % 64
        self.bytes_left -= size + -size % 64
        return taken.zero_().view(dtype).view(shape)


def ask_for_huge_pages(region: mmap.mmap, length: int = sys.maxsize) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            region.madvise(mmap.MADV_HUGEPAGE, 0, length)
