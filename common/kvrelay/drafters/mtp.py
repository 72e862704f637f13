"""Multi-token prediction (MTP): a block of the checkpoint's own that predicts one token further."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kvrelay.drafters.previous import Previous, only_attention
from kvrelay.layers.blocks import BlockForm, residuals_of
from kvrelay.layers.decoder import AttachedDrafter, Decoder
from kvrelay.layers.layer import Forward, Layer, ResidualLayer
from kvrelay.layers.shape import shape_of
from kvrelay.layers.streams import STREAMS, JoinStreams
from kvrelay.layers.weights import Linear, Projection
from kvrelay_kernels.ops import CopyColumns, Matmul, Op


class Predictor(AttachedDrafter):
    """Its input is a projection of the embedding and the previous hidden state, side by side."""

    def __init__(
        self,
        config: Any,
        blocks: Mapping[str, Sequence[Layer]],
        form: BlockForm,
        *,
        final_norm: str,
        module: str,
        embedding_norm: str = "enorm",
        hidden_norm: str = "hnorm",
        join: str = "eh_proj",
    ) -> None:
        """`blocks` has each block's layers, by module name. `final_norm` is a full name too.

        The last three are names within `module`, and their defaults are DeepSeek's.
        """
        shape, self.blocks = shape_of(config), form.blocks(blocks)
        self._attention, self._previous = only_attention(self.blocks), Previous(shape, shape.hidden)
        self._norms = [form.norm.named(f"{module}.{n}") for n in (embedding_norm, hidden_norm)]
        self._final_norm = form.norm.named(final_norm)
        self._join = Linear([f"{module}.{join}"], 2 * shape.hidden, [Projection(shape.hidden)])
        self.weights, self.parts = [self._join, *self._norms, self._final_norm], [self._previous]
        self.floats_per_row = 6 * shape.hidden + self._attention.layer.floats_per_row

    def fill(self, model: Decoder, forward: Forward) -> Iterator[Op]:
        side = forward.another()
        yield from self._previous.exchange(side, forward.hidden.whole, model.final_norm)
        yield from self._begin(model, side)
        yield from self._attention.store(side)

    def draft(self, model: Decoder, forward: Forward, logits: torch.Tensor) -> Iterator[Op]:
        yield from self._previous.fetch(forward)
        yield from self._begin(model, forward)
        for residual in residuals_of(self.blocks):
            yield from residual.ops(forward)
        yield from self._previous.exchange(forward, forward.hidden.whole, self._final_norm)
        yield from model.logits(forward, self._final_norm, logits)

    def _begin(self, model: Decoder, forward: Forward) -> Iterator[Op]:
        hidden, matrix = forward.hidden, forward.weights.matrices[self._join]
        joined = forward.buffer("joined", self._join.inputs)
        yield from model.embed(forward)
        yield from self._previous.join(forward, self._norms, joined)
        yield Matmul(forward.batch, joined, matrix, hidden.own)
        yield from hidden.gather


class StreamsPredictor(AttachedDrafter):
    """With hyper-connections: each stream is a projection of the previous token's same stream, plus
    one of the embedding.
    """

    def __init__(self, config: Any, module: str, layers: Sequence[Layer], form: BlockForm) -> None:
        shape, self.blocks = shape_of(config), form.blocks({module: layers})
        self._width = config.hc_mult * shape.hidden
        self._attention, self._previous = only_attention(self.blocks), Previous(shape, self._width)
        self._of_embedding, self._of_stream = (
            (
                Linear([f"{module}.{n}_proj"], shape.hidden, [Projection(shape.hidden)]),
                form.norm.named(f"{module}.{n}norm"),
            )
            for n in "eh"
        )
        self._end = ResidualLayer(JoinStreams(config, f"{module}.hc_head"))
        self._final_norm, self.parts = form.norm.named(f"{module}.norm"), [self._previous]
        self.weights = [*self._of_embedding, *self._of_stream, *self._end.weights, self._final_norm]
        self.floats_per_row = 4 * self._width + self._attention.layer.floats_per_row

    def fill(self, model: Decoder, forward: Forward) -> Iterator[Op]:
        side = forward.another()
        yield from self._previous.exchange(side, forward.kept[STREAMS])
        yield from self._begin(model, side)
        yield from self._attention.store(side)

    def draft(self, model: Decoder, forward: Forward, logits: torch.Tensor) -> Iterator[Op]:
        yield from self._previous.fetch(forward)
        yield from self._begin(model, forward)
        for residual in (*self.blocks[0].residuals, self._end):
            yield from residual.ops(forward)
        yield from self._previous.exchange(forward, forward.kept[STREAMS])
        yield from model.logits(forward, self._final_norm, logits)

    def _begin(self, model: Decoder, forward: Forward) -> Iterator[Op]:
        batch, weights, width = forward.batch, forward.weights, model.shape.hidden
        streams = forward.kept[STREAMS] = forward.buffer(STREAMS, self._width)
        previous, new = self._previous.rows(forward), forward.sharded("new stream", width)
        old = forward.buffer("old stream", width)
        yield from model.embed(forward)
        yield from previous.gather
        for at in range(0, self._width, width):
            yield CopyColumns(batch, previous.whole, old, at, width, 0)
            for x, (linear, norm) in (
                (old, self._of_stream),
                (forward.hidden.whole, self._of_embedding),
            ):
                matrix = weights.matrices[linear]
                yield Matmul(
                    batch, x, matrix, new.own, weights.norms[norm], accumulate=x is not old
                )
            yield from new.gather
            yield CopyColumns(batch, new.whole, streams, 0, width, at)
