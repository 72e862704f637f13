"""Mixtral: Mistral with a mixture of experts in every block."""

from transformers import MixtralConfig

from kvrelay.layers.attention import Attention, window_of
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope


def build(config: MixtralConfig) -> Decoder:
    def block(number: int) -> list[Layer]:
        attention = Attention(config, Rope.from_config(config), window=window_of(config, number))
        experts = Experts(
            config,
            inner=config.intermediate_size,
            renormalize=True,
            module="block_sparse_moe",
            up=("w1", "w3"),
            down="w2",
        )
        return [attention, experts]

    return Decoder(config, block)
