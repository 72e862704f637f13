"""Rotary position embeddings: their settings, and a table with the same bits on every machine."""

import math
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

_POSITIONS_AT_ONCE = 1024  # Bounds the float64 temporaries.
_NEEDS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "longrope": {"short_factor", "long_factor"},
}


class Rope(BaseModel, frozen=True):
    rope_type: Literal["default", "dynamic", "linear", "llama3", "yarn", "longrope"] = "default"
    """Within the model's context, dynamic is the default."""
    rope_theta: float = Field(10000, gt=1)
    partial_rotary_factor: float = Field(1, ge=0, le=1)
    context: PositiveInt = Field(alias="max_position_embeddings")
    trained_on: PositiveInt = Field(alias="original_max_position_embeddings")
    served_context: PositiveInt
    factor: PositiveFloat = Field(
        default_factory=lambda known: known["context"] / known["trained_on"]
    )
    attention_factor: PositiveFloat | None = None
    low_freq_factor: float = 0
    high_freq_factor: float = 0
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        if missing := _NEEDS.get(self.rope_type, set()) - self.model_fields_set:
            raise ValueError(f"its RoPE settings lack {', '.join(sorted(missing))}")
        return self

    @property
    def is_short(self) -> bool:
        """Whether every request that is served gets LongRoPE's short factors."""
        return self.rope_type == "longrope" and self.served_context <= self.trained_on

    @property
    def short_context(self) -> int:
        """The longest request that gets the short factors, if others get the long ones. Else 0."""
        return self.trained_on if self.rope_type == "longrope" and not self.is_short else 0

    @property
    def divisors(self) -> tuple[float, ...]:
        return self.short_factor if self.is_short else self.long_factor

    def rotated_dims(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor) // 2 * 2


def rope_settings(
    config: dict[str, Any], own: dict[str, Any] | None, served_context: int | None
) -> dict[str, Any]:
    """Gathers them from every place where some version of transformers has saved them."""
    if own is None:
        own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    context, trained_on = (
        config.get("max_position_embeddings", 1),
        "original_max_position_embeddings",
    )
    fallbacks = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    fallbacks |= {"rope_type": own.get("type"), trained_on: context}
    last = {"max_position_embeddings": context, "served_context": served_context or context}
    layers = fallbacks, own, last | {trained_on: config.get(trained_on)}
    return {name: value for each in layers for name, value in each.items() if value is not None}


def dim_order(rope: Rope, head_dim: int, interleaved: bool) -> list[int]:
    """Kernels turn dim i with dim i + head_dim / 2. Loading queries and keys in this order makes
    those the model's pairs, and changes no score. Dims that stay still are the slowest pairs.
    """
    dims = rope.rotated_dims(head_dim)
    turning, still = range(dims), range(dims, head_dim)
    one, other = (
        (turning[::2], turning[1::2])
        if interleaved
        else (turning[: dims // 2], turning[dims // 2 :])
    )
    return [*one, *still[: len(still) // 2], *other, *still[len(still) // 2 :]]


def still_table(head_dim: int, positions: int) -> torch.Tensor:
    """A `rotation_table` that turns nothing."""
    return torch.tensor([1.0, 0.0]).repeat_interleave(head_dim // 2).repeat(positions, 1)


def rotation_table(rope: Rope, head_dim: int, positions: int, short: int = 0) -> torch.Tensor:
    """For each position, head_dim / 2 cosines and then as many sines.

    Then come the first `short` positions again, with LongRoPE's short factors.
    """
    table = _table(rope, head_dim, positions)
    if not short:
        return table
    return torch.cat(
        [table, _table(rope.model_copy(update={"served_context": short}), head_dim, short)]
    )


def _table(rope: Rope, head_dim: int, positions: int) -> torch.Tensor:
    frequencies = _frequencies(rope, rope.rotated_dims(head_dim)).astype(np.float32)
    table = still_table(head_dim, positions).unflatten(1, (2, -1)).numpy()
    for start in range(0, positions, _POSITIONS_AT_ONCE):
        part = table[start : start + _POSITIONS_AT_ONCE, :, : len(frequencies)]
        # The angles are float32, as they were when the model was trained.
        angles = np.arange(start, start + len(part), dtype=np.float32)[:, None] * frequencies
        turns = angles.astype(np.float64) / math.tau
        part[:] = np.stack([_sine(turns + 0.25), _sine(turns)], axis=1) * np.float32(_gain(rope))
    return torch.from_numpy(table).flatten(1)


def _frequencies(rope: Rope, dims: int) -> NDArray[np.float64]:
    """Scalings slow the long waves, keep the short ones, and blend those between."""
    base = np.array([rope.rope_theta ** (-dim / dims) for dim in range(0, dims, 2)])
    match rope.rope_type:
        case "longrope":
            return np.asarray(base / rope.divisors)
        case "llama3":
            cycles = rope.trained_on * base / math.tau
            low, high = rope.low_freq_factor, rope.high_freq_factor
            kept = np.clip((cycles - low) / max(high - low, 1e-9), 0, 1)
        case "yarn":
            low, high = (
                dims / 2 * math.log(rope.trained_on / (beta * math.tau), rope.rope_theta)
                for beta in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, dims - 1)
            kept = 1 - np.clip((np.arange(dims // 2) - low) / (high - low or 1e-3), 0, 1)
        case _:
            kept = np.full_like(base, rope.rope_type != "linear")
    return np.asarray(kept * base + (1 - kept) * (base / rope.factor))


def _gain(rope: Rope) -> float:
    if rope.rope_type not in ("yarn", "longrope"):
        return 1
    stretch = math.log(max(rope.factor, 1))
    if rope.rope_type == "longrope":
        usual = math.sqrt(1 + stretch / math.log(max(rope.trained_on, 2)))
    elif rope.mscale and rope.mscale_all_dim:
        usual = (1 + 0.1 * rope.mscale * stretch) / (1 + 0.1 * rope.mscale_all_dim * stretch)
    else:
        usual = 1 + 0.1 * stretch
    return rope.attention_factor or usual


def _sine(turns: NDArray[np.float64]) -> NDArray[np.float64]:
    """By Taylor series, since a library's sine rounds differently on each instruction set."""
    x = (turns - np.rint(turns)) * math.tau
    square, series = x * x, np.ones_like(x)
    for n in range(26, 0, -2):
        series = 1 - series * square / (n * (n + 1))
    return np.asarray(x * series)
