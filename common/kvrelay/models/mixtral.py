"""Mixtral: Mistral with a mixture of experts in every block."""

from transformers import MixtralConfig

from kvrelay.layers.attention import Attention, window_of
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope
from kvrelay.layers.router import Router


def build(config: MixtralConfig) -> Decoder:
    def block(number: int) -> list[Layer]:
        attention = Attention(config, Rope.from_config(config), window=window_of(config, number))
        experts = Experts(
            config,
            Router(config, "block_sparse_moe.gate", renormalize=True),
            inner=config.intermediate_size,
            module="block_sparse_moe.experts",
            up=("w1", "w3"),
            down="w2",
        )
        return [attention, experts]

    return Decoder(config, block)
