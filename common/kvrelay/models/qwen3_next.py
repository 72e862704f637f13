"""Qwen3-Next: the forerunner of Qwen 3.5, which stores a delta net's projections fused."""

from transformers import Qwen3NextConfig

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.models import qwen3_5_moe_text, qwen3_5_text, qwen3_moe


def build(config: Qwen3NextConfig) -> Decoder:
    def feed_forward(number: int) -> Layer:
        if qwen3_moe.is_dense(config, number):
            return Mlp(config)
        return qwen3_5_moe_text.experts(config, renormalize=config.norm_topk_prob)

    return qwen3_5_text.hybrid(config, feed_forward, fused=True)
