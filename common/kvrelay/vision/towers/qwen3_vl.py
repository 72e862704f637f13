"""Qwen3-VL and Qwen 3.5: tiles of any shape, and in Qwen3-VL features from several depths."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.layers.attention import Attention
from kvrelay.layers.blocks import BlockForm
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Forward, Layer
from kvrelay.layers.media import MediaSpec
from kvrelay.layers.weights import FloatTensor, Linear, NormWeights
from kvrelay.vision.positions import AxialRope, LearnedPositions, interpolated
from kvrelay.vision.tower import Merger, Sizes, Tower, linear, side_by_side
from kvrelay_kernels.ops import Activation, Matmul, Op

EPSILON = 1e-6
ATTENTION: dict[str, Any] = {"sees_ahead": True, "qkv": ["attn.qkv"], "out": "attn.proj"}


def build(config: Any) -> Tower:
    vision, text, sizes = config.vision_config, config.text_config, Sizes.of(config.vision_config)
    is_vl = config.model_type.startswith("qwen3_vl")
    tapped = sorted(vision.deepstack_visual_indexes) if is_vl else []
    sections = text.rope_parameters.get("mrope_section", (24, 20, 20) if is_vl else (11, 11, 10))
    table = FloatTensor(
        "visual.pos_embed.weight", (vision.num_position_embeddings, sizes.hidden_size)
    )

    def block() -> list[Layer]:
        names: dict[str, Any] = {"up": ["mlp.linear_fc1"], "down": "mlp.linear_fc2"}
        mlp = Mlp(sizes, activation=vision.hidden_act, bias=True, gated=False, **names)
        return [Attention(sizes, AxialRope.of(vision), bias=True, **ATTENTION), mlp]

    return Tower(
        sizes,
        block,
        BlockForm(NormWeights(sizes.hidden_size, EPSILON, bias=True), ("norm1", "norm2")),
        blocks="visual.blocks",
        patches=patch_embedding(vision),
        positions=LearnedPositions(table, interpolated),
        merge=vision.spatial_merge_size,
        merger=PatchMerger(vision, "visual.merger", norms_tokens=False),
        taps=[
            (after, PatchMerger(vision, f"visual.deepstack_merger_list.{index}", norms_tokens=True))
            for index, after in enumerate(tapped)
        ],
        spec=MediaSpec(text.hidden_size, 1 + len(tapped), tuple(sections)),
    )


def patch_embedding(vision: Any) -> Linear:
    kernel = 3, vision.temporal_patch_size, vision.patch_size, vision.patch_size
    return linear(
        "visual.patch_embed.proj", math.prod(kernel), vision.hidden_size, bias=True, kernel=kernel
    )


class PatchMerger(Merger):
    def __init__(self, vision: Any, module: str, *, norms_tokens: bool) -> None:
        """Its norm is of each token's patches together, or else of each patch."""
        width = vision.hidden_size * vision.spatial_merge_size**2
        norm = NormWeights(
            width if norms_tokens else vision.hidden_size,
            EPSILON,
            bias=True,
            module=f"{module}.norm",
        )
        self._of_patch = None if norms_tokens else norm
        self._of_token = norm if norms_tokens else None
        self._up = linear(f"{module}.linear_fc1", width, width, bias=True)
        self._down = linear(f"{module}.linear_fc2", width, vision.out_hidden_size, bias=True)
        self.weights = [norm, self._up, self._down]

    def ops(self, patches: Forward, tokens: Forward, out: torch.Tensor) -> Iterator[Op]:
        x = yield from side_by_side(patches, tokens, self._of_patch)
        batch, weights, inner = tokens.batch, tokens.weights, tokens.buffer("inner", x.shape[1])
        norm = weights.norm(self._of_token)
        yield Matmul(
            batch, x, weights.matrices[self._up], inner, norm, activation=Activation.EXACT_GELU
        )
        yield Matmul(batch, inner, weights.matrices[self._down], out)
