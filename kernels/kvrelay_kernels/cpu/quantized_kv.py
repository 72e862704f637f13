"""Quantizes and dequantizes KV in the C library, with bits that do not depend on the batch."""

import functools
from typing import Any

import torch

from kvrelay_kernels.checks import require_tensor
from kvrelay_kernels.cpu.library import ffi, installed_library, pointer
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.quantized_kv.code import Code


@functools.cache  # The cache also keeps alive the struct and the tables that it points at.
def describe(code: Code) -> Any:
    matrices = code.rotation, code.inverse_rotation
    starts = [ffi().NULL if each is None else pointer(each) for each in matrices]
    sizes = code.dims, code.units, code.streams, code.first_scale
    sections = []
    for book, *place in code.sections:
        levels = (32 * book.levels.bfloat16().view(torch.uint16).tolist())[:32]
        sections.append([book.bits, *place, *map(pointer, book), levels])
    return ffi().new("struct code *", [*starts, *sizes, code.scaling, len(sections), sections])


def encode(code: Code, vectors: torch.Tensor) -> torch.Tensor:
    if (library := installed_library()) is None:
        return code.encode(vectors)
    require_tensor("vectors", vectors, HOST, len(vectors), code.dims)
    units = torch.empty(len(vectors), code.units, dtype=torch.int16)
    library.kvk_encode(describe(code), pointer(vectors), pointer(units), len(units))
    return units


def decode(code: Code, units: torch.Tensor) -> torch.Tensor:
    if (library := installed_library()) is None:
        return code.decode(units)
    require_tensor("units", units, HOST, len(units), code.units, dtype=torch.int16)
    vectors = torch.empty(len(units), code.dims, dtype=torch.float32)
    library.kvk_decode(describe(code), pointer(units), pointer(vectors), len(units))
    return vectors
