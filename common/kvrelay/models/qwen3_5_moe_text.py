"""Qwen 3.5 with a mixture of experts, and a gated shared expert, in every block."""

from typing import Any

from transformers import Qwen3_5MoeTextConfig

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts, SharedExpert
from kvrelay.layers.feed_forward import Mlp
from kvrelay.models import qwen3_5_text


def build(config: Qwen3_5MoeTextConfig) -> Decoder:
    return qwen3_5_text.hybrid(config, lambda number: experts(config, renormalize=True))


def experts(config: Any, *, renormalize: bool) -> Experts:
    gate, up, down = (f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down"))
    mlp = Mlp(config, inner=config.shared_expert_intermediate_size, up=(gate, up), down=down)
    shared = SharedExpert(mlp, gate="mlp.shared_expert_gate")
    return Experts(
        config, inner=config.moe_intermediate_size, renormalize=renormalize, shared=shared
    )
