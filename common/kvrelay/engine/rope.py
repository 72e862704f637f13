"""The table of rotary position embeddings, with the same bits on every machine."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.engine.architecture import Rope

_POSITIONS_AT_ONCE = 1024  # Bounds the float64 temporaries.


def rotation_table(rope: Rope, head_dim: int, positions: int) -> torch.Tensor:
    """For each position, head_dim / 2 cosines and then as many sines."""
    frequencies = _frequencies(rope, head_dim).astype(np.float32)
    table = np.empty((positions, head_dim), np.float32)
    for start in range(0, positions, _POSITIONS_AT_ONCE):
        part = table[start : start + _POSITIONS_AT_ONCE]
        # The angles are float32, as they were when the model was trained.
        angles = np.arange(start, start + len(part), dtype=np.float32)[:, None] * frequencies
        turns = angles.astype(np.float64) / math.tau
        part[:] = np.hstack([_sine(turns + 0.25), _sine(turns)])
    return torch.from_numpy(table)


def _frequencies(rope: Rope, head_dim: int) -> NDArray[np.float64]:
    base = np.array([rope.rope_theta ** (-dim / head_dim) for dim in range(0, head_dim, 2)])
    if rope.rope_type == "default":
        return base
    slowed: NDArray[np.float64] = base / rope.factor
    if rope.rope_type == "linear":
        return slowed
    # Llama 3 slows the long waves, keeps the short ones, and blends those between.
    cycles = rope.original_max_position_embeddings * base / math.tau
    low, high = rope.low_freq_factor, rope.high_freq_factor
    kept = np.clip((cycles - low) / max(high - low, 1e-9), 0, 1)
    return np.asarray(kept * base + (1 - kept) * slowed)


def _sine(turns: NDArray[np.float64]) -> NDArray[np.float64]:
    """By Taylor series, since a library's sine rounds differently on each instruction set."""
    x = (turns - np.rint(turns)) * math.tau
    square, series = x * x, np.ones_like(x)
    for n in range(26, 0, -2):
        series = 1 - series * square / (n * (n + 1))
    return np.asarray(x * series)
