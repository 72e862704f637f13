"""Qwen 3: a norm on each query and key head."""

from transformers import Qwen3Config, Qwen3MoeConfig

from kvrelay.layers.attention import Attention, window_of
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.rope import Rope
from kvrelay.layers.weights import rms_norm


def build(config: Qwen3Config) -> Decoder:
    return Decoder(config, lambda number: [attention(config, number), Mlp(config)])


def attention(config: Qwen3Config | Qwen3MoeConfig, number: int) -> Attention:
    return Attention(
        config,
        Rope.from_config(config),
        window=window_of(config, number),
        bias=config.attention_bias,
        head_norm=rms_norm(config),
    )
