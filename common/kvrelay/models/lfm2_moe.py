"""LFM2 with experts that are chosen by sigmoid, after its first few blocks."""

from transformers import Lfm2MoeConfig

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts
from kvrelay.layers.layer import Layer
from kvrelay.layers.router import Router
from kvrelay.models import lfm2
from kvrelay_kernels.ops import Scoring


def build(config: Lfm2MoeConfig) -> Decoder:
    def feed_forward(number: int) -> Layer:
        if number < config.num_dense_layers:
            return lfm2.mlp(config, config.intermediate_size)
        router = Router(
            config,
            "feed_forward.gate",
            renormalize=config.norm_topk_prob,
            correction="feed_forward.expert_bias" if config.use_expert_bias else "",
            scale=config.routed_scaling_factor,
            scoring=Scoring.SIGMOID,
            epsilon=1e-6,
        )
        return Experts(
            config,
            router,
            inner=config.moe_intermediate_size,
            activation="silu",
            module="feed_forward.experts",
            up=("w1", "w3"),
            down="w2",
        )

    return lfm2.hybrid(config, feed_forward)
