"""Llama 2 and 3, and SmolLM 1 and 2."""

from transformers import LlamaConfig

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope


def build(config: LlamaConfig) -> Decoder:
    def block(number: int) -> list[Layer]:
        attention = Attention(config, Rope.from_config(config), bias=config.attention_bias)
        return [attention, Mlp(config, bias=config.mlp_bias)]

    return Decoder(config, block)
