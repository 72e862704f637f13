"""Qwen 3 with a mixture of experts in most blocks."""

from typing import Any

from transformers import Qwen3MoeConfig

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.router import Router
from kvrelay.models import qwen3


def build(config: Qwen3MoeConfig) -> Decoder:
    def feed_forward(number: int) -> Layer:
        if is_dense(config, number):
            return Mlp(config)
        router = Router(config, renormalize=config.norm_topk_prob)
        return Experts(config, router, inner=config.moe_intermediate_size)

    return Decoder(config, lambda number: [qwen3.attention(config, number), feed_forward(number)])


def is_dense(config: Any, number: int) -> bool:
    skipped = number in (config.mlp_only_layers or ()) or (number + 1) % config.decoder_sparse_step
    return bool(skipped or not config.num_experts)
