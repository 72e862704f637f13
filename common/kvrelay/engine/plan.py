"""One step as plain data: the scheduler writes it and the runner executes it."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.engine.job import Job


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, whose KV the step computes."""

    job: Job
    choice: int | None
    """None for the prompt, which all choices share."""
    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    draws: Sequence[tuple[int, Sequence[int]]]
    """The choices that sample from the last token's logits, each with its tokens so far."""


class Plan(NamedTuple):
    copies: Sequence[tuple[int, int]]
    """Source and target blocks, copied before anything is computed."""
    chunks: Sequence[Chunk]
