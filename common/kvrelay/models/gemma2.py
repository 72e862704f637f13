"""Gemma 2: sliding windows in turn, soft caps, and a norm on each side of every layer."""

from typing import Any

from transformers import Gemma2Config, Gemma3TextConfig

from kvrelay.layers.attention import Attention, window_of
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.layer_embeddings import root_in
from kvrelay.layers.rope import Rope
from kvrelay.layers.weights import rms_norm


def build(config: Gemma2Config) -> Decoder:
    return gemma(config, cap=config.attn_logit_softcapping)


def gemma(config: Gemma2Config | Gemma3TextConfig, **attention_options: Any) -> Decoder:
    def block(number: int) -> list[Layer]:
        attention = Attention(
            config,
            Rope.from_config(config, number),
            window=window_of(config, number),
            scale=config.query_pre_attn_scalar**-0.5,
            bias=config.attention_bias,
            **attention_options,
        )
        return [attention, Mlp(config, activation=config.hidden_activation)]

    return Decoder(
        config,
        block,
        norm=rms_norm(config, offset=1),
        input_norms=("input_layernorm", "pre_feedforward_layernorm"),
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        embedding_scale=lambda dtype: root_in(config.hidden_size, dtype),
        logit_cap=config.final_logit_softcapping,
    )
