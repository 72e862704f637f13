"""Reads config.json with transformers' config classes, and builds the family that it names."""

import importlib
from dataclasses import replace
from typing import Any

import transformers
from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from kvrelay import models
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.layer import UnsupportedLayerError
from kvrelay.layers.shape import declares, shape_of
from kvrelay.loader.checkpoint import (
    FAMILIES,
    RECURRENT,
    Checkpoint,
    refuse_features,
    with_infinities,
)
from kvrelay.runtime.errors import StartupError, first_reason

_BEYOND_PLAIN_ATTENTION = {
    "kv_lora_rank",
    "v_head_dim",
    "attention_chunk_size",
    "num_kv_shared_layers",
    "swiglu_limit",
}


class _Ranges(BaseModel):
    """The config classes check types, but not that a size is positive."""

    num_hidden_layers: PositiveInt | None = None
    hidden_size: PositiveInt | None = None
    intermediate_size: PositiveInt | None = None
    num_attention_heads: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None
    head_dim: NonNegativeInt | None = None
    v_head_dim: PositiveInt | None = None
    kv_lora_rank: PositiveInt | None = None
    qk_nope_head_dim: PositiveInt | None = None
    index_head_dim: PositiveInt | None = None
    attention_chunk_size: PositiveInt | None = None
    floor_scale: PositiveInt | None = None
    vocab_size: PositiveInt | None = None
    max_position_embeddings: PositiveInt | None = None
    sliding_window: int | None = Field(None, ge=0)
    rms_norm_eps: NonNegativeFloat | None = None
    attn_logit_softcapping: NonNegativeFloat | None = None
    final_logit_softcapping: NonNegativeFloat | None = None
    query_pre_attn_scalar: PositiveFloat | None = None
    attention_multiplier: PositiveFloat | None = None


def read_config(checkpoint: Checkpoint) -> Any:
    """The text model's config, with every default filled in."""
    fields = checkpoint.text_config
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        reason = f"transformers {transformers.__version__} lacks it, and remote code is never run"
        raise unsupported(fields["model_type"], reason)
    try:
        _Ranges.model_validate(fields)
        config = transformers.AutoConfig.for_model(**with_infinities(fields))
        # Some have other names in the file.
        for each in config.per_layer_config if config.is_heterogeneous else [config]:
            _Ranges.model_validate(each, from_attributes=True)
    except Exception as error:  # Config classes validate with error types of their own.
        raise _invalid(checkpoint, error) from error
    # Again, since a class's defaults may enable a feature.
    refuse_features(config.to_dict(), native=_is_only_native(config))
    checkpoint.refuse_other_heads()
    return config


def layer_config(checkpoint: Checkpoint, fields: dict[str, Any]) -> Any:
    """The same for the config of a drafter's layers, which is inside its own."""
    return read_config(
        replace(checkpoint, config={"model_type": "qwen3"} | fields | {"architectures": None})
    )


def build_decoder(checkpoint: Checkpoint, config: Any) -> Decoder | None:
    """Returns None if no native family supports the config."""
    if config.model_type not in FAMILIES:
        return None
    if hasattr(config, "num_attention_heads"):
        check_heads(checkpoint, config)
    family = importlib.import_module(f"{models.__name__}.{config.model_type}")
    try:
        decoder: Decoder = family.build(config)
    except UnsupportedLayerError as error:
        if _is_only_native(config):
            raise unsupported(config.model_type, f"the kernels lack {error}") from error
        return None
    except (ValueError, LookupError, ZeroDivisionError) as error:
        raise _invalid(checkpoint, error) from error
    return decoder


def check_heads(checkpoint: Checkpoint, config: Any) -> None:
    try:
        shape = shape_of(config)
    except AttributeError as error:
        raise checkpoint.invalid(f"{error.name} is missing") from error
    if vars(config).get("head_dim") == 0 and not declares(config, "kv_lora_rank"):
        raise checkpoint.invalid("head_dim is 0 (input should be greater than 0)")
    if not shape.head_dim or shape.head_dim % 2 or shape.query_heads % shape.kv_heads:
        raise checkpoint.invalid(
            f"head_dim ({shape.head_dim}) must be even, and num_key_value_heads "
            f"({shape.kv_heads}) must divide num_attention_heads ({shape.query_heads})"
        )


def unsupported(model_type: str, reason: str) -> StartupError:
    return StartupError(f"unsupported model: model_type is {model_type!r}, and {reason}")


def _is_only_native(config: Any) -> bool:
    """Whether it is of a native family that transformers' own code could not run on our cache."""
    fields = vars(type(config))
    special = any(map(RECURRENT.fullmatch, fields)) or fields.keys() & _BEYOND_PLAIN_ATTENTION
    return config.model_type in FAMILIES and bool(special)


def _invalid(checkpoint: Checkpoint, error: Exception) -> StartupError:
    reason = first_reason(error) if isinstance(error, ValidationError) else str(error)
    return checkpoint.invalid(" ".join(reason.split()))
