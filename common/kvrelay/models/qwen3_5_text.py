"""Qwen 3.5 and later: three gated delta nets for each gated attention, and an MTP layer."""

from collections.abc import Callable
from typing import Any

from transformers import Qwen3_5TextConfig

from kvrelay.drafters.mtp import Predictor
from kvrelay.layers.attention import Attention
from kvrelay.layers.blocks import BlockForm
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.recurrent import GatedDeltaNet
from kvrelay.layers.rope import Rope
from kvrelay.layers.weights import rms_norm


def build(config: Qwen3_5TextConfig) -> Decoder:
    return hybrid(config, lambda number: Mlp(config))


def hybrid(config: Any, feed_forward: Callable[[int], Layer], *, fused: bool = False) -> Decoder:
    norm = rms_norm(config, offset=1)

    def attention() -> Attention:
        rope = Rope.from_config(config, partial=True)
        return Attention(config, rope, bias=config.attention_bias, head_norm=norm, gated=True)

    def block(number: int) -> list[Layer]:
        recurrent = config.layer_types[number] == "linear_attention"
        return [
            GatedDeltaNet(config, fused=fused) if recurrent else attention(),
            feed_forward(number),
        ]

    def predictor() -> Predictor:
        return Predictor(
            config,
            {"mtp.layers.0": [attention(), feed_forward(0)]},
            BlockForm(norm),
            module="mtp",
            embedding_norm="pre_fc_norm_embedding",
            hidden_norm="pre_fc_norm_hidden",
            join="fc",
            final_norm="mtp.norm",
        )

    return Decoder(config, block, norm=norm, predictor=predictor)
