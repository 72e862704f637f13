"""The hidden state of the token before, which MTP and EAGLE join with a token's embedding.

They keep the KV for such a pair at the later token's position, so that a block of it depends on no
token beyond the block, and is cached and transferred like any other. Position 0 has no pair.
"""

from collections.abc import Iterator

import torch

from kvrelay.distributed.collectives import Sharded
from kvrelay.layers.blocks import Block, residuals_of
from kvrelay.layers.convolution import Shares
from kvrelay.layers.layer import Forward, KvLayer, ModelPart, ResidualLayer
from kvrelay.layers.shape import Shape
from kvrelay.layers.weights import NormWeights
from kvrelay_kernels.ops import Convolve, CopyColumns, Op, StateLayer


class Previous(ModelPart):
    """It is kept as recurrent state."""

    def __init__(self, shape: Shape, width: int) -> None:
        self._shares = Shares(shape, width)
        self.state_floats = self._shares.each

    def exchange(
        self, forward: Forward, hidden: torch.Tensor, norm: NormWeights | None = None
    ) -> Iterator[Op]:
        """Stores each row's normed hidden state, and fetches that of the row before into `rows`.

        That is a convolution whose taps are 1 for the previous row and 0 for this one.
        """
        batch, own = forward.batch, self._shares.of(forward.rank)
        x, taps = forward.buffer("to keep", len(own)), torch.zeros(2, len(own), device=batch.device)
        taps[0] = 1
        yield CopyColumns(batch, hidden, x, own.start, len(own), 0, forward.weights.norm(norm))
        state = StateLayer(forward.places.states[self], self._shares.each)
        yield Convolve(batch, state, x, taps, self.rows(forward).own)

    def fetch(self, forward: Forward) -> Iterator[Op]:
        """Only fills `rows`. A draft step stores to a new state, so `exchange` may follow."""
        yield from self.exchange(forward, forward.buffer("zeros", self._shares.total))

    def join(self, forward: Forward, norms: list[NormWeights], out: torch.Tensor) -> Iterator[Op]:
        """Concatenates the embedding, in `forward.hidden`, and `rows`. Each has its own norm."""
        previous, width = self.rows(forward), self._shares.total
        first, second = (forward.weights.norms[each] for each in norms)
        yield from previous.gather
        yield CopyColumns(forward.batch, forward.hidden.whole, out, 0, width, 0, first)
        yield CopyColumns(forward.batch, previous.whole, out, 0, width, width, second)

    def rows(self, forward: Forward) -> Sharded:
        return forward.sharded("previous hidden", self._shares.of)


def only_attention(blocks: list[Block]) -> ResidualLayer:
    """The first layer, which now skips position 0. Only its cache can be filled on its own."""
    first, *others = residuals_of(blocks)
    cached = any(each.layer.cache_spec or each.layer.state_floats for each in others)
    if cached or not isinstance(first.layer, KvLayer):
        raise ValueError("its drafting layers are not one attention and feed-forwards")
    first.layer.skips_first = True
    return first
