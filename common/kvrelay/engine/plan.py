"""One step as plain data: the scheduler writes it and the runner executes it."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.engine.job import Job

SCORED_PER_STEP = 64  # Each scored prompt token takes a row of logits.


class Turn(NamedTuple):
    """A choice that draws its next token."""

    choice: int
    generated: Sequence[int]
    allowed: bytes | None = None


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, whose KV the step computes."""

    job: Job
    choice: int | None
    """None for the prompt, which all choices share."""
    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    draws: Sequence[Turn]
    """These sample from the last token's logits."""
    scored: range = range(0)
    """Prompt positions whose tokens are scored, each by the logits of the one before it."""


class Plan(NamedTuple):
    copies: Sequence[tuple[int, int]]
    """Source and target blocks, copied before anything is computed."""
    chunks: Sequence[Chunk]
