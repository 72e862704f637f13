"""Rotary position embeddings: their settings, and a table with the same bits on every machine."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from kvrelay_kernels.batch import Batch

_POSITIONS_AT_ONCE = 1024  # Bounds the float64 temporaries.


class Rope(BaseModel, frozen=True):
    rope_type: Literal[
        "default", "dynamic", "linear", "llama3", "yarn", "longrope", "proportional"
    ] = "default"
    """Dynamic scaling begins only beyond the model's context, so here it equals the default."""
    rope_theta: float = Field(10000, gt=1)
    partial_rotary_factor: float = Field(1, ge=0, le=1)
    context: PositiveInt = Field(alias="max_position_embeddings")
    trained_on: PositiveInt = Field(alias="original_max_position_embeddings")
    interleaved: bool = False
    """Dims are rotated in adjacent pairs, and not each with its twin in the other half."""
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

    @classmethod
    def from_config(
        cls,
        config: Any,
        layer: int = 0,
        *,
        kind: str = "",
        partial: bool = False,
        interleaved: bool = False,
    ) -> "Rope":
        """Only with `partial` does `partial_rotary_factor` count, as in transformers.

        If `rope_parameters` has several sets, the key is `kind`, or else the layer's type.
        """
        given, context = config.rope_parameters, config.max_position_embeddings
        if kind or "full_attention" in given:
            given = given[kind or config.layer_types[layer]]
        fields = {"rope_type": given.get("type", "default"), "interleaved": interleaved}
        fields |= {"max_position_embeddings": context, "original_max_position_embeddings": context}
        fields |= {name: value for name, value in given.items() if value is not None}
        if fields["rope_type"] == "proportional":
            return cls.model_validate({"factor": 1} | fields)
        return cls.model_validate(fields if partial else fields | {"partial_rotary_factor": 1})

    @property
    def short_context(self) -> int:
        """With LongRoPE, the longest request that gets its short factors. Otherwise 0."""
        return self.trained_on if self.rope_type == "longrope" else 0

    @property
    def yarn_context(self) -> int:
        """The context that YaRN gives, or 0. It may exceed `max_position_embeddings`."""
        return int(self.factor * self.trained_on) if self.rope_type == "yarn" else 0

    @property
    def score_gain(self) -> float:
        """The factor on the softmax scale in DeepSeek's form of YaRN: mscale squared."""
        stretch = math.log(max(self.factor, 1)) if self.rope_type != "default" else 0
        return (1 + 0.1 * self.mscale_all_dim * stretch) ** 2

    def rotated_dims(self, head_dim: int) -> int:
        """Proportional RoPE pairs all dims, though it gives the slowest a frequency of zero."""
        if self.rope_type == "proportional":
            return head_dim
        return int(head_dim * self.partial_rotary_factor) // 2 * 2

    def dim_order(self, head_dim: int) -> list[int]:
        """The order in which to load a head's dims, or nothing if it is the stored one.

        The kernels rotate dim i with dim i + head_dim / 2. Permuting queries and keys alike makes
        those the model's pairs, and changes no score. Dims that are not rotated go last.
        """
        dims = self.rotated_dims(head_dim)
        if not {len(self.short_factor), len(self.long_factor)} <= {0, dims // 2}:
            raise ValueError(f"each list of RoPE factors needs {dims // 2} entries")
        rotated, rest = range(dims), range(dims, head_dim)
        one, other = (
            (rotated[::2], rotated[1::2])
            if self.interleaved
            else (rotated[: dims // 2], rotated[dims // 2 :])
        )
        order = [*one, *rest[: len(rest) // 2], *other, *rest[len(rest) // 2 :]]
        return [] if order == sorted(order) else order


_ANY_CONTEXT = {"max_position_embeddings": 1, "original_max_position_embeddings": 1}
NO_ROPE = Rope.model_validate({"partial_rotary_factor": 0, **_ANY_CONTEXT})


class QueryScaling(NamedTuple):
    """Multiplies each query by 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int
    counts_own: bool
    """Whether a token's own position counts toward a period."""

    def table(self, batch: Batch) -> torch.Tensor:
        periods = (torch.arange(batch.max_context) + self.counts_own) // self.period
        factors = [1 + self.beta * math.log1p(count) for count in range(int(periods[-1]) + 1)]
        return torch.tensor(factors)[periods].to(batch.device)


class Rotations:
    """A model's tables of cosines and sines, each made once."""

    def __init__(
        self,
        context: int,
        short_context: int,
        always_short: bool,
        device: torch.device,
        spare: int = 0,
    ) -> None:
        """A table has `context` rows, with LongRoPE's long factors unless `always_short` is set.

        Then come the first `short_context` positions again, with the short factors. Last come
        `spare` rows, which each step may fill for its tokens that have more than one coordinate.
        """
        self._parts = [(context, always_short), (short_context, True)]
        self._device, self._spare = device, spare
        self.tables: dict[tuple[Rope, int], torch.Tensor] = {}

    def table(self, rope: Rope, head_dim: int) -> torch.Tensor:
        if (rope, head_dim) not in self.tables:
            self.tables[rope, head_dim] = self._make(rope, head_dim)
        return self.tables[rope, head_dim]

    def table_or_none(self, rope: Rope, head_dim: int) -> torch.Tensor | None:
        """None for a layer without RoPE, whose table would hold only ones and zeros."""
        return None if rope is NO_ROPE else self.table(rope, head_dim)

    def _make(self, rope: Rope, head_dim: int) -> torch.Tensor:
        tables = [
            rotation_table(rope, head_dim, rows, short) for rows, short in self._parts if rows
        ]
        tables += [torch.zeros(self._spare, head_dim)] if self._spare else []
        return (torch.cat(tables) if tables[1:] else tables[0]).to(self._device)


def rotation_table(rope: Rope, head_dim: int, positions: int, short: bool = False) -> torch.Tensor:
    """For each position, head_dim / 2 cosines and then as many sines."""
    frequencies = _frequencies(rope, rope.rotated_dims(head_dim), short).astype(np.float32)
    table = np.zeros((positions, 2, head_dim // 2), np.float32)
    table[:, 0] = 1  # For the dims that are not rotated.
    for start in range(0, positions, _POSITIONS_AT_ONCE):
        part = table[start : start + _POSITIONS_AT_ONCE, :, : len(frequencies)]
        # The angles are float32, as they were when the model was trained.
        angles = np.arange(start, start + len(part), dtype=np.float32)[:, None] * frequencies
        turns = angles.astype(np.float64) / math.tau
        part[:] = np.stack([_sine(turns + 0.25), _sine(turns)], axis=1) * np.float32(_gain(rope))
    return torch.from_numpy(table).flatten(1)


def _frequencies(rope: Rope, dims: int, short: bool) -> NDArray[np.float64]:
    """Scaling divides low frequencies by its factor, keeps high ones, and interpolates between."""
    base = np.array([rope.rope_theta ** (-dim / dims) for dim in range(0, dims, 2)])
    match rope.rope_type:
        case "longrope":
            return np.asarray(base / (rope.short_factor if short else rope.long_factor))
        case "proportional":
            turning = int(rope.partial_rotary_factor * dims // 2)
            return np.asarray(base * (np.arange(dims // 2) < turning) / rope.factor)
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
    """The attention factor (mscale) of YaRN and LongRoPE, which multiplies cosines and sines."""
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
