"""MiniMax M2: norms across all heads, and experts that are chosen by sigmoid."""

from transformers import MiniMaxM2Config

from kvrelay.layers.attention import FullQkNormAttention
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope
from kvrelay.layers.router import Router
from kvrelay.layers.weights import rms_norm
from kvrelay_kernels.ops import Scoring


def build(config: MiniMaxM2Config) -> Decoder:
    def block(number: int) -> list[Layer]:
        rope = Rope.from_config(config, partial=True)
        router = Router(
            config,
            "block_sparse_moe.gate",
            renormalize=True,
            correction="block_sparse_moe.e_score_correction_bias",
            scoring=Scoring.SIGMOID,
        )
        experts = Experts(
            config,
            router,
            inner=config.intermediate_size,
            module="block_sparse_moe.experts",
            up=("w1", "w3"),
            down="w2",
        )
        return [FullQkNormAttention(config, rope, rms_norm(config)), experts]

    return Decoder(config, block, other_names={".block_sparse_moe.": ".mlp."})
