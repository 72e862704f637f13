"""The operands, other than tensors and matrices, that several kinds of op take."""

import copy
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, dataclass_transform

import torch
from torch import Tensor

from kvrelay_kernels.batch import Batch
from kvrelay_kernels.checks import require

MOST_PIECES = 8


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    """The tanh approximation."""
    SIGMOID = 3
    SQUARED_RELU = 4
    QUICK_GELU = 5
    """x * sigmoid(1.702 * x)."""
    EXACT_GELU = 6


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class Frozen:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)


class Norm(Frozen):
    """An RMS norm. With a bias it is a layer norm, which first takes away the mean."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None


class Routes:
    """The experts that each row goes to. An assignment is one such pair: row * top_k + rank."""

    def __init__(self, batch: Batch, experts: int, top_k: int) -> None:
        require(0 < top_k <= experts, f"cannot pick {top_k} of {experts} experts")
        self.batch, self.experts, self.top_k = batch, experts, top_k
        self.max_assignments = batch.max_rows * top_k
        self.weights = torch.zeros(self.max_assignments, device=batch.device)
        self.chosen, self.order, self.starts = (
            torch.zeros(size, dtype=torch.int32, device=batch.device)
            for size in (self.max_assignments, self.max_assignments, experts + 1)
        )
        """Each assignment's expert, the assignments sorted by expert, and each expert's start."""
        self.first_expert = 0

    def only_to(self, experts: range) -> "Routes":
        """A view for a matmul whose matrix has only these experts. It leaves other rows alone."""
        view = copy.copy(self)
        view.first_expert, view.experts = experts.start, len(experts)
        view.starts = self.starts[experts.start : experts.stop + 1]
        return view


class CacheLayer(NamedTuple):
    """Where a layer's keys and values are.

    All of a block's layers have one shape. A layer of the model with more heads than that, or with
    wider ones, takes `span` consecutive ones. Its KV heads are cut into pieces of the block's head
    size, and piece p is stored in the block's head p // span, in layer index + p % span.
    """

    group: int
    """Which of a sequence's block tables lists its blocks."""
    index: int  # type: ignore[assignment]  # It hides tuple.index.
    """Its first place among the layers of a block."""
    heads: int = 1
    """How many KV heads it has for each of the block's."""
    pieces: int = 1
    """How many times as wide they are."""
    rate: int = 1
    """A compressed layer keeps one entry for so many tokens, which the last of them writes."""
    lane: int = 0
    """It is kept so many positions before that token, so that several layers share one place.

    The block size must keep it in that token's block, since a full block never changes.
    """
    lead: int = 0
    """If rate - 1, position 0 has an entry to itself, and the groups of tokens start after it."""

    @property
    def span(self) -> int:
        return self.heads * self.pieces
