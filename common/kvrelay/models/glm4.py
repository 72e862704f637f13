"""GLM-4 in its 0414 builds, which add a norm after each layer."""

from transformers import Glm4Config

from kvrelay.layers.decoder import Decoder
from kvrelay.models import glm


def build(config: Glm4Config) -> Decoder:
    return glm.build(config, output_norms=("post_self_attn_layernorm", "post_mlp_layernorm"))
