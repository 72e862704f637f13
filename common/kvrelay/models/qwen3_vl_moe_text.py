"""Qwen3-VL's text model with a mixture of experts."""

from transformers import Qwen3VLMoeTextConfig

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import STACKED, Experts
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.router import Router
from kvrelay.models import qwen3_moe, qwen3_vl_text


def build(config: Qwen3VLMoeTextConfig) -> Decoder:
    def feed_forward(number: int) -> Layer:
        if qwen3_moe.is_dense(config, number):
            return Mlp(config)
        # Qwen publishes them transposed, and transformers saves them as usual.
        router, stacked = (
            Router(config, renormalize=True),
            [s._replace(transposed=None) for s in STACKED],
        )
        return Experts(config, router, inner=config.moe_intermediate_size, stacked=stacked)

    return Decoder(config, lambda number: [qwen3_vl_text.attention(config), feed_forward(number)])
