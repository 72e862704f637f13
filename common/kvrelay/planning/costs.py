"""The time that a step takes, as a sum of terms, and their fit to a worker's measured steps."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvrelay.planning.least_squares import solve_nonnegative

KNEES = 64, 128, 256, 512


class Terms(NamedTuple):
    """Either how much of each a step has, or the seconds that one of each takes."""

    stream_step: float = 0
    """A step with no prompt in it."""
    prompt_step: float = 0
    """A step with some."""
    prompt_token: float = 0
    prompt_context: float = 0
    """Each pair of a prompt token and an earlier token that it attends to."""
    stream: float = 0
    stream_context: float = 0
    """Each token that a stream attends to."""
    beyond_64: float = 0
    """Each token of a step after its 64th, of a prompt or a stream. A GPU computes its first tokens
    while it waits for the weights, so they cost less. How many depends on the GPU and the model."""
    beyond_128: float = 0
    beyond_256: float = 0
    beyond_512: float = 0

    def dot(self, other: "Terms") -> float:
        return sum(map(operator.mul, self, other), 0.0)

    def times(self, factor: float) -> "Terms":
        return Terms(*(each * factor for each in self))

    def through_stages(self, stages: int) -> "Terms":
        """Streams take turns in a batch for each pipeline stage, so a token takes so many steps."""
        return self._replace(stream_step=stages * self.stream_step)

    def of_prompts(self) -> "Terms":
        """Of many steps, what they would not have had with only their streams, evenly spread."""
        steps = self.stream_step + self.prompt_step
        beyond = (
            min(each - max(self.stream - knee * steps, 0), self.prompt_token)
            for knee, each in zip(KNEES, self[-len(KNEES) :], strict=True)
        )
        return Terms(0, self.prompt_step, self.prompt_token, self.prompt_context, 0, 0, *beyond)

    def without_knees(self) -> "Terms":
        return Terms(*self[: -len(KNEES)])


def step_terms(streams: Sequence[int], chunks: Iterable[tuple[int, int]]) -> Terms:
    """`streams` has each one's position, and `chunks` the start and length of each prompt's."""
    tokens = pairs = 0
    for start, length in chunks:
        tokens, pairs = tokens + length, pairs + length * (2 * start + length) // 2
    size = tokens + len(streams)
    beyond = [size - knee for knee in KNEES if size > knee]
    return Terms(not tokens, bool(tokens), tokens, pairs, len(streams), sum(streams), *beyond)


COLUMNS = len(Terms._fields) + 1  # The last is the seconds.


@dataclass
class StepSums:
    """All that a fit needs, however many steps there were. Those of several workers add up."""

    totals: NDArray[np.float64] = field(default_factory=lambda: np.zeros(COLUMNS))
    moments: NDArray[np.float64] = field(default_factory=lambda: np.zeros((COLUMNS, COLUMNS)))
    prompts: float = 0

    @classmethod
    def of(cls, totals: Sequence[float], moments: Sequence[float], prompts: float) -> Self:
        """From flat lists, which are empty for a worker that reports none."""
        if (len(totals), len(moments)) != (COLUMNS, COLUMNS**2):
            return cls()
        return cls(np.array(totals), np.array(moments).reshape(COLUMNS, COLUMNS), prompts)

    @property
    def terms(self) -> Terms:
        return Terms(*self.totals[:-1].tolist())

    @property
    def seconds(self) -> float:
        return float(self.totals[-1])

    def add_step(self, terms: Terms, seconds: float) -> None:
        if seconds > 0:
            row = np.array((*terms, seconds), float)
            self.totals += row
            row /= seconds
            self.moments += row[:, None] * row

    def plus(self, other: "StepSums", weight: float = 1) -> "StepSums":
        return StepSums(
            self.totals + weight * other.totals,
            self.moments + weight * other.moments,
            self.prompts + weight * other.prompts,
        )

    def fit(self) -> Terms:
        """The costs, none negative, with the least squared relative error.

        Relative errors keep short steps from being drowned by long ones, but they all but ignore
        a step that was held up. So the costs are then scaled to give the total time.
        """
        done, seen = self.terms, self.totals[:-1] > 0
        steps, tokens = done.stream_step + done.prompt_step, done.prompt_token + done.stream
        # A knee shows only if some step was below it. If none was, these two are equal.
        seen[-len(KNEES) :] &= done[-len(KNEES) :] > tokens - steps * np.array(KNEES)
        costs = solve_nonnegative(self.moments[:-1, :-1], self.moments[:-1, -1], seen)
        return self.calibrated(Terms(*costs.tolist()))

    def calibrated(self, costs: Terms) -> Terms:
        """Scales the costs so that these steps take the time that they took."""
        expected = costs.dot(self.terms)
        return costs.times(self.seconds / expected) if expected > 0 else costs
