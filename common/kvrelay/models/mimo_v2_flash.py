"""MiMo V2 Flash: keys wider than values, and short windows with sinks and twice the KV heads."""

from typing import Any

from transformers import MiMoV2FlashConfig

from kvrelay.drafters.mtp import Predictor
from kvrelay.layers.attention import Attention, window_of
from kvrelay.layers.blocks import BlockForm
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope
from kvrelay.layers.router import sigmoid_router
from kvrelay.layers.shape import kv_heads_of
from kvrelay.layers.weights import rms_norm


def build(config: MiMoV2FlashConfig) -> Decoder:
    mixers, feed_forwards = config.layer_types or [], config.mlp_layer_types or []

    def block(number: int) -> list[Layer]:
        if feed_forwards[number] != "sparse":
            return [_attention(config, number), Mlp(config)]
        experts = Experts(config, sigmoid_router(config), inner=config.moe_intermediate_size)
        return [_attention(config, number), experts]

    def predictor() -> Predictor:
        attention = _attention(config, mixers.index("sliding_attention"))
        form = BlockForm(rms_norm(config), ("input_layernorm", "pre_mlp_layernorm"))
        blocks = {(name := "mtp.layers.0"): [attention, Mlp(config)]}
        return Predictor(config, blocks, form, module=name, final_norm=f"{name}.final_layernorm")

    return Decoder(config, block, other_names={"attention_sink_bias": "sinks"}, predictor=predictor)


def _attention(config: Any, number: int) -> Layer:
    slides, kv = config.layer_types[number] == "sliding_attention", kv_heads_of(config)
    return Attention(
        config,
        Rope.from_config(config, number, partial=True),
        kv=kv._replace(total=kv.total * (1 + slides)),
        window=window_of(config, number),
        sinks="self_attn.attention_sink_bias" if slides else "",
        value_scale=1 if config.attention_value_scale is None else config.attention_value_scale,
        bias=config.attention_bias,
        out_bias=False,
    )
