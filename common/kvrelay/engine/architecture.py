"""The numbers that describe a model, read through transformers' config classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay.checkpoint import Checkpoint
from kvrelay.errors import StartupError


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    intermediate: int
    query_heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_epsilon: float
    rope: Mapping[str, Any]
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    path, config = checkpoint.folder / "config.json", checkpoint.model_config()
    kv_heads = config.num_key_value_heads
    if config.head_dim % 2 or kv_heads < 1 or config.num_attention_heads % kv_heads:
        raise StartupError(
            f"{path}: head_dim ({config.head_dim}) must be even, and num_key_value_heads "
            f"({config.num_key_value_heads}) must divide num_attention_heads "
            f"({config.num_attention_heads})"
        )
    return Architecture(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        rope=config.rope_parameters,
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
