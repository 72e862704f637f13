"""Compact codes for the C library, and its conversions, whose bits are free of the batch."""

import functools

import torch

from kvrelay_kernels.checks import require
from kvrelay_kernels.compact.code import Code
from kvrelay_kernels.cpu import abi


@functools.cache  # Which also keeps alive the tables that it points at.
def describe(code: Code) -> abi.Code:
    turns = (None if turn is None else turn.data_ptr() for turn in (code.turn, code.turn_back))
    sizes = code.dims, code.units, code.streams, code.first_scale
    described = abi.Code(*turns, *sizes, code.scaling, len(code.sections))
    for target, (book, *place) in zip(described.sections, code.sections, strict=False):
        target.bits, target.first_dim, target.dims, target.first_unit = book.bits, *place
        target.magnitudes, target.bounds = book.magnitudes.data_ptr(), book.bounds.data_ptr()
        target.levels[:] = (32 * book.levels.bfloat16().view(torch.uint16).tolist())[:32]
    return described


def encode(code: Code, vectors: torch.Tensor) -> torch.Tensor:
    if (library := abi.installed_library()) is None:
        return code.encode(vectors)
    _require_rows(vectors, code.dims, torch.float32)
    units = torch.empty(len(vectors), code.units, dtype=torch.int16)
    library.kvk_encode(describe(code), vectors.data_ptr(), units.data_ptr(), len(units))
    return units


def decode(code: Code, units: torch.Tensor) -> torch.Tensor:
    if (library := abi.installed_library()) is None:
        return code.decode(units)
    _require_rows(units, code.units, torch.int16)
    vectors = torch.empty(len(units), code.dims, dtype=torch.float32)
    library.kvk_decode(describe(code), units.data_ptr(), vectors.data_ptr(), len(units))
    return vectors


def _require_rows(rows: torch.Tensor, width: int, dtype: torch.dtype) -> None:
    fits = (
        rows.is_cpu and rows.is_contiguous() and (rows.shape[1:], rows.dtype) == ((width,), dtype)
    )
    require(fits, f"these are not contiguous rows of {width} {dtype} on the host")
