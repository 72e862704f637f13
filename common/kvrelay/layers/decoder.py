"""A whole model: its embeddings, a list of blocks, and its head. It holds no tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kvrelay.cache.specs import group_layers
from kvrelay.distributed.collectives import Sharded
from kvrelay.distributed.rank import Rank
from kvrelay.layers.layer import Forward, Layer, ResidualLayer
from kvrelay.layers.rope import Rotations
from kvrelay.layers.shape import shape_of
from kvrelay.layers.weights import (
    FloatTensor,
    Linear,
    LoadedWeights,
    NormWeights,
    Projection,
    WeightSpec,
    rms_norm,
)
from kvrelay_kernels.batch import Batch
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
    ) -> None:
        """`block(n)` gives transformer block n's layers: usually a mixer, then a feed-forward.

        `input_norms` and `output_norms` name a norm for each of them, and all norms are of the same
        kind as `norm`. `embedding_scale` is given the checkpoint's dtype. The last four are the
        checkpoint's module names, where `positions` is that of learned position embeddings.
        """
        shape, kind = shape_of(config), norm or rms_norm(config)

        def norm_of(names: Sequence[str], index: int) -> NormWeights | None:
            return kind.named(names[index]) if names else None

        self.residuals: list[ResidualLayer] = []
        self.weights: dict[WeightSpec, str] = {}
        """Each of the blocks' weights, and the prefix of its modules' names."""
        for number in range(shape.layers):
            for index, layer in enumerate(block(number)):
                norms = norm_of(input_norms, index), norm_of(output_norms, index)
                self.residuals.append(ResidualLayer(layer, *norms, residual_scale))
                specs = *layer.weights, *filter(None, norms)
                self.weights |= dict.fromkeys(specs, f"{blocks}.{number}.")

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
        cached = {layer: layer.cache_spec for layer in layers if layer.cache_spec}
        self.cache_groups = group_layers(list(cached.values()))
        places = (CacheLayer(*place) for place in self.cache_groups.places)
        self._cache_layers = dict(zip(cached, places, strict=True))
        # Layers of one type share their buffers.
        by_type = {type(layer): layer.floats_per_row for layer in layers}
        self.floats_per_row = 2 * shape.hidden + sum(by_type.values())

    def ops(
        self,
        rank: Rank,
        weights: LoadedWeights,
        rotations: Rotations,
        batch: Batch,
        outputs: Batch,
        logits: torch.Tensor,
    ) -> Iterator[Op]:
        """One rank's step. `outputs` holds those rows of `batch` whose logits are wanted."""
        shape, matrices = self.shape, weights.matrices
        forward = Forward(
            rank, weights, rotations, self._cache_layers, batch, outputs, shape.hidden
        )
        first, scale = rank.share(shape.vocabulary).start, self._embedding_scale(weights.dtype)
        positions = weights.tensors[self.positions][: batch.max_context] if self.positions else None
        yield Embed(batch, matrices[self.embeddings], forward.hidden.whole, first, scale, positions)
        yield from forward.hidden.merge
        for residual in self.residuals:
            yield from residual.layer.ops(forward, residual)
        scores = Sharded(outputs, rank, [r.share(shape.vocabulary) for r in rank.all()], logits)
        yield Matmul(
            outputs,
            forward.hidden.whole,
            matrices[self.head],
            scores.own,
            weights.norms[self.final_norm],
            cap=self._logit_cap,
            scale=self._logit_scale,
        )
        yield from scores.gather
