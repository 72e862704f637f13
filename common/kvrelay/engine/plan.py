"""One step as plain data: the scheduler writes it and the runner executes it."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.engine.job import Job
from kvrelay_kernels.draw import Pick

SCORED_PER_STEP = 64  # Each scored prompt token, or drafted token, takes a row of logits.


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
    drafts: int = 0
    """So many of the last tokens are guesses. There is a draw before each, and one after all."""

    @property
    def draw_rows(self) -> int:
        return self.drafts + bool(self.draws)

    def accepted(self, picks: Sequence[Pick | None]) -> int:
        """How many drafts, from the first, are the tokens that the sampler gave."""
        for count, draft in enumerate(self.tokens[len(self.tokens) - self.drafts :]):
            if not (pick := picks[count]) or pick.token != draft:
                return count
        return self.drafts


class Plan(NamedTuple):
    copies: Sequence[tuple[int, int]]
    """Source and target blocks, copied before anything is computed."""
    chunks: Sequence[Chunk]
