"""Granite 3: Llama with a multiplier on embeddings, scores, residuals and logits."""

from transformers import GraniteConfig

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope


def build(config: GraniteConfig) -> Decoder:
    def block(number: int) -> list[Layer]:
        rope, scale = Rope.from_config(config), config.attention_multiplier
        attention = Attention(config, rope, scale=scale, bias=config.attention_bias)
        return [attention, Mlp(config, bias=config.mlp_bias)]

    return Decoder(
        config,
        block,
        embedding_scale=lambda dtype: config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
