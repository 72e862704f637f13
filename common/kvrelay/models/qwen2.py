"""Qwen 2 and 2.5: biases on queries, keys and values."""

from transformers import Qwen2Config

from kvrelay.layers.attention import Attention, window_of
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope


def build(config: Qwen2Config) -> Decoder:
    def block(number: int) -> list[Layer]:
        rope, window = Rope.from_config(config), window_of(config, number)
        return [Attention(config, rope, window=window, bias=True, out_bias=False), Mlp(config)]

    return Decoder(config, block)
