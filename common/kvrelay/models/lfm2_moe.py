"""LFM2 with experts that are chosen by sigmoid, after its first few blocks."""

from transformers import Lfm2MoeConfig

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts, SigmoidRouting
from kvrelay.layers.layer import Layer
from kvrelay.models import lfm2


def build(config: Lfm2MoeConfig) -> Decoder:
    def feed_forward(number: int) -> Layer:
        if number < config.num_dense_layers:
            return lfm2.mlp(config, config.intermediate_size)
        bias = "feed_forward.expert_bias" if config.use_expert_bias else None
        return Experts(
            config,
            inner=config.moe_intermediate_size,
            renormalize=config.norm_topk_prob,
            activation="silu",
            sigmoid=SigmoidRouting(bias, 1e-6, config.routed_scaling_factor),
            module="feed_forward",
            up=("w1", "w3"),
            down="w2",
        )

    return lfm2.hybrid(config, feed_forward)
