"""GLM-4.5 to 4.7: DeepSeek V3's experts and MTP layer, with half of each head rotated."""

from transformers import Glm4MoeConfig

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope
from kvrelay.layers.weights import rms_norm
from kvrelay.models import deepseek_v3


def build(config: Glm4MoeConfig) -> Decoder:
    def attention(number: int) -> Layer:
        return Attention(
            config,
            Rope.from_config(config, partial=True),
            bias=config.attention_bias,
            out_bias=False,
            head_norm=rms_norm(config) if config.use_qk_norm else None,
        )

    return deepseek_v3.deepseek(config, attention)
