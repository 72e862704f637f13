"""GLM's hybrid: tiles of any shape, with norms on heads and clamped gates."""

from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.layers.attention import Attention
from kvrelay.layers.blocks import BlockForm
from kvrelay.layers.feed_forward import Mlp, activation_named
from kvrelay.layers.layer import Forward, Layer
from kvrelay.layers.media import MediaSpec
from kvrelay.layers.weights import Linear, NormWeights, Projection, rms_norm
from kvrelay.vision.positions import AxialRope
from kvrelay.vision.tower import Merger, Sizes, Tower, linear, side_by_side
from kvrelay.vision.towers.qwen3_vl import ATTENTION, patch_embedding
from kvrelay_kernels.ops import Activation, CopyColumns, GatherColumns, MapColumns, Matmul, Op


def build(config: Any) -> Tower:
    vision, sizes = config.vision_config, Sizes.of(config.vision_config)
    norm, bias = rms_norm(vision), vision.attention_bias

    def block() -> list[Layer]:
        norms: dict[str, Any] = {"head_norm": norm, "head_norms": ("attn.q_norm", "attn.k_norm")}
        attention = Attention(sizes, AxialRope.of(vision), bias=bias, **norms, **ATTENTION)
        return [
            attention,
            Mlp(sizes, activation=vision.hidden_act, bias=bias, limit=vision.swiglu_limit),
        ]

    return Tower(
        sizes,
        block,
        BlockForm(norm, ("norm1", "norm2")),
        blocks="visual.blocks",
        patches=patch_embedding(vision),
        merge=vision.spatial_merge_size,
        merger=PatchMerger(vision),
        spec=MediaSpec(config.text_config.hidden_size),
    )


class PatchMerger(Merger):
    def __init__(self, vision: Any) -> None:
        width, inner = vision.out_hidden_size, vision.projection_intermediate_size
        kernel, module = (vision.hidden_size, *[vision.spatial_merge_size] * 2), "visual.merger"
        self._activation, self._limit = activation_named(vision.hidden_act), vision.swiglu_limit
        self._before = rms_norm(vision).named("visual.post_layernorm")
        self._after = NormWeights(width, 1e-5, bias=True, module=f"{module}.post_projection_norm")
        self._linears = [
            linear(
                "visual.downsample", kernel[0] * kernel[1] ** 2, width, bias=True, kernel=kernel
            ),
            linear(f"{module}.proj", width, width),
            Linear(
                [f"{module}.gate_proj", f"{module}.up_proj"],
                width,
                [Projection(inner)] * 2,
                gated=True,
            ),
            linear(f"{module}.down_proj", inner, width),
        ]
        self.weights = [self._before, self._after, *self._linears]

    def ops(self, patches: Forward, tokens: Forward, out: torch.Tensor) -> Iterator[Op]:
        x = yield from side_by_side(patches, tokens, self._before)
        batch, width = tokens.batch, out.shape[1]
        downsample, project, up, down = map(tokens.weights.matrices.__getitem__, self._linears)
        a, b, inner = (
            tokens.buffer(*each) for each in (("a", width), ("b", width), ("inner", down.inputs))
        )
        # The convolution's inputs are [channel, patch], and x is [patch, channel].
        order = torch.arange(x.shape[1], device=x.device).view(-1, self._before.width).T.flatten()
        yield GatherColumns(
            batch, x, order.float(), by_channel := tokens.buffer("by channel", x.shape[1]), 0
        )
        yield Matmul(batch, by_channel, downsample, a)
        yield Matmul(batch, a, project, b)
        yield CopyColumns(batch, b, a, 0, width, 0, tokens.weights.norms[self._after])
        yield MapColumns(batch, a, b, 0, width, activation=Activation.EXACT_GELU)
        yield Matmul(batch, b, up, inner, activation=self._activation, limit=self._limit)
        yield Matmul(batch, inner, down, out)
