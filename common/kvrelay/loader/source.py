"""The interface to a source of weights, and the names of the dtypes for weights and KV."""

from typing import NamedTuple, Protocol

import torch

from kvrelay_kernels.kv_layout import KvDtype
from kvrelay_kernels.quantized import Weight, WeightDtype, WeightQuant
from kvrelay_kernels.quantized_kv.code import KvQuant

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
WEIGHT_DTYPES: dict[str, WeightDtype] = {**DTYPES, **{each.value: each for each in WeightQuant}}
KV_DTYPES: dict[str, KvDtype] = {**DTYPES, **{each.name.lower(): each for each in KvQuant}}
DTYPE_NAMES = {dtype: name for names in (WEIGHT_DTYPES, KV_DTYPES) for name, dtype in names.items()}


class TensorSlice(NamedTuple):
    name: str
    """Without the `model.` or the like that a checkpoint puts before most of them."""
    shape: tuple[int, ...]
    rows: range
    transposed: bool = False
    """If it is not quantized, it is stored as [inputs, outputs]."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    @property
    def row_slice(self) -> slice:
        return slice(self.rows.start, self.rows.stop)

    def take(self, stored: torch.Tensor) -> torch.Tensor:
        return (stored.T if self.transposed else stored)[self.row_slice]


class Weights(Protocol):
    dtype: torch.dtype
    """The dtype of most of the float weights."""

    def __contains__(self, name: str) -> bool: ...

    def check(self, wanted: TensorSlice) -> float | None:
        """Raises if it is missing or of the wrong shape. If quantized, returns bytes per weight."""

    def refuse_unchecked(self) -> None: ...

    def read(self, wanted: TensorSlice) -> Weight:
        """The result may map its file until it is dropped, so callers should keep only a copy."""

    def finish(self) -> str:
        """Returns a digest of all the weights, independent of the files and of the rows read."""
