"""The interface to a source of weights, and the names of the dtypes for weights and KV."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from kvrelay.loader.hashes import TensorHashes
from kvrelay.loader.paging import take_rows
from kvrelay_kernels.kv_layout import KvDtype
from kvrelay_kernels.quantized import Weight, WeightDtype, WeightQuant
from kvrelay_kernels.quantized_kv.code import KvQuant

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
WEIGHT_DTYPES: dict[str, WeightDtype] = {
    **DTYPES,
    "int8": WeightQuant.INT8,
    "fp8": WeightQuant.FP8,
    "int4": WeightQuant.Q4K,
}
KV_DTYPES: dict[str, KvDtype] = {**DTYPES, **{each.name.lower(): each for each in KvQuant}}
DTYPE_NAMES = {dtype: name for names in (WEIGHT_DTYPES, KV_DTYPES) for name, dtype in names.items()}


class TensorSlice(NamedTuple):
    name: str
    """Without the `model.` or the like that a checkpoint puts before most of them."""
    shape: tuple[int, ...]
    rows: Sequence[int]
    transposed: bool = False
    """If it is not quantized, it is stored as [inputs, outputs]."""
    experts: int = 0
    """If not 0, it is stored with a first axis of so many experts."""
    expert: int = 0
    indices: bool = False
    """It is stored as integers."""

    @property
    def first_axes(self) -> tuple[int, ...]:
        return (self.experts,) if self.experts else ()

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.first_axes + (self.shape[::-1] if self.transposed else self.shape)

    @property
    def row_index(self) -> slice | list[int]:
        """A slice where possible, since that copies nothing."""
        rows = self.rows
        return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else list(rows)

    def take(self, stored: torch.Tensor) -> torch.Tensor:
        own = stored[self.expert] if self.experts else torch.atleast_1d(stored)
        return take_rows(own.T if self.transposed else own, self.row_index)


class Weights(Protocol):
    dtype: torch.dtype
    """The dtype of most of the float weights."""
    files: Sequence[Path]
    """Those that decide the weights, beside the model's config."""
    hashes: TensorHashes

    def __contains__(self, name: str) -> bool: ...

    def check(self, wanted: TensorSlice) -> float | None:
        """Raises if it is missing or of the wrong shape. If quantized, returns bytes per weight."""

    def refuse_unchecked(self) -> None: ...

    def read(self, wanted: TensorSlice) -> Weight:
        """The result may map its file until it is dropped, so callers should keep only a copy."""

    def finish(self) -> str:
        """Returns a digest of all of `hashes`, independent of the files and of the rows read."""
