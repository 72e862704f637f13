"""Per-layer embeddings: each block gets a short vector of its own for every token."""

from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.distributed.rank import Rank
from kvrelay.layers.feed_forward import activation_named
from kvrelay.layers.layer import Forward, Layer, ResidualLayer
from kvrelay.layers.weights import Linear, NormWeights, Projection
from kvrelay_kernels.ops import AddNormed, CopyColumns, Op

_LOOKED_UP, _PROJECTED = "looked up for layers", "projected for layers"


class LayerEmbeddings(Layer):
    """It comes before the first block, and leaves the hidden state as it is.

    A block's vector has two parts: one from a table, and a projection of the token's embedding.
    """

    def __init__(self, config: Any) -> None:
        self.dims: int = config.hidden_size_per_layer_input
        width, tokens = config.num_hidden_layers * self.dims, config.vocab_size_per_layer_input
        self._table = Linear(["embed_tokens_per_layer"], width, [Projection(tokens)])
        self._project = Linear(
            ["per_layer_model_projection"], config.hidden_size, [Projection(width)]
        )
        self.norm = NormWeights(self.dims, config.rms_norm_eps, module="per_layer_projection_norm")
        self.weights, self.floats_per_row = [self._table, self._project, self.norm], 2 * width

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        found, projected = (
            forward.sharded(n, self._table.inputs) for n in (_LOOKED_UP, _PROJECTED)
        )
        yield from forward.embed(self._table, found, root_in(self.dims, forward.weights.dtype))
        yield forward.project(
            self._project, residual, projected.own, scale=self._project.inputs**-0.5
        )
        yield from projected.gather
        forward.kept |= {_LOOKED_UP: found.whole, _PROJECTED: projected.whole}


class LayerEmbedding(Layer):
    """Adds one block's vector to the hidden state, through a gate that reads that."""

    def __init__(self, config: Any, every: LayerEmbeddings, number: int) -> None:
        hidden, dims = config.hidden_size, every.dims
        self._every, self._first = every, number * dims
        self._activation = activation_named(config.hidden_activation)
        self._gate = Linear(
            ["per_layer_input_gate"], hidden, [Projection(dims, Rank.everything(dims))]
        )
        self._out = Linear(["per_layer_projection"], dims, [Projection(hidden)])
        self.weights, self.floats_per_row = [self._gate, self._out], 2 * dims

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        batch, dims, norm = forward.batch, self._every.dims, forward.weights.norms[self._every.norm]
        own, projected = forward.buffer("own vector", dims), forward.buffer("own projection", dims)
        yield CopyColumns(batch, forward.kept[_LOOKED_UP], own, self._first, dims, 0)
        yield CopyColumns(batch, forward.kept[_PROJECTED], projected, self._first, dims, 0)
        yield AddNormed(batch, projected, norm, own, 0.5**0.5)
        yield forward.project(self._gate, residual, own, activation=self._activation, multiply=True)
        yield from forward.add_gathered(own, self._out, residual)


def root_in(width: int, dtype: torch.dtype) -> float:
    """Gemma's scale for embeddings. It was trained with this rounded to its weights' dtype."""
    return float(torch.tensor(width**0.5).to(dtype))
