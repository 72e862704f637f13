"""Qwen3-VL's text model: Qwen 3 with no windows. For text, its M-RoPE is plain RoPE."""

from transformers import Qwen3VLMoeTextConfig, Qwen3VLTextConfig

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.rope import Rope
from kvrelay.layers.weights import rms_norm


def build(config: Qwen3VLTextConfig) -> Decoder:
    return Decoder(config, lambda number: [attention(config), Mlp(config)])


def attention(config: Qwen3VLTextConfig | Qwen3VLMoeTextConfig) -> Attention:
    rope = Rope.from_config(config)
    return Attention(config, rope, bias=config.attention_bias, head_norm=rms_norm(config))
