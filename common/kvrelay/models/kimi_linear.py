"""Kimi Linear: three delta attentions for each latent attention, which rotates nothing."""

from typing import Any

from transformers import KimiLinearConfig

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.delta_attention import DeltaAttention
from kvrelay.layers.experts import Experts, SharedExpert
from kvrelay.layers.feed_forward import Mlp, mlp_in
from kvrelay.layers.latent import LatentAttention
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import NO_ROPE
from kvrelay.layers.router import sigmoid_router


def build(config: KimiLinearConfig) -> Decoder:
    return Decoder(
        config,
        lambda number: [_mixer(config, number), _feed_forward(config, number)],
        other_names={".mlp.": ".block_sparse_moe."},  # As transformers saves a dense block.
    )


def _mixer(config: Any, number: int) -> Layer:
    if config.layer_types[number] == "full_attention":
        return LatentAttention(config, NO_ROPE)
    return DeltaAttention(config, rates_shape=(1, 1, config.linear_num_heads, 1))


def _feed_forward(config: Any, number: int) -> Layer:
    if config.mlp_layer_types[number] != "sparse":
        return Mlp(config)
    inner = config.moe_intermediate_size
    shared = mlp_in("block_sparse_moe.shared_experts", config, inner * config.n_shared_experts)
    return Experts(
        config,
        sigmoid_router(config, "block_sparse_moe.gate"),
        inner=inner,
        shared=SharedExpert(shared),
        module="block_sparse_moe.experts",
        up=("w1", "w3"),
        down="w2",
    )
