"""Reads config.json with transformers' config classes, and builds the family that it names."""

import importlib
from typing import Any

import transformers
from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from kvrelay import models
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.layer import UnsupportedLayerError
from kvrelay.layers.shape import shape_of
from kvrelay.loader.checkpoint import (
    FAMILIES,
    RECURRENT,
    Checkpoint,
    refuse_features,
    with_infinities,
)
from kvrelay.runtime.errors import StartupError, first_reason


class _Ranges(BaseModel):
    """The config classes check types, but not that a size is positive."""

    num_hidden_layers: PositiveInt | None = None
    hidden_size: PositiveInt | None = None
    intermediate_size: PositiveInt | None = None
    num_attention_heads: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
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
        _Ranges.model_validate(config, from_attributes=True)  # Some have other names in the file.
    except Exception as error:  # Config classes validate with error types of their own.
        raise _invalid(checkpoint, error) from error
    # Again, since a class's defaults may enable a feature. A hybrid's class has recurrent ones.
    refuse_features(config.to_dict(), may_recur=_is_hybrid(config))
    checkpoint.refuse_other_heads()
    return config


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
        if _is_hybrid(config):  # transformers' own code cannot run on our recurrent state.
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
    if not shape.head_dim or shape.head_dim % 2 or shape.query_heads % shape.kv_heads:
        raise checkpoint.invalid(
            f"head_dim ({shape.head_dim}) must be even, and num_key_value_heads "
            f"({shape.kv_heads}) must divide num_attention_heads ({shape.query_heads})"
        )


def unsupported(model_type: str, reason: str) -> StartupError:
    return StartupError(f"unsupported model: model_type is {model_type!r}, and {reason}")


def _is_hybrid(config: Any) -> bool:
    """Whether it is of a native family whose config class describes recurrent layers."""
    return config.model_type in FAMILIES and any(map(RECURRENT.fullmatch, vars(type(config))))


def _invalid(checkpoint: Checkpoint, error: Exception) -> StartupError:
    reason = first_reason(error) if isinstance(error, ValidationError) else str(error)
    return checkpoint.invalid(" ".join(reason.split()))
