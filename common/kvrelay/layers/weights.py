"""How a layer describes the weights that it needs. The loader finds, checks and loads them.

Module names are relative to the layer's block, such as `self_attn.q_proj`.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from kvrelay.distributed.rank import Rank
from kvrelay_kernels.matrix import Matrix
from kvrelay_kernels.ops import Norm


class Part(NamedTuple):
    """Some of a stored matrix's rows."""

    stored_rows: int
    rows: Sequence[int]


def split_rows(*sizes: int, repeats: int = 1) -> list[Part]:
    """The parts of a matrix that has so many rows of each in turn, perhaps once for every head."""
    period, parts = sum(sizes), []
    for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        runs = [range(at, at + size) for at in range(start, start + repeats * period, period)]
        parts.append(Part(repeats * period, [*itertools.chain(*runs)] if runs[1:] else runs[0]))
    return parts


class Projection(NamedTuple):
    outputs: int
    rows_of: Callable[[Rank], range] | None = None
    """The rows that a rank computes. By default the ranks divide them evenly."""
    order: Sequence[int] = ()
    """If given, each run of so many rows is loaded in this order."""
    part_of: "Part | None" = None
    """If given, its module holds other projections too."""


class Stacked(NamedTuple):
    """One tensor for all experts, as [experts, outputs, inputs]."""

    name: str
    transposed: bool | None = False
    """Unless it is quantized, it is [experts, inputs, outputs]. With None, its shape tells."""
    interleaved: bool = False
    """The outputs of the gate and of the up projection take turns."""


@dataclass(frozen=True, eq=False)
class Linear:
    """Projections of one input, stacked into one matrix."""

    modules: Sequence[str]
    """One for each projection, or one that holds them all. With experts, this repeats for each."""
    inputs: int
    projections: Sequence[Projection]
    bias: bool = False
    gated: bool = False
    experts: int = 1
    suffix: str = ".weight"
    """It follows a module's name in that of its tensor."""
    exact: bool = False
    """It is held in float32, whatever the other weights are."""
    transposed: bool = False
    """The checkpoint stores it as [inputs, outputs]."""
    quantizable: bool = True
    """Whether --weights-dtype may round it to a few bits."""
    int4_bits: int = 4
    """What --weights-dtype int4 gives it: 5 or 6 where rounding costs the most quality."""
    stacked: Stacked | None = None
    """Only for experts: what some checkpoints have in place of `modules`."""
    head_rows: int = 0
    """If not 0, each so many rows are one head's own matrix, which is loaded as an expert is."""
    inverts: bool = False
    """Each head's matrix is loaded transposed, and in floats."""
    kernel: tuple[int, ...] = ()
    """For a convolution whose stride is its size: the shape in which its inputs are stored."""

    @property
    def size(self) -> int:
        return self.experts * self.inputs * sum(each.outputs for each in self.projections)


@dataclass(frozen=True, eq=False)
class NormWeights:
    """An RMS norm or, with a bias, a layer norm."""

    width: int
    epsilon: float
    offset: float = 0
    """Added to the stored weights."""
    bias: bool = False
    module: str = ""
    """With none, the norm has no weights."""
    order: Sequence[int] = ()
    """If given, the weights are loaded in this order."""
    suffix: str = ".weight"

    def named(self, module: str, **changes: Any) -> "NormWeights":
        """Another norm of this kind."""
        return replace(self, module=module, **changes)


@dataclass(frozen=True, eq=False)
class FloatTensor:
    """A tensor that every rank holds whole, in float32."""

    name: str
    shape: tuple[int, ...]
    indices: bool = False
    """It is stored as integers."""


WeightSpec = Linear | NormWeights | FloatTensor


def present(*weights: WeightSpec | None) -> list[WeightSpec]:
    return [each for each in weights if each]


@dataclass
class LoadedWeights:
    """One rank's share of each weight that the layers described."""

    dtype: torch.dtype
    """That of most of the checkpoint's floats."""
    matrices: dict[Linear, Matrix] = field(default_factory=dict)
    norms: dict[NormWeights, Norm] = field(default_factory=dict)
    tensors: dict[FloatTensor, torch.Tensor] = field(default_factory=dict)

    def tensor(self, spec: FloatTensor | None) -> torch.Tensor | None:
        return self.tensors[spec] if spec else None

    def norm(self, spec: NormWeights | None) -> Norm | None:
        return self.norms[spec] if spec else None


def whole_linear(module: str, inputs: int, outputs: int, **options: Any) -> Linear:
    """A small matrix that every rank replicates. It is not quantized, which would save little."""
    rows = Projection(outputs, Rank.everything(outputs))
    return Linear([module], inputs, [rows], quantizable=False, **options)


def rms_norm(config: Any, offset: float = 0) -> NormWeights:
    """The usual kind of norm over the hidden state, not yet named."""
    return NormWeights(config.hidden_size, config.rms_norm_eps, offset)
