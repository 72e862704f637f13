"""A whole model: its embeddings, a list of blocks, and its head. It holds no tensors."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from kvrelay.cache.specs import group_layers
from kvrelay.layers.blocks import Block, BlockForm, residuals_of
from kvrelay.layers.layer import ROUTED, CachePlaces, Forward, Layer, ModelPart, ResidualLayer
from kvrelay.layers.media import MediaInputs
from kvrelay.layers.rope import NO_ROPE
from kvrelay.layers.shape import shape_of
from kvrelay.layers.weights import (
    FloatTensor,
    Linear,
    NormWeights,
    Projection,
    WeightSpec,
    present,
    rms_norm,
)
from kvrelay_kernels.ops import CacheLayer, CopyColumns, Op

TAPPED = "tapped"  # In `Forward.kept`: the hidden states that a drafter reads, side by side.


class AttachedDrafter(ModelPart, ABC):
    """A drafter that reads the model's hidden states. Its cache is part of the model's.

    Its `weights` are those outside its blocks, under their full names.
    """

    blocks: list[Block]
    taps: Sequence[int] = ()
    """The blocks whose inputs it reads. One past the last stands for the last one's output."""

    @abstractmethod
    def fill(self, model: "Decoder", forward: Forward) -> Iterator[Op]:
        """Ends each of the model's steps, and puts its rows in the drafter's cache."""

    @abstractmethod
    def draft(self, model: "Decoder", forward: Forward, logits: torch.Tensor) -> Iterator[Op]:
        """A step of the drafter alone."""


