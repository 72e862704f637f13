"""Hyper-connections: the hidden state is several streams, which each layer mixes as it passes."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.layers.layer import Connection, Forward, Layer, ResidualLayer
from kvrelay.layers.weights import FloatTensor, NormWeights, present, whole_linear
from kvrelay_kernels.ops import MOST_STREAMS, CopyColumns, Matmul, Op, ReadStreams, WriteStreams

STREAMS, _MIXES = "streams", "mixes"  # In `Forward.kept`.


class _Mixes:
    """Projects a token's streams to the logits of their mixing weights.

    `sections` has the number of logits for reading the streams and, in a hyper-connection, for
    writing to them and for mixing them with each other. Each section has a learned scale.
    """

    def __init__(self, config: Any, name: str, sections: list[int]) -> None:
        width, count, self._sections = config.hc_mult * config.hidden_size, sum(sections), sections
        self._linear = whole_linear(f"{name}_fn", width, count, suffix="", exact=True)
        self._norm, self._epsilon = NormWeights(width, config.rms_norm_eps), config.hc_eps
        self._scales = FloatTensor(f"{name}_scale", (len(sections),))
        self._bias = FloatTensor(f"{name}_base", (count,))
        self.weights = present(self._linear, self._norm, self._scales, self._bias)

    def read(self, forward: Forward) -> Iterator[Op]:
        batch, weights, streams = forward.batch, forward.weights, forward.kept[STREAMS]
        mixes = forward.kept[_MIXES] = forward.buffer(_MIXES, sum(self._sections))
        yield Matmul(
            batch, streams, weights.matrices[self._linear], mixes, weights.norms[self._norm]
        )
        yield ReadStreams(batch, streams, *self.operands(forward), forward.hidden.whole)

    def operands(self, forward: Forward) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, float]:
        scales, bias = (forward.weights.tensors[each] for each in (self._scales, self._bias))
        scales = scales.repeat_interleave(torch.tensor(self._sections, device=scales.device))
        return forward.kept[_MIXES], scales, bias, self._epsilon


class HyperConnection(Connection):
    def __init__(self, config: Any, place: int) -> None:
        """`place` is 0 for a block's mixer, and 1 for its feed-forward."""
        count, self._iterations = config.hc_mult, max(config.hc_sinkhorn_iters, 1)
        self._mixes = _Mixes(config, ("hc_attn", "hc_ffn")[place], [count, count, count * count])
        self.weights = self._mixes.weights

    def read(self, forward: Forward) -> Iterator[Op]:
        yield from self._mixes.read(forward)

    def write(self, forward: Forward, output: torch.Tensor) -> Iterator[Op]:
        operands, streams = self._mixes.operands(forward), forward.kept[STREAMS]
        yield WriteStreams(forward.batch, output, *operands, self._iterations, streams)


class SplitStreams(Layer):
    """Before the first block: each stream starts as the embedding."""

    def __init__(self, config: Any) -> None:
        if not 1 < config.hc_mult <= MOST_STREAMS:
            raise ValueError(f"hc_mult is {config.hc_mult}, not 2 to {MOST_STREAMS}")
        self.weights, self.floats_per_row = [], config.hc_mult * config.hidden_size

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        hidden, width = forward.hidden.whole, forward.hidden.whole.shape[1]
        streams = forward.kept[STREAMS] = forward.buffer(STREAMS, self.floats_per_row)
        for at in range(0, self.floats_per_row, width):
            yield CopyColumns(forward.batch, hidden, streams, 0, width, at)


class JoinStreams(Layer):
    """After the last block: the hidden state is a learned mix of the streams, or their mean."""

    floats_per_row = 0

    def __init__(self, config: Any, name: str = "") -> None:
        """`name` is the prefix of the learned mix's weights. Without it, the mean is taken."""
        self._count: int = config.hc_mult
        self._mixes = _Mixes(config, name, [self._count]) if name else None
        self.weights = self._mixes.weights if self._mixes else []

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        if self._mixes:
            yield from self._mixes.read(forward)
            return
        zeros = forward.buffer("no mixes", self._count)
        equal = zeros[0] - math.log(self._count - 1)  # Its sigmoid is 1 / count.
        streams, hidden = forward.kept[STREAMS], forward.hidden.whole
        yield ReadStreams(forward.batch, streams, zeros, zeros[0], equal, 0, hidden)
