"""The numbers that describe a model, with the defaults that transformers gives a Llama config.

Importing transformers itself would add two seconds and 100 MB to every worker.
"""

from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from kvrelay.checkpoint import Checkpoint
from kvrelay.errors import StartupError

_ROPE_NEEDS = {"linear": {"factor"}, "llama3": {"factor", "low_freq_factor", "high_freq_factor"}}


class Rope(BaseModel, frozen=True):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10000
    factor: PositiveFloat = 1
    low_freq_factor: float = 0
    high_freq_factor: float = 0
    original_max_position_embeddings: PositiveInt


class Architecture(BaseModel, frozen=True):
    layers: PositiveInt = Field(32, alias="num_hidden_layers")
    hidden: PositiveInt = Field(4096, alias="hidden_size")
    intermediate: PositiveInt = Field(11008, alias="intermediate_size")
    query_heads: PositiveInt = Field(32, alias="num_attention_heads")
    kv_heads: PositiveInt = Field(
        default_factory=lambda known: known["query_heads"], alias="num_key_value_heads"
    )
    head_dim: PositiveInt = Field(
        default_factory=lambda known: known["hidden"] // known["query_heads"]
    )
    vocabulary: PositiveInt = Field(32000, alias="vocab_size")
    context: PositiveInt = Field(2048, alias="max_position_embeddings")
    norm_epsilon: float = Field(1e-6, ge=0, alias="rms_norm_eps")
    rope: Rope
    tied_embeddings: bool = Field(False, alias="tie_word_embeddings")
    attention_bias: bool = False
    mlp_bias: bool = False


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    invalid = f"{checkpoint.folder / 'config.json'} is not valid"
    config = _without_nulls(checkpoint.config)
    rope = _rope_settings(config)
    if missing := _ROPE_NEEDS.get(str(rope["rope_type"]), set()) - rope.keys():
        raise StartupError(f"{invalid}: its RoPE settings lack {', '.join(sorted(missing))}")
    try:
        shape = Architecture.model_validate(config | {"rope": rope})
    except ValidationError as error:
        first = error.errors()[0]
        reason = f"{first['loc'][-1]} is {first['input']!r} ({first['msg'].lower()})"
        raise StartupError(f"{invalid}: {reason}") from error
    if not shape.head_dim or shape.head_dim % 2 or shape.query_heads % shape.kv_heads:
        raise StartupError(
            f"{invalid}: head_dim ({shape.head_dim}) must be even, and num_key_value_heads "
            f"({shape.kv_heads}) must divide num_attention_heads ({shape.query_heads})"
        )
    return shape


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Gathers them from every place where some version of transformers has saved them."""
    own = _without_nulls(config.get("rope_scaling") or config.get("rope_parameters") or {})
    trained_on = "original_max_position_embeddings"
    fallbacks = {
        "rope_type": own.get("type", "default"),
        "rope_theta": config.get("rope_theta"),
        trained_on: config.get("max_position_embeddings", 2048),
    }
    return _without_nulls(fallbacks) | own | _without_nulls({trained_on: config.get(trained_on)})


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
