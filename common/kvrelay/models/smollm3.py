"""SmolLM3: Llama with no rotation in every fourth block."""

from transformers import SmolLM3Config

from kvrelay.layers.attention import Attention, window_of
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import NO_ROPE, Rope


def build(config: SmolLM3Config) -> Decoder:
    def block(number: int) -> list[Layer]:
        rotates = config.no_rope_layers and config.no_rope_layers[number]  # 1 stands for RoPE.
        attention = Attention(
            config,
            Rope.from_config(config) if rotates else NO_ROPE,
            window=window_of(config, number) if config.use_sliding_window else 0,
            bias=config.attention_bias,
        )
        return [attention, Mlp(config, bias=config.mlp_bias)]

    return Decoder(config, block)
