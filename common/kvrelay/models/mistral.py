"""Mistral: Llama with an optional sliding window."""

from transformers import MistralConfig

from kvrelay.layers.attention import Attention, window_of
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope


def build(config: MistralConfig) -> Decoder:
    def block(number: int) -> list[Layer]:
        attention = Attention(config, Rope.from_config(config), window=window_of(config, number))
        return [attention, Mlp(config)]

    return Decoder(config, block)
