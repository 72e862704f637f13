"""gpt-oss: attention sinks, sliding windows in turn, and experts with biases and a clamp."""

from transformers import GptOssConfig

from kvrelay.layers.attention import Attention, window_of
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts
from kvrelay.layers.layer import Layer, UnsupportedLayerError
from kvrelay.layers.rope import Rope
from kvrelay.layers.router import Router
from kvrelay.layers.weights import Stacked


def build(config: GptOssConfig) -> Decoder:
    if config.swiglu_alpha != 1.702:
        raise UnsupportedLayerError(f"a swiglu_alpha of {config.swiglu_alpha}")

    def block(number: int) -> list[Layer]:
        attention = Attention(
            config,
            Rope.from_config(config),
            window=window_of(config, number),
            sinks="self_attn.sinks",
            bias=config.attention_bias,
        )
        experts = Experts(
            config,
            Router(config, "mlp.router", renormalize=True, bias=True),
            inner=config.intermediate_size,
            activation="quick_gelu",
            bias=True,
            stacked=(
                Stacked("gate_up_proj", transposed=True, interleaved=True),
                Stacked("down_proj", transposed=True),
            ),
            limit=config.swiglu_limit,
            up_offset=1,
        )
        return [attention, experts]

    return Decoder(config, block)
