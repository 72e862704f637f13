"""Granite 4: Mamba 2 or attention, then a shared MLP and perhaps experts, with Granite's scales."""

from typing import Any

from transformers import GraniteMoeHybridConfig

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts, SharedExpert
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.recurrent import Heads, Mamba2
from kvrelay.layers.rope import NO_ROPE, Rope
from kvrelay.layers.router import Router
from kvrelay.layers.weights import Stacked


def build(config: GraniteMoeHybridConfig) -> Decoder:
    return Decoder(
        config,
        lambda number: [_mixer(config, number), _feed_forward(config)],
        embedding_scale=lambda dtype: config.embedding_multiplier or 1,
        residual_scale=config.residual_multiplier or 1,
        logit_scale=1 / (config.logits_scaling or 1),
        other_names={
            "router.layer": "router",
            "input_linear.weight": "experts.gate_up_proj",
            "output_linear.weight": "experts.down_proj",
        },
    )


def _mixer(config: Any, number: int) -> Layer:
    if config.layer_types[number] != "linear_attention":
        rope = Rope.from_config(config) if config.position_embedding_type == "rope" else NO_ROPE
        return Attention(
            config, rope, scale=config.attention_multiplier, bias=config.attention_bias
        )
    return Mamba2(
        config,
        "mamba",
        Heads(
            config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_head
        ),
        epsilon=config.rms_norm_eps,
        taps=config.mamba_d_conv,
        activation=config.hidden_act,
        bias=config.mamba_proj_bias,
        conv_bias=config.mamba_conv_bias,
    )


def _feed_forward(config: Any) -> Layer:
    up, down = ["shared_mlp.input_linear"], "shared_mlp.output_linear"
    shared = Mlp(config, inner=config.shared_intermediate_size, up=up, down=down)
    if not config.num_local_experts:
        return shared
    return Experts(
        config,
        Router(
            config,
            "block_sparse_moe.router.layer",
            renormalize=True,
            count=config.num_local_experts,
        ),
        inner=config.intermediate_size,
        shared=SharedExpert(shared),
        module="block_sparse_moe",
        stacked=(Stacked("input_linear.weight"), Stacked("output_linear.weight")),
    )
