"""How many workers a steady load needs, by queueing formulas over the costs of steps.

Gateways export this as kvrelay_workers_needed. `kvrelay plan` begins its search from it.
"""

import bisect
import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kvrelay.cache.specs import Capacity
from kvrelay.planning.costs import Terms, step_terms

LEAST_STRETCH = 1.5  # If even a lone stream misses the gap, it may take so many times as long.


class Headroom(NamedTuple):
    most_busy: float
    """The share of a worker's time, and of its pool, that the mean load may take."""
    deviations: float
    """How far above its mean the number of streams may go."""
    late_prompts: float
    """The share of prompts that may wait too long."""


USUAL_HEADROOM = Headroom(0.9, 1.5, 0.05)
LEAST_HEADROOM = Headroom(0.95, 0, 1)


def for_prompts(
    rate: float, busy: float, ttft_seconds: float, headroom: Headroom = USUAL_HEADROOM
) -> int:
    """For `rate` prompts a second, which together keep `busy` workers busy. It is Erlang's C."""
    if busy <= 0:
        return 0
    service = busy / rate if rate else ttft_seconds
    may_wait = max(ttft_seconds - service, service) / service
    blocked = 1.0  # Erlang's B, which is built up one worker at a time.
    for count in itertools.count(1):
        blocked = busy * blocked / (count + busy * blocked)
        if count * headroom.most_busy > busy:
            waits = count * blocked / (count - busy * (1 - blocked))
            if waits * math.exp((busy - count) * may_wait) <= headroom.late_prompts:
                break
    return count


@dataclass(frozen=True)
class Streams:
    """A kind of decode worker, with streams of one mean length."""

    costs: Terms
    capacity: Capacity
    context: float
    gap_seconds: float
    """The target."""

    @cached_property
    def each(self) -> float:
        """What a stream adds to a step's time, on average, on a worker that is full."""
        counts = range(1, int(self._with_room(LEAST_HEADROOM)) + 1)
        count = max(bisect.bisect(counts, self._gap, key=self._step_seconds), 1)
        return (self._step_seconds(count) - self.costs.stream_step) / count

    def most(self, prompts_share: float = 0, headroom: Headroom = USUAL_HEADROOM) -> float:
        """How many one worker can have at once, if prompts take that share of its time."""
        fixed, gap = self.costs.stream_step, self._gap
        in_time = (gap * (1 - prompts_share) - fixed) / self.each if self.each else math.inf
        return min(in_time, self._with_room(headroom))

    def workers_for(
        self, rate: float, prompts_busy: float = 0, headroom: Headroom = USUAL_HEADROOM
    ) -> int:
        """For `rate` tokens a second, beside prompts that keep `prompts_busy` workers busy."""
        if not (work := prompts_busy + rate * self.each):
            return int(rate > 0)
        for count in itertools.count(int(work / headroom.most_busy) + 1):
            # Steps follow each other with no pause, so their fixed parts take all that is left.
            left = 1 - work / count
            streams = rate * self.costs.stream_step / left
            peak = streams + headroom.deviations * math.sqrt(streams / left)
            if peak <= count * self.most(prompts_busy / count, headroom):
                break
        return count

    @cached_property
    def _gap(self) -> float:
        return max(self.gap_seconds, LEAST_STRETCH * self._step_seconds(1))

    def _with_room(self, headroom: Headroom) -> float:
        """How many fit its pool and its seats."""
        blocks = self.capacity.blocks_needed(math.ceil(self.context) or 1)
        in_pool = max(headroom.most_busy * self.capacity.blocks / blocks, 1)
        return min(in_pool, self.capacity.max_sequences)

    def _step_seconds(self, streams: int) -> float:
        terms = step_terms([0] * streams, ())
        return self.costs.dot(terms._replace(stream_context=streams * self.context))
