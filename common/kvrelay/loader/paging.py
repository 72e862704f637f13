"""Takes some rows of a tensor that is mapped from a file, and reads little else from the disk."""

import ctypes
import mmap
import os
import sys
from pathlib import Path

import torch

_ADVICE_BYTES = 128 << 10  # Linux ignores whatever one call asks for beyond its read-ahead window.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def take_rows(tensor: torch.Tensor, rows: slice | list[int]) -> torch.Tensor:
    """Page faults would also read a window around them, which is mostly other ranks' rows."""
    span = (
        tensor[rows.start : rows.stop]
        if isinstance(rows, slice)
        else tensor[min(rows) : max(rows) + 1]
    )
    if span.is_contiguous():
        read_ahead(span.data_ptr(), span.nbytes)
    return tensor[rows]


def read_ahead(address: int, size: int) -> None:
    end = address + size
    for start in range(address - address % mmap.PAGESIZE, end, _ADVICE_BYTES):
        _madvise(start, min(_ADVICE_BYTES, end - start), mmap.MADV_WILLNEED)


def read_page(path: Path, offset: int) -> None:
    """Caches the page at that offset alone, so that a fault on it reads nothing more."""
    if sys.platform == "linux":
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), offset, 1, os.POSIX_FADV_WILLNEED)
