"""A whole model: its embeddings, a list of blocks, and its head. It holds no tensors."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from kvrelay.cache.specs import group_layers
from kvrelay.distributed.collectives import Sharded
from kvrelay.layers.layer import CachePlaces, Forward, Layer, ModelPart, ResidualLayer
from kvrelay.layers.predictor import Predictor
from kvrelay.layers.shape import shape_of
from kvrelay.layers.weights import (
    FloatTensor,
    Linear,
    NormWeights,
    Projection,
    WeightSpec,
    rms_norm,
)
from kvrelay_kernels.ops import CacheLayer, Embed, Matmul, Op


class Decoder:
    """The defaults are Llama's."""

    def __init__(
        self,
        config: Any,
        block: Callable[[int], Sequence[Layer]],
        *,
        norm: NormWeights | None = None,
        input_norms: Sequence[str] = ("input_layernorm", "post_attention_layernorm"),
        output_norms: Sequence[str] = (),
        residual_scale: float = 1,
        embedding_scale: Callable[[torch.dtype], float] = lambda dtype: 1,
        logit_scale: float = 1,
        logit_cap: float | None = None,
        blocks: str = "layers",
        embeddings: str = "embed_tokens",
        positions: str | None = None,
        final_norm: str = "norm",
        predictor: Callable[[], Predictor] | None = None,
    ) -> None:
        """`block(n)` gives transformer block n's layers: usually a mixer, then a feed-forward.

        `input_norms` and `output_norms` name a norm for each of them, and all norms are of the same
        kind as `norm`. `embedding_scale` is given the checkpoint's dtype. The next four are the
        checkpoint's module names, where `positions` is that of learned position embeddings.
        `predictor` builds the family's MTP layer, which only `add_predictor` asks for.
        """
        shape, kind = shape_of(config), norm or rms_norm(config)

        self._norm, self._norm_names = kind, (input_norms, output_norms)
        self._residual_scale = residual_scale
        self.weights: dict[WeightSpec, str] = {}
        """Each of the blocks' weights, and the prefix of its modules' names."""
        self.residuals = self._add_blocks(blocks, map(block, range(shape.layers)))

        vocabulary = [Projection(shape.vocabulary)]
        self.embeddings = Linear([embeddings], shape.hidden, vocabulary)
        self.head = Linear(["lm_head"], shape.hidden, vocabulary)
        self.tied: bool = config.tie_word_embeddings
        self.final_norm = kind.named(final_norm)
        self.positions = (
            FloatTensor(f"{positions}.weight", (shape.context, shape.hidden)) if positions else None
        )
        self.weights |= dict.fromkeys(filter(None, (self.final_norm, self.positions)), "")
        self._embedding_scale = embedding_scale
        self._logit_scale, self._logit_cap = logit_scale, logit_cap or 0

        layers = [each.layer for each in self.residuals]
        ropes = [layer.rope for layer in layers if layer.rope]
        self.shape = shape._replace(context=max([shape.context, *(r.yarn_context for r in ropes)]))
        self.short_context = max((rope.short_context for rope in ropes), default=0)
        """With LongRoPE, the longest request that gets its short factors. Otherwise 0."""
        self.new_predictor = predictor
        self.predictor: Predictor | None = None
        self._predictor_residuals: list[ResidualLayer] = []
        self._place_caches(layers)

    def add_predictor(self, predictor: Predictor) -> None:
        """From now on each step fills the MTP layer's cache too, and `draft_ops` can be used."""
        self.predictor = predictor
        self._predictor_residuals = self._add_blocks("mtp.layers", predictor.blocks)
        self.weights |= dict.fromkeys(predictor.weights, "")
        residuals = self.residuals + self._predictor_residuals
        self._place_caches([*(each.layer for each in residuals), predictor])

    def ops(self, forward: Forward, logits: torch.Tensor) -> Iterator[Op]:
        """One rank's step."""
        yield from self._embed(forward)
        for residual in self.residuals:
            yield from residual.layer.ops(forward, residual)
        if predictor := self.predictor:
            side = forward.another()
            yield from predictor.exchange(side, forward.hidden.whole, self.final_norm)
            yield from self._embed(side)
            yield from predictor.join_inputs(side)
            yield from predictor.attention.store(side, self._predictor_residuals[0])
        if not forward.places.last:
            yield from forward.narrow()
        yield from self._logits(forward, self.final_norm, logits)

    def draft_ops(self, forward: Forward, logits: torch.Tensor) -> Iterator[Op]:
        """A step of the MTP layer alone, with one row for each sequence.

        It leaves its own hidden state for the next such step, so it must not overwrite its source.
        """
        predictor = self.predictor
        assert predictor
        yield from self._embed(forward)
        # The first exchange fetches the previous hidden state, and the second stores the new one.
        yield from predictor.exchange(forward, forward.hidden.whole, predictor.final_norm)
        yield from predictor.join_inputs(forward)
        for residual in self._predictor_residuals:
            yield from residual.layer.ops(forward, residual)
        yield from predictor.exchange(forward, forward.hidden.whole, predictor.final_norm)
        yield from self._logits(forward, predictor.final_norm, logits)

    def _add_blocks(self, name: str, blocks: Iterable[Sequence[Layer]]) -> list[ResidualLayer]:
        residuals = []
        for number, block in enumerate(blocks):
            for index, layer in enumerate(block):
                before, after = (
                    self._norm.named(n[index]) if n else None for n in self._norm_names
                )
                residuals.append(ResidualLayer(layer, before, after, self._residual_scale))
                specs = *layer.weights, *filter(None, (before, after))
                self.weights |= dict.fromkeys(specs, f"{name}.{number}.")
        return residuals

    def _place_caches(self, layers: Sequence[ModelPart]) -> None:
        with_kv = {layer: layer.cache_spec for layer in layers if layer.cache_spec}
        self.cache_groups = group_layers(list(with_kv.values()))
        kv = dict(
            zip(with_kv, itertools.starmap(CacheLayer, self.cache_groups.places), strict=True)
        )
        *offsets, self.state_floats = itertools.accumulate(
            (layer.state_floats for layer in layers), initial=0
        )
        """The size of a sequence's recurrent state, in each KV head's share."""
        cached = [layer for layer in layers if layer.cache_spec or layer.state_floats]
        last = cached[-1] if cached and not self.predictor else None
        self.places = CachePlaces(kv, dict(zip(layers, offsets, strict=True)), last)
        # Layers of one type share their buffers.
        by_type = {type(layer): layer.floats_per_row for layer in layers}
        self.floats_per_row = 2 * self.shape.hidden + sum(by_type.values())

    def _embed(self, forward: Forward) -> Iterator[Op]:
        batch, weights, hidden = forward.batch, forward.weights, forward.hidden
        first = forward.rank.share(self.shape.vocabulary).start
        positions = weights.tensors[self.positions][: batch.max_context] if self.positions else None
        table, scale = weights.matrices[self.embeddings], self._embedding_scale(weights.dtype)
        yield Embed(batch, table, hidden.whole, first, scale, positions)
        yield from hidden.merge

    def _logits(self, forward: Forward, norm: NormWeights, logits: torch.Tensor) -> Iterator[Op]:
        batch, rank, weights = forward.batch, forward.rank, forward.weights
        scores = Sharded(batch, rank, [r.share(self.shape.vocabulary) for r in rank.all()], logits)
        yield Matmul(
            batch,
            forward.hidden.whole,
            weights.matrices[self.head],
            scores.own,
            weights.norms[norm],
            cap=self._logit_cap,
            scale=self._logit_scale,
        )
        yield from scores.gather
