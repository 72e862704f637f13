"""Gemma 4: tiles of any shape, blocks like the text model's, and projections that may clamp."""

from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.layers.attention import QK_NORMS
from kvrelay.layers.blocks import BlockForm
from kvrelay.layers.layer import Forward, Layer
from kvrelay.layers.media import MediaSpec
from kvrelay.layers.weights import FloatTensor, rms_norm
from kvrelay.vision.clipped import ClippedAttention, ClippedMlp
from kvrelay.vision.positions import AxialRope, LearnedPositions, by_axis
from kvrelay.vision.tower import Merger, Sizes, Tower, averaged, linear
from kvrelay_kernels.ops import MapColumns, Matmul, Op

EMBEDDER = "vision_tower.patch_embedder"


def build(config: Any) -> Tower:
    vision, text, sizes = config.vision_config, config.text_config, Sizes.of(config.vision_config)
    norm, clips = rms_norm(vision), vision.use_clipped_linears
    shape = 2, vision.position_embedding_size, sizes.hidden_size
    bidirectional = text.use_bidirectional_attention == "vision"

    def block() -> list[Layer]:
        rope, norms = AxialRope.of(vision, by_halves=True), (*QK_NORMS, "")
        attention = ClippedAttention(
            sizes, rope, clips, sees_ahead=True, scale=1, head_norm=norm, head_norms=norms
        )
        return [attention, ClippedMlp(sizes, vision.hidden_activation, clips)]

    return Tower(
        sizes,
        block,
        BlockForm(
            norm,
            ("input_layernorm", "pre_feedforward_layernorm"),
            ("post_attention_layernorm", "post_feedforward_layernorm"),
        ),
        blocks="vision_tower.encoder.layers",
        patches=linear(f"{EMBEDDER}.input_proj", 3 * vision.patch_size**2, sizes.hidden_size),
        positions=LearnedPositions(
            FloatTensor(f"{EMBEDDER}.position_embedding_table", shape), by_axis
        ),
        merge=vision.pooling_kernel_size,
        merger=Pooler(vision, text.hidden_size),
        spec=MediaSpec(text.hidden_size, bidirectional=bidirectional, stand_in=text.pad_token_id),
    )


class Pooler(Merger):
    def __init__(self, vision: Any, outputs: int) -> None:
        self._norm, width = rms_norm(vision), vision.hidden_size
        self._linear = linear("embed_vision.embedding_projection", width, outputs)
        names = ("std_bias", "std_scale") if vision.standardize else ()
        self._standard = [FloatTensor(f"vision_tower.{name}", (width,)) for name in names]
        self.weights = [self._norm, self._linear, *self._standard]

    def ops(self, patches: Forward, tokens: Forward, out: torch.Tensor) -> Iterator[Op]:
        batch, weights, width = tokens.batch, tokens.weights, self._norm.width
        x = yield from averaged(patches, tokens, None, width**0.5)
        if self._standard:
            bias, scale = (weights.tensors[each].repeat(len(x), 1) for each in self._standard)
            yield MapColumns(batch, bias, x, 0, width, scale=-1, accumulate=True)
            yield MapColumns(batch, scale, x, 0, width, multiply=True)
        yield Matmul(batch, x, weights.matrices[self._linear], out, weights.norms[self._norm])
