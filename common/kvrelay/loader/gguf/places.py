"""Finds where in a GGUF file each tensor of transformers' model lies, and in which order."""

import math
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.loader.gguf.architectures import architecture_of
from kvrelay.loader.gguf.header import Header, Tensor
from kvrelay.loader.gguf.metadata import Metadata
from kvrelay.runtime.errors import StartupError

Indices = NDArray[np.int64]

_IN_BLOCK = re.compile(r"layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
_FUSED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
}
"""The tensor that a module may be a part of, and how many of its own heights from the end."""
_TOGETHER = (
    ("attn_q", "attn_k", "attn_v"),
    ("ssm_alpha", "ssm_beta"),
    *((f"ffn_gate{kind}", f"ffn_up{kind}") for kind in ("", "_exps", "_shexp")),
)
"""Modules that are stacked into one matrix."""
_ROW_FOR_EACH_HEAD = "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"
_ENDS_WITH_VALUES = "attn_qkv", "attn_gate", "ssm_conv1d"


class Name(NamedTuple):
    """GGUF's name for a tensor, such as blk.0.attn_q.weight."""

    block: str
    module: str
    suffix: str
    expert: int | None = None

    def __str__(self) -> str:
        return f"{self.block}{self.module}{self.suffix}"


class Place(NamedTuple):
    name: Name
    tensor: Tensor
    first_row: int
    """Where it starts in `tensor`, which may have other experts or modules before it."""


class Places:
    def __init__(self, header: Header) -> None:
        self._header, self._file = header, Metadata(header)
        self.architecture = architecture_of(header)

    def __contains__(self, wanted: str) -> bool:
        name = self._name(wanted)
        return bool(name and self._tensor(name))

    def find(self, wanted: str, shape: tuple[int, ...]) -> Place:
        name = self._name(wanted)
        if not name or not (tensor := self._tensor(name)):
            raise StartupError(f"{self._header.path} lacks the tensor {name or wanted}")
        experts, own = 1, tensor.shape
        if name.expert is not None:
            experts, own = own[0], own[1:]
        height, first = shape[0], 0
        if tensor.name != str(name) and own and own[0] > height:
            height = own[0]
            first = _FUSED[name.module][1] * shape[0] % height
        # The converter drops axes of size 1.
        fits = [n for n in own if n > 1] == [n for n in (height, *shape[1:]) if n > 1]
        whole_blocks = tensor.bytes_of(math.prod(shape[1:])) > 0
        if not (fits and whole_blocks and (name.expert or 0) < experts):
            raise StartupError(
                f"{tensor.name} in {tensor.path} is {tensor.kind.name} {list(tensor.shape)}, "
                f"but the config calls for {wanted} of shape {list(shape)}"
            )
        return Place(name, tensor, (name.expert or 0) * height + first)

    def stacked_with(self, name: Name) -> list[Tensor]:
        """The tensors of the matrix that it is a part of."""
        modules = next((each for each in _TOGETHER if name.module in each), [name.module])
        return [found for each in modules if (found := self._tensor(name._replace(module=each)))]

    def row_order(self, name: Name, height: int) -> Indices:
        """The stored row of each of transformers' rows."""
        rows = np.arange(height)
        if self.architecture.paired_rows and name.module in ("attn_q", "attn_k"):
            return rows.reshape(-1, self._file.head_dim // 2, 2).swapaxes(1, 2).flatten()
        if self.architecture.tiled_heads and name.module in _ROW_FOR_EACH_HEAD:
            return self._value_heads()
        if self.architecture.tiled_heads and name.module in _ENDS_WITH_VALUES:
            heads, values = self._value_heads(), self._file.count("ssm.inner_size")
            rows[-values:] = rows[-values:].reshape(len(heads), -1)[heads].flatten()
        return rows

    def column_order(self, name: Name) -> Indices | None:
        """If its inputs are stored out of order, the stored place of each head's."""
        if not (self.architecture.tiled_heads and name.module == "ssm_out"):
            return None
        heads = self._value_heads()
        return None if (np.diff(heads) == 1).all() else heads

    def _value_heads(self) -> Indices:
        heads = np.arange(self._file.count("ssm.time_step_rank"))
        return heads.reshape(-1, self._file.count("ssm.group_count")).T.flatten()

    def _name(self, wanted: str) -> Name | None:
        block, modules, expert = "", self.architecture.modules, _EXPERT.search(wanted)
        if inside := _IN_BLOCK.fullmatch(wanted):
            block, wanted = f"blk.{inside[1]}.", _EXPERT.sub("*", inside[2])
        module, _, suffix = wanted.rpartition(".")
        if wanted in modules:  # A parameter with no module of its own.
            return Name(block, *_split_suffix(modules[wanted]))
        if module not in modules:
            return None
        return Name(block, modules[module], f".{suffix}", int(expert[0]) if expert else None)

    def _tensor(self, name: Name) -> Tensor | None:
        tensors = self._header.tensors
        if str(name) not in tensors and name.module in _FUSED:
            name = name._replace(module=_FUSED[name.module][0])
        return tensors.get(str(name))


def _split_suffix(name: str) -> tuple[str, str]:
    module, dot, suffix = name.partition(".")
    return module, dot + suffix
