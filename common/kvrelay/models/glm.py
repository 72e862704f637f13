"""GLM-4 in its -hf builds: half of each head is rotated, in adjacent pairs."""

from typing import Any

from transformers import Glm4Config, GlmConfig

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope


def build(config: GlmConfig | Glm4Config, **decoder_options: Any) -> Decoder:
    def block(number: int) -> list[Layer]:
        rope = Rope.from_config(config, partial=True, interleaved=True)
        attention = Attention(config, rope, bias=config.attention_bias, out_bias=False)
        return [attention, Mlp(config, up=["mlp.gate_up_proj"])]

    return Decoder(config, block, **decoder_options)
