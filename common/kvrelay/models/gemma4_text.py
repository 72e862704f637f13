"""Gemma 4's text model: heads of two widths, shared KV, per-layer embeddings, and experts."""

from typing import Any

from transformers import Gemma4TextConfig

from kvrelay.layers.attention import QK_NORMS, QKV, Attention, SharedKvAttention, window_of
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts
from kvrelay.layers.feed_forward import Mlp, SideBySide
from kvrelay.layers.layer import Layer
from kvrelay.layers.layer_embeddings import LayerEmbedding, LayerEmbeddings, root_in
from kvrelay.layers.rope import Rope
from kvrelay.layers.router import Router
from kvrelay.layers.shape import kv_heads_of
from kvrelay.layers.weights import rms_norm

BEFORE_MLP, AFTER_MLP = "pre_feedforward_layernorm", "post_feedforward_layernorm"


def build(config: Gemma4TextConfig) -> Decoder:
    embeddings = LayerEmbeddings(config) if config.hidden_size_per_layer_input else None
    kinds = config.layer_types or []
    latest: dict[str, Attention] = {}  # Of each type, the layer whose KV the last ones share.

    def block(number: int) -> list[Layer]:
        kind, shares = kinds[number], config.kv_sharing_modes[number] == "reuse"
        rope, options = Rope.from_config(config, number), _attention_options(config, number)
        if shares:
            attention: Attention = SharedKvAttention(config, rope, latest[kind], **options)
        else:
            attention = latest[kind] = Attention(config, rope, **options)
        inner = config.intermediate_size * (1 + (shares and config.use_double_wide_mlp))
        mlp = Mlp(config, inner=inner, activation=config.hidden_activation)
        layers = [attention, _with_experts(config, mlp) if config.enable_moe_block else mlp]
        return [*layers, LayerEmbedding(config, embeddings, number)] if embeddings else layers

    return Decoder(
        config,
        block,
        input_norms=("input_layernorm", "" if config.enable_moe_block else BEFORE_MLP, ""),
        output_norms=("post_attention_layernorm", AFTER_MLP, "post_per_layer_input_norm"),
        block_scale="layer_scalar",
        before_blocks=embeddings,
        embedding_scale=lambda dtype: root_in(config.hidden_size, dtype),
        logit_cap=config.final_logit_softcapping,
    )


def _attention_options(config: Any, number: int) -> dict[str, Any]:
    slides = config.layer_types[number] == "sliding_attention"
    return {
        "kv": kv_heads_of(config.per_layer_config[number]),
        "window": window_of(config, number),
        "sees_ahead": slides,
        "scale": 1,
        "bias": config.attention_bias,
        "head_norm": rms_norm(config),
        "head_norms": (*QK_NORMS, ""),
        "qkv": (*QKV[:2], QKV[1]) if config.attention_k_eq_v and not slides else QKV,
    }


def _with_experts(config: Any, mlp: Mlp) -> Layer:
    norm = rms_norm(config).named
    router = Router(
        config,
        "router.proj",
        renormalize=True,
        top_k=config.top_k_experts,
        norm=norm("router.scale", suffix=""),
        score_scale=config.hidden_size**-0.5,
        expert_scales="router.per_expert_scale",
    )
    inner, activation = config.moe_intermediate_size, config.hidden_activation
    experts = Experts(config, router, inner=inner, activation=activation, module="experts")
    dense = norm(BEFORE_MLP), mlp, norm(f"{AFTER_MLP}_1")
    sparse = norm(f"{BEFORE_MLP}_2"), experts, norm(f"{AFTER_MLP}_2")
    return SideBySide(dense, sparse)
