"""A vision tower: a patch embedding, a list of blocks, and mergers. It holds no tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvrelay.layers.blocks import BlockForm, residuals_of
from kvrelay.layers.layer import Forward, Layer
from kvrelay.layers.media import MediaSpec
from kvrelay.layers.weights import Linear, NormWeights, Projection, WeightSpec, present
from kvrelay.vision.positions import LearnedPositions
from kvrelay_kernels.ops import CopyColumns, MapColumns, Matmul, Op


@dataclass
class Sizes:
    """A tower's config, under the names by which the shared layers read a decoder's."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int = 1
    max_position_embeddings: int = 1

    @classmethod
    def of(cls, vision: Any) -> "Sizes":
        hidden, heads = vision.hidden_size, vision.num_attention_heads
        kv_heads = getattr(vision, "num_key_value_heads", heads)
        head_dim = getattr(vision, "head_dim", None) or hidden // heads
        return cls(
            hidden, vision.intermediate_size, vision.num_hidden_layers, heads, kv_heads, head_dim
        )


class Merger(ABC):
    """Makes one vector of the decoder's width out of each token's patches."""

    weights: Sequence[WeightSpec]

    @abstractmethod
    def ops(self, patches: Forward, tokens: Forward, out: torch.Tensor) -> Iterator[Op]:
        """Reads `patches.hidden`. `tokens` is a pass with a row for each token, as `out` has."""


class Tower:
    def __init__(
        self,
        sizes: Sizes,
        block: Callable[[], Sequence[Layer]],
        form: BlockForm,
        *,
        blocks: str,
        patches: Linear,
        merge: int,
        merger: Merger,
        spec: MediaSpec,
        positions: LearnedPositions | None = None,
        taps: Sequence[tuple[int, Merger]] = (),
        other_names: Mapping[str, str] | None = None,
    ) -> None:
        """A token is `merge` by `merge` patches. Each of `taps` merges a block's output, for the
        decoder to add at a later depth. Modules have their full names, but for those in `blocks`.
        """
        self.sizes, self.patches, self.merge, self.positions = sizes, patches, merge, positions
        self.spec, self.other_names = spec, other_names or {}
        self._blocks = form.blocks(
            {f"{blocks}.{n}": block() for n in range(sizes.num_hidden_layers)}
        )
        self._mergers = [(len(self._blocks) - 1, merger), *sorted(taps, key=lambda tap: tap[0])]
        self.layers = [each.layer for each in residuals_of(self._blocks)]
        outside = present(patches, positions.table if positions else None)
        outside += [each for _, own in self._mergers for each in own.weights]
        self.weights: dict[WeightSpec, str] = dict.fromkeys(outside, "")
        for each in self._blocks:
            self.weights |= each.weights

    @property
    def floats_per_token(self) -> int:
        """About the size of its buffers and its KV."""
        of_block = sum(each.layer.floats_per_row for each in self._blocks[0].residuals)
        return (
            self.merge**2 * (self.patches.inputs + 6 * self.sizes.hidden_size + of_block)
            + 2 * self.spec.width
        )

    def ops(
        self, patches: Forward, tokens: Forward, pixels: torch.Tensor, outs: Sequence[torch.Tensor]
    ) -> Iterator[Op]:
        """`patches.hidden` starts as the position embeddings. `outs` has one for each depth."""
        matrix, hidden = patches.weights.matrices[self.patches], patches.hidden.whole
        yield Matmul(patches.batch, pixels, matrix, hidden, accumulate=bool(self.positions))
        for number, block in enumerate(self._blocks):
            for residual in block.residuals:
                yield from residual.ops(patches)
            for (after, merger), out in zip(self._mergers, outs, strict=True):
                if after == number:
                    yield from merger.ops(patches, tokens, out)


def linear(module: str, inputs: int, outputs: int, **options: Any) -> Linear:
    return Linear([module], inputs, [Projection(outputs)], **options)


def side_by_side(
    patches: Forward, tokens: Forward, norm: NormWeights | None
) -> Generator[Op, None, torch.Tensor]:
    """Norms each patch, and returns a row for each token with its patches one after another."""
    hidden, width = patches.hidden.whole, patches.hidden.whole.shape[1]
    normed = patches.buffer("normed patches", width)
    yield CopyColumns(patches.batch, hidden, normed, 0, width, 0, patches.weights.norm(norm))
    return normed.view(tokens.batch.max_rows, -1)


def averaged(
    patches: Forward, tokens: Forward, norm: NormWeights | None, scale: float = 1
) -> Generator[Op, None, torch.Tensor]:
    """The same, with the mean of a token's patches, times `scale`."""
    every, width = (yield from side_by_side(patches, tokens, norm)), patches.hidden.whole.shape[1]
    mean, share = tokens.buffer("mean", width), scale * width / every.shape[1]
    for first in range(0, every.shape[1], width):
        yield MapColumns(tokens.batch, every, mean, first, width, scale=share, accumulate=first > 0)
    return mean
