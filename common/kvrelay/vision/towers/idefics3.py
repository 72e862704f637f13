"""Idefics 3 and SmolVLM: SigLIP, and one projection of each token's patches (pixel shuffle)."""

from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.layers.layer import Forward
from kvrelay.layers.media import MediaSpec
from kvrelay.vision.tower import Merger, Tower, linear, side_by_side
from kvrelay.vision.towers.siglip import layer_norm, siglip
from kvrelay_kernels.ops import Matmul, Op


def build(config: Any) -> Tower:
    spec, merge = MediaSpec(config.text_config.hidden_size), config.scale_factor
    return siglip(
        config.vision_config, "vision_model", merge=merge, merger=Connector(config), spec=spec
    )


class Connector(Merger):
    def __init__(self, config: Any) -> None:
        inputs = config.vision_config.hidden_size * config.scale_factor**2
        self._norm = layer_norm(config.vision_config).named("vision_model.post_layernorm")
        self._linear = linear(
            "connector.modality_projection.proj", inputs, config.text_config.hidden_size
        )
        self.weights = [self._norm, self._linear]

    def ops(self, patches: Forward, tokens: Forward, out: torch.Tensor) -> Iterator[Op]:
        x = yield from side_by_side(patches, tokens, self._norm)
        yield Matmul(tokens.batch, x, tokens.weights.matrices[self._linear], out)
