"""Llama 4's text model: chunked attention with RoPE, full attention without, and experts."""

from typing import Any

from transformers import Llama4TextConfig

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts, SharedExpert
from kvrelay.layers.feed_forward import mlp_in
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import NO_ROPE, QueryScaling, Rope
from kvrelay.layers.router import Router
from kvrelay.layers.weights import Stacked, rms_norm
from kvrelay_kernels.ops import Scoring, Sight


def build(config: Llama4TextConfig) -> Decoder:
    def block(number: int) -> list[Layer]:
        dense = mlp_in("feed_forward", config, config.intermediate_size_mlp)
        return [
            _attention(config, number),
            _experts(config) if number in (config.moe_layers or ()) else dense,
        ]

    return Decoder(config, block)


def _attention(config: Any, number: int) -> Layer:
    rotates = config.no_rope_layers[number]  # 1 stands for RoPE.
    rope = Rope.from_config(config, interleaved=True) if rotates else NO_ROPE
    if normed := rotates and config.use_qk_norm:
        # The model norms after it rotates. That is the same as before, but undoes any gain.
        rope = rope.model_copy(update={"attention_factor": 1})
    scaling = QueryScaling(config.attn_scale, config.floor_scale, counts_own=True)
    return Attention(
        config,
        rope,
        window=config.attention_chunk_size
        if config.layer_types[number] == "chunked_attention"
        else 0,
        sight=Sight.CHUNKED,
        query_scaling=scaling if config.attn_temperature_tuning and not rotates else None,
        bias=config.attention_bias,
        head_norm=rms_norm(config) if normed else None,
        head_norms=("", ""),
    )


def _experts(config: Any) -> Layer:
    count, inner = config.num_local_experts, config.intermediate_size
    return Experts(
        config,
        Router(
            config, "feed_forward.router", renormalize=False, count=count, scoring=Scoring.SIGMOID
        ),
        inner=inner,
        shared=SharedExpert(mlp_in("feed_forward.shared_expert", config, inner)),
        module="feed_forward.experts",
        stacked=[Stacked(name, transposed=True) for name in ("gate_up_proj", "down_proj")],
        weighs_inputs=True,
    )
