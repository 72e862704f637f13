"""GPT-2: learned positions, layer norms, and weights that are stored transposed."""

from transformers import GPT2Config

from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import NO_ROPE
from kvrelay.layers.weights import NormWeights


def build(config: GPT2Config) -> Decoder:
    config.num_key_value_heads = config.head_dim = None  # transformers ignores them for GPT-2.

    def block(number: int) -> list[Layer]:
        scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1
        attention = Attention(
            config,
            NO_ROPE,
            scale=scale / (number + 1) if config.scale_attn_by_inverse_layer_idx else scale,
            bias=True,
            qkv=["attn.c_attn"],
            out="attn.c_proj",
            transposed=True,
        )
        mlp = Mlp(
            config,
            activation=config.activation_function,
            inner=config.n_inner or 4 * config.n_embd,
            bias=True,
            gated=False,
            up=["mlp.c_fc"],
            down="mlp.c_proj",
            transposed=True,
        )
        return [attention, mlp]

    return Decoder(
        config,
        block,
        norm=NormWeights(config.n_embd, config.layer_norm_epsilon, bias=True),
        input_norms=("ln_1", "ln_2"),
        blocks="h",
        embeddings="wte",
        positions="wpe",
        final_norm="ln_f",
    )
