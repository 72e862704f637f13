"""Qwen 3.5 with a mixture of experts, and a gated shared expert, in every block."""

from typing import Any

from transformers import Qwen3_5MoeTextConfig

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts, SharedExpert
from kvrelay.layers.feed_forward import mlp_in
from kvrelay.layers.router import Router
from kvrelay.models import qwen3_5_text
from kvrelay_kernels.ops import Scoring


def build(config: Qwen3_5MoeTextConfig) -> Decoder:
    return qwen3_5_text.hybrid(config, lambda number: experts(config, renormalize=True))


def experts(config: Any, *, renormalize: bool) -> Experts:
    mlp = mlp_in("mlp.shared_expert", config, config.shared_expert_intermediate_size)
    gate = Router(
        config,
        "mlp.shared_expert_gate",
        renormalize=False,
        count=1,
        top_k=1,
        scoring=Scoring.SIGMOID,
    )
    router, shared = Router(config, renormalize=renormalize), SharedExpert(mlp, gate)
    return Experts(config, router, inner=config.moe_intermediate_size, shared=shared)
