"""Olmo 3: sliding windows, norms after each layer and not before, and across all heads."""

from transformers import Olmo3Config

from kvrelay.layers.attention import FullQkNormAttention, window_of
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope
from kvrelay.layers.weights import rms_norm


def build(config: Olmo3Config) -> Decoder:
    def block(number: int) -> list[Layer]:
        attention = FullQkNormAttention(
            config,
            Rope.from_config(config, number),
            rms_norm(config),
            window=window_of(config, number),
            bias=config.attention_bias,
        )
        return [attention, Mlp(config)]

    output_norms = "post_attention_layernorm", "post_feedforward_layernorm"
    return Decoder(config, block, input_norms=(), output_norms=output_norms)