class Decoder:
    """The defaults are Llama's."""

    def __init__(
        self,
        config: Any,
        block: Callable[[int], Sequence[Layer]],
        *,
        norm: NormWeights | None = None,
        before_blocks: Layer | None = None,
        after_blocks: Layer | None = None,
        embedding_scale: Callable[[torch.dtype], float] = lambda dtype: 1,
        logit_scale: float = 1,
        logit_cap: float | None = None,
        blocks: str = "layers",
        embeddings: str = "embed_tokens",
        positions: str | None = None,
        final_norm: str = "norm",
        head: str = "lm_head",
        other_names: Mapping[str, str] | None = None,
        predictor: Callable[[], AttachedDrafter] | None = None,
        **form: Any,
    ) -> None:
        """`block(n)` gives transformer block n's layers: usually a mixer, then a feed-forward.

        `norm` and `form` are the fields of `BlockForm`. `embedding_scale` is given the checkpoint's
        dtype. From `blocks` on come the checkpoint's module names, where `positions` is that of
        learned position embeddings. `other_names` has parts of names that some checkpoints spell
        otherwise. `predictor` builds the family's MTP layer, if that is asked for.
        """
        shape, kind = shape_of(config), norm or rms_norm(config)
        every = {f"{blocks}.{number}": block(number) for number in range(shape.layers)}
        self.blocks = BlockForm(kind, **form).blocks(every)
        self.before, self.after = (
            [ResidualLayer(layer)] if layer else [] for layer in (before_blocks, after_blocks)
        )
        vocabulary = [Projection(shape.vocabulary)]
        self.tied: bool = getattr(config, "tie_word_embeddings", False)
        bits = 6 if self.tied else 4
        self.embeddings = Linear([embeddings], shape.hidden, vocabulary, int4_bits=bits)
        self.head = Linear([head], shape.hidden, vocabulary, int4_bits=6)
        self.model_type: str = config.model_type
        self.other_names = other_names or {}
        self.final_norm = kind.named(final_norm)
        self.positions = (
            FloatTensor(f"{positions}.weight", (shape.context, shape.hidden)) if positions else None
        )
        self.weights: dict[WeightSpec, str] = {}
        """Each weight but the two tables, and the prefix of its modules' names."""
        outside = [each for residual in self.before + self.after for each in residual.weights]
        self._add_weights(self.blocks, [*outside, *present(self.final_norm, self.positions)])
        self._embedding_scale = embedding_scale
        self._logit_options = {"scale": logit_scale, "cap": logit_cap or 0}

        self.residuals = [*self.before, *residuals_of(self.blocks), *self.after]
        self.routers = [router for each in self.residuals for router in each.layer.routers]
        ropes = [each.layer.rope for each in self.residuals if each.layer.rope]
        self.shape = shape._replace(context=max([shape.context, *(r.yarn_context for r in ropes)]))
        self.short_context = max((rope.short_context for rope in ropes), default=0)
        """With LongRoPE, the longest request that gets its short factors. Otherwise 0."""
        rotating = {(each.layer.rope, each.layer.cache_multiples[1]) for each in self.residuals}
        pieces = sum(count for rope, count in rotating if rope and rope is not NO_ROPE)
        self.floats_per_position = shape.head_dim * pieces
        """About the size of its tables of rotations."""
        self.new_predictor = predictor
        self.drafter: AttachedDrafter | None = None
        self._place_caches([each.layer for each in self.residuals])

    def attach(self, drafter: AttachedDrafter) -> None:
        self.drafter = drafter
        self._add_weights(drafter.blocks, drafter.weights)
        residuals = *self.residuals, *residuals_of(drafter.blocks)
        self._place_caches([*(each.layer for each in residuals), drafter])

    def ops(
        self,
        forward: Forward,
        blocks: range,
        logits: torch.Tensor,
        media: MediaInputs | None = None,
    ) -> Iterator[Op]:
        """One rank's step, in a pipeline stage that has these blocks."""
        everywhere = set(forward.kept)  # Every stage is given a step's images.
        forward.routers = self.routers
        if blocks.start:
            yield from forward.receive()
        else:
            yield from self.embed(forward)
            yield from media.ops(forward, depth=0) if media else ()
            yield from (op for residual in self.before for op in residual.ops(forward))
        is_last = blocks.stop == len(self.blocks)
        for number in range(blocks.start, blocks.stop + is_last):
            yield from media.ops(forward, depth=number) if media and number else ()
            yield from self._tap(forward, number)
            for residual in self.blocks[number].residuals if number in blocks else self.after:
                yield from residual.ops(forward)
        if not is_last:
            yield forward.send_onward(without=everywhere)
            return
        if self.drafter:
            yield from self.drafter.fill(self, forward)
            forward.kept = {name: each for name, each in forward.kept.items() if name == ROUTED}
        if not forward.places.last:
            yield from forward.narrow()
        yield from self.logits(forward, self.final_norm, logits)

    def embed(self, forward: Forward) -> Iterator[Op]:
        weights, context = forward.weights, forward.batch.max_context
        positions = weights.tensors[self.positions][:context] if self.positions else None
        scale = self._embedding_scale(weights.dtype)
        yield from forward.embed(self.embeddings, forward.hidden, scale, positions)

    def logits(self, forward: Forward, norm: NormWeights, out: torch.Tensor) -> Iterator[Op]:
        yield from forward.logits(self.head, norm, out, **self._logit_options)

    def _tap(self, forward: Forward, block: int) -> Iterator[Op]:
        """Keeps the hidden state if the drafter reads the input of this block."""
        taps, width = self.drafter.taps if self.drafter else (), self.shape.hidden
        for index, number in enumerate(taps):
            if number == block:
                tapped = forward.kept[TAPPED] = forward.buffer(TAPPED, len(taps) * width)
                yield CopyColumns(
                    forward.batch, forward.hidden.whole, tapped, 0, width, index * width
                )

    def _add_weights(self, blocks: Sequence[Block], outside: Sequence[WeightSpec]) -> None:
        for block in blocks:
            self.weights |= block.weights
        self.weights |= dict.fromkeys(outside, "")

    def _place_caches(self, layers: Sequence[ModelPart]) -> None:
        parts = list(dict.fromkeys(each for layer in layers for each in with_parts(layer)))
        specs = {each: each.cache_spec for each in parts if each.cache_spec}
        spans = [math.prod(each.cache_multiples) for each in specs]
        self.cache_groups = group_layers(list(specs.values()), spans)
        self.block_multiple = math.lcm(*(each.block_multiple for each in parts))
        places = zip(specs, self.cache_groups.places, strict=True)
        kv = {each: CacheLayer(*place, *each.cache_multiples) for each, place in places}
        *offsets, self.state_floats = itertools.accumulate(
            (each.state_floats for each in parts), initial=0
        )
        """The size of a sequence's recurrent state, in each KV head's share."""
        cached = [layer for layer in layers if layer.cache_spec or layer.state_floats]
        last = cached[-1] if cached and not self.drafter else None
        self.places = CachePlaces(kv, dict(zip(parts, offsets, strict=True)), last)
        # Layers of one type share their buffers.
        by_size = sorted(layers, key=lambda layer: layer.floats_per_row)
        by_type = {type(layer): layer.floats_per_row for layer in by_size}
        self.floats_per_row = 2 * self.shape.hidden + sum(by_type.values())


def with_parts(whole: ModelPart) -> list[ModelPart]:
    return [*(each for part in whole.parts for each in with_parts(part)), whole]
