"""DeepSeek V2: latent attention, and experts that are chosen by softmax."""

from typing import Any

from transformers import DeepseekV2Config

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.latent import LatentAttention
from kvrelay.layers.layer import UnsupportedLayerError
from kvrelay.layers.rope import Rope
from kvrelay.layers.router import Router
from kvrelay.models import deepseek_v3


def build(config: DeepseekV2Config) -> Decoder:
    rope = Rope.from_config(config, interleaved=True)
    return deepseek_v3.deepseek(
        config, lambda number: LatentAttention(config, rope), _router, bias=config.mlp_bias
    )


def _router(config: Any) -> Router:
    if config.topk_method not in ("greedy", "group_limited_greedy"):
        raise UnsupportedLayerError(f"a topk_method of {config.topk_method!r}")
    grouped = config.topk_method != "greedy"
    return Router(
        config,
        renormalize=False,
        scale=config.routed_scaling_factor,
        groups=config.n_group if grouped else 1,
        top_groups=config.topk_group if grouped else 1,
        best_of_group=1,
    )
