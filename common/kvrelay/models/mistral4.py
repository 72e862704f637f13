"""Mistral Small 4's text model: latent attention that sharpens with the position, and experts."""

from typing import Any

from transformers import Mistral4Config

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.latent import LatentAttention
from kvrelay.layers.rope import QueryScaling, Rope
from kvrelay.layers.router import Router
from kvrelay.models import deepseek_v3


def build(config: Mistral4Config) -> Decoder:
    rope = Rope.from_config(config, interleaved=bool(config.rope_interleave))
    given: Any = config.rope_parameters
    scaling = QueryScaling(given["llama_4_scaling_beta"], rope.trained_on, counts_own=False)
    return deepseek_v3.deepseek(
        config, lambda number: LatentAttention(config, rope, query_scaling=scaling), _router
    )


def _router(config: Any) -> Router:
    return Router(
        config,
        renormalize=bool(config.norm_topk_prob),
        count=config.n_routed_experts,
        scale=config.routed_scaling_factor,
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
    )
