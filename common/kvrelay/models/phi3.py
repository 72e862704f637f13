"""Phi-3 and Phi-4: fused projections, partial rotation and LongRoPE."""

from transformers import Phi3Config

from kvrelay.layers.attention import Attention, window_of
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope


def build(config: Phi3Config) -> Decoder:
    def block(number: int) -> list[Layer]:
        rope, window = Rope.from_config(config, partial=True), window_of(config, number)
        attention = Attention(config, rope, window=window, qkv=["self_attn.qkv_proj"])
        return [attention, Mlp(config, up=["mlp.gate_up_proj"])]

    return Decoder(config, block)
