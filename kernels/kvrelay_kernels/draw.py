"""What goes into sampling, and what comes out. Plain data, with no tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Draw:
    """How to pick one token from one row of logits.

    The steps, in order: repetition penalty, shifts, mask, temperature, min-p and top-k, top-p.
    """

    row: int
    temperature: float = 0.0
    """Zero takes the best token, and the lowest id among equals."""
    uniform: float = 0.0
    """The randomness, in [0, 1): a point on the survivors' cumulative mass, in token order."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    penalized: Sequence[int] = ()
    shifts: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    """How many best tokens to report. None skips logprobs altogether."""
    allowed: bytes | None = None
    """A bit for each token, lowest first. Only those that are set can be picked."""
    given: int | None = None
    """The token to report on, instead of picking one."""


class Pick(NamedTuple):
    """A sampled token. Logprobs are the model's own, before penalties, temperature and filters."""

    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    rank: int = 0
    """Of a given token: 1 for the likeliest, with the lower id first among equals."""
