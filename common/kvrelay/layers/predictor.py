"""A multi-token-prediction (MTP) layer: a small block that drafts from the model's hidden states.

It joins a token's embedding with the hidden state of the token before, and predicts the next token.
Its KV for that pair is kept at the later token's position, so that a block of it depends on no
token beyond the block, and is cached and transferred like any other. Position 0 has no pair. The
previous hidden state is kept as recurrent state.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvrelay.distributed.collectives import Sharded
from kvrelay.layers.attention import Attention
from kvrelay.layers.convolution import Shares
from kvrelay.layers.layer import Forward, Layer, ModelPart
from kvrelay.layers.shape import shape_of
from kvrelay.layers.weights import Linear, NormWeights, Projection
from kvrelay_kernels.ops import Convolve, CopyColumns, Matmul, Op, StateLayer


class Predictor(ModelPart):
    def __init__(
        self,
        config: Any,
        blocks: Sequence[Sequence[Layer]],
        norm: NormWeights,
        *,
        embedding_norm: str,
        hidden_norm: str,
        join: str,
        final_norm: str,
    ) -> None:
        """`blocks` are stored as `mtp.layers.N`, and only their first layer is attention.

        The names are those of its own modules, and its norms are of the same kind as `norm`.
        """
        self.blocks, shape = blocks, shape_of(config)
        first, *others = (layer for block in blocks for layer in block)
        if not isinstance(first, Attention) or any(o.cache_spec or o.state_floats for o in others):
            raise ValueError("its multi-token prediction is not one attention and feed-forwards")
        self.attention, first.skips_first = first, True
        self.norms = [norm.named(name) for name in (embedding_norm, hidden_norm)]
        self.final_norm = norm.named(final_norm)
        self.join = Linear([join], 2 * shape.hidden, [Projection(shape.hidden)])
        self.weights = [*self.norms, self.final_norm, self.join]
        self._shares = Shares(shape, shape.hidden)
        self.state_floats = self._shares.each
        self.floats_per_row = 6 * shape.hidden + first.floats_per_row

    def join_inputs(self, forward: Forward) -> Iterator[Op]:
        """Replaces the embeddings in the hidden state with the input of its first block."""
        batch, hidden, previous = forward.batch, forward.hidden, self._previous(forward)
        width, norms = self._shares.total, [forward.weights.norms[each] for each in self.norms]
        joined = forward.buffer("joined", 2 * width)
        yield from previous.gather
        yield CopyColumns(batch, hidden.whole, joined, 0, width, 0, norms[0])
        yield CopyColumns(batch, previous.whole, joined, 0, width, width, norms[1])
        yield Matmul(batch, joined, forward.weights.matrices[self.join], hidden.own)
        yield from hidden.gather

    def exchange(self, forward: Forward, hidden: torch.Tensor, norm: NormWeights) -> Iterator[Op]:
        """Stores each row's normed hidden state, and fetches that of the row before it.

        That is a convolution whose taps are 1 for the previous row and 0 for this one.
        """
        batch, own = forward.batch, self._shares.of(forward.rank)
        x, taps = forward.buffer("normed", len(own)), torch.zeros(2, len(own), device=batch.device)
        taps[0] = 1
        yield CopyColumns(batch, hidden, x, own.start, len(own), 0, forward.weights.norms[norm])
        state = StateLayer(forward.places.states[self], self._shares.each)
        yield Convolve(batch, state, x, taps, self._previous(forward).own)

    def _previous(self, forward: Forward) -> Sharded:
        return forward.sharded("previous hidden", self._shares.of)
