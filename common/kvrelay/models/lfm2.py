"""LFM2 and LFM2.5: short convolutions, with attention in a few blocks."""

from collections.abc import Callable
from typing import Any

from transformers import Lfm2Config

from kvrelay.layers.attention import Attention
from kvrelay.layers.convolution import ShortConv
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope
from kvrelay.layers.weights import NormWeights


def build(config: Lfm2Config) -> Decoder:
    inner = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        inner = 2 * inner // 3
        if config.block_ffn_dim_multiplier is not None:
            inner = int(config.block_ffn_dim_multiplier * inner)
            inner += -inner % config.block_multiple_of
    return hybrid(config, lambda number: mlp(config, inner))


def mlp(config: Any, inner: int) -> Mlp:
    up, down = ("feed_forward.w1", "feed_forward.w3"), "feed_forward.w2"
    return Mlp(config, activation="silu", inner=inner, up=up, down=down)


def hybrid(config: Any, feed_forward: Callable[[int], Layer]) -> Decoder:
    norm = NormWeights(config.hidden_size, config.norm_eps)

    def mixer(number: int) -> Layer:
        if config.layer_types and config.layer_types[number] == "conv":
            return ShortConv(config, taps=config.conv_L_cache, bias=config.conv_bias)
        return Attention(
            config,
            Rope.from_config(config),
            head_norm=norm,
            head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
            out="self_attn.out_proj",
        )

    return Decoder(
        config,
        lambda number: [mixer(number), feed_forward(number)],
        norm=norm,
        input_norms=("operator_norm", "ffn_norm"),
        final_norm="embedding_norm",
    )
