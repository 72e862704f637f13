"""Mamba 2, which has no attention and no feed-forward layers."""

from typing import Any

from transformers import Mamba2Config

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.recurrent import Heads, Mamba2
from kvrelay.layers.weights import NormWeights

CONTEXT = 1 << 20  # Nothing in the model limits it.


def build(config: Mamba2Config) -> Decoder:
    # The pool's blocks hold only state, and ranks divide them as if these heads had KV.
    config.num_attention_heads, config.max_position_embeddings = config.num_heads, CONTEXT
    heads = Heads(config.num_heads, config.n_groups, config.state_size, config.head_dim)
    return Decoder(
        config,
        lambda number: [mixer(config, heads, config.hidden_act)],
        norm=NormWeights(config.hidden_size, config.layer_norm_epsilon),
        input_norms=("norm",),
        embeddings="embeddings",
        final_norm="norm_f",
    )


def mixer(config: Any, heads: Heads, activation: str) -> Mamba2:
    return Mamba2(
        config,
        "mixer",
        heads,
        epsilon=config.layer_norm_epsilon,
        taps=config.conv_kernel,
        activation=activation,
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
    )
