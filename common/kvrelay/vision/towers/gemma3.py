"""Gemma 3: SigLIP, and a projection of the mean of each token's patches."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.layers.layer import Forward
from kvrelay.layers.media import MediaSpec
from kvrelay.layers.weights import NormWeights
from kvrelay.vision.tower import Merger, Tower, averaged, linear
from kvrelay.vision.towers.siglip import layer_norm, siglip
from kvrelay_kernels.ops import Matmul, Op

MODULE, PROJECTOR = "vision_tower.vision_model", "multi_modal_projector"


def build(config: Any) -> Tower:
    vision = config.vision_config
    return siglip(
        vision,
        MODULE,
        merge=vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image),
        merger=Projector(vision, config.text_config.hidden_size),
        spec=MediaSpec(config.text_config.hidden_size, bidirectional=True),
        other_names={MODULE: "vision_tower"},
    )


class Projector(Merger):
    def __init__(self, vision: Any, outputs: int) -> None:
        width, name = vision.hidden_size, f"{PROJECTOR}.mm_input_projection_weight"
        self._before = layer_norm(vision).named(f"{MODULE}.post_layernorm")
        self._after = NormWeights(
            width, vision.layer_norm_eps, 1, module=f"{PROJECTOR}.mm_soft_emb_norm"
        )
        self._linear = linear(name, width, outputs, suffix="", transposed=True)
        self.weights = [self._before, self._after, self._linear]

    def ops(self, patches: Forward, tokens: Forward, out: torch.Tensor) -> Iterator[Op]:
        x, weights = (yield from averaged(patches, tokens, self._before)), tokens.weights
        yield Matmul(
            tokens.batch, x, weights.matrices[self._linear], out, weights.norms[self._after]
        )
