"""How many tokens to draft for each stream, and how drafts have fared. No I/O, clock or tensors.

A draft decides only how many of a stream's positions a step samples. The tokens are the sampler's.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from kvrelay.scheduler.output import SCORED_PER_STEP, SchedulerOutput
from kvrelay_decode.scheduler import DecodeScheduler
from kvrelay_decode.state import Stream
from kvrelay_kernels.sampled import SamplerOutput

PRIOR_HITS, PRIOR_MISSES = 6.0, 1.5
DECAY = 0.95  # A stream's hits and misses are multiplied by this for each token that is checked.
IDLE_DECAY = 0.995  # And its misses by this for each step with no draft, so that it tries again.
MARGIN = 1.2  # A drafted token's expected gain must be this many times its estimated cost.
FULL_SHARE = 0.6  # A step is compute-bound once its tokens take this share of its time.
# Drafting pauses once it has lost the time of MOST_CREDIT steps. Each step pays ALLOWANCE back.
MOST_CREDIT, ALLOWANCE = 64.0, 0.02

Drafts = Mapping[Stream, Sequence[int]]


class Drafter(ABC):
    @abstractmethod
    def estimate(self, stream: Stream, streams: int) -> tuple[float, float]:
        """A pseudo-count of accepted tokens for a draft now, and the seconds for each token."""

    @abstractmethod
    def draft(self, wanted: Mapping[Stream, int]) -> Drafts:
        """At most so many tokens for each. It runs on the steps' thread."""

    def prepare(self, wanted: Mapping[Stream, int]) -> None:  # noqa: B027
        """Called on the event loop before `draft`, for what needs the scheduler's pool."""

    def finish(self) -> None:  # noqa: B027
        """Called on the event loop after `draft`."""


def expected_hits(stream: Stream) -> float:
    """Its hits, plus a prior that shrinks as more of its drafts are observed."""
    return stream.hits + PRIOR_HITS * (1 - (stream.hits + stream.misses) * (1 - DECAY))


class Speculator:
    def __init__(self, scheduler: DecodeScheduler, drafter: Drafter, most_tokens: int) -> None:
        self.drafter = drafter
        self.drafted, self.accepted = [0] * most_tokens, [0] * most_tokens
        """Counts, by position in the draft."""
        self.streams_checked = 0
        self.checking_seconds = 0.0
        """What drafted rows have added to the steps."""
        self._scheduler, self._cost = scheduler, scheduler.context.cost
        self._credit, self._in_debt = MOST_CREDIT, False
        self._drafting_seconds = 0.0

    @property
    def is_worthwhile(self) -> bool:
        """Drafts use only time and rows that no request is waiting for."""
        scheduler, cost = self._scheduler, self._cost
        rows = sum(state.sequences for state in scheduler.running)
        seats = max(min(scheduler.capacity.max_sequences, SCORED_PER_STEP), 2)
        full = rows >= seats or rows * cost.per_token > FULL_SHARE * cost.seconds(rows)
        return not (self._in_debt or full or scheduler.waiting or scheduler.queued_tokens())

    def wanted(self) -> dict[Stream, int]:
        """Decides each stream's draft length, allocates for it, and returns those above zero."""
        scheduler, cost, wanted = self._scheduler, self._cost, {}
        streams = scheduler.streams() if cost.steps and self.is_worthwhile else []
        streams = [each for each in streams if each.is_decoding and not each.request.sampling.given]
        rows = min(scheduler.capacity.chunk_tokens, SCORED_PER_STEP) // max(len(streams), 1)
        for stream in [each for each in streams if each.draft is None]:
            stream.draft = ()
            hits, drafting = self.drafter.estimate(stream, len(streams))
            price = (cost.per_token + drafting) / (cost.seconds(len(streams)) / len(streams))
            most = min(len(self.drafted), rows, stream.final_position - stream.length)
            if length := scheduler.make_room(
                stream, _best_length(hits, stream.misses, price, most)
            ):
                wanted[stream] = length
            else:
                stream.misses *= IDLE_DECAY
        if wanted:
            self.drafter.prepare(wanted)
        return wanted

    def draft(self, wanted: Mapping[Stream, int]) -> Drafts:
        return self.drafter.draft(wanted)

    def offer(self, drafts: Drafts, seconds: float) -> None:
        """Gives the streams their drafts, which took so long to make."""
        self.drafter.finish()
        self._drafting_seconds += seconds
        for stream, draft in drafts.items():
            stops = (at for at, token in enumerate(draft) if token in stream.final_tokens)
            stream.draft = draft[: next(stops, len(draft))]

    def learn(self, output: SchedulerOutput, sampled: SamplerOutput) -> None:
        """From a finished step, before the scheduler is updated."""
        gained, drafted, cost = 0, sum(chunk.drafts for chunk in output.chunks), self._cost
        for chunk, indices in zip(output.chunks, output.sample_ranges(), strict=True):
            state = self._scheduler.states.get(chunk.request)
            if chunk.drafts and state and chunk.choice in state.choices:
                gained += (accepted := chunk.accepted(sampled.tokens[indices.start : indices.stop]))
                self._count(state.choices[chunk.choice], chunk.drafts, accepted)
        self._credit += ALLOWANCE
        if output.slots and (self._drafting_seconds or drafted):
            plain = cost.seconds(output.token_count - drafted)
            self.checking_seconds += (checking := cost.seconds(output.token_count) - plain)
            self._credit += gained / len(output.slots) - (checking + self._drafting_seconds) / plain
        self._credit, self._drafting_seconds = min(self._credit, MOST_CREDIT), 0
        # A draft model has to catch up after each pause, so pauses are long and few.
        self._in_debt = self._credit < (MOST_CREDIT / 2 if self._in_debt else 0)

    def _count(self, stream: Stream, drafted: int, accepted: int) -> None:
        self.streams_checked += not (stream.hits or stream.misses)
        for position in range(drafted):
            self.drafted[position] += 1
            self.accepted[position] += position < accepted
        for hit in [True] * accepted + [False] * (accepted < drafted):
            stream.hits = DECAY * stream.hits + hit
            stream.misses = DECAY * stream.misses + (not hit)


def _best_length(hits: float, misses: float, price: float, most: int) -> int:
    """For the most tokens a second. `price` is a drafted token's time over a plain one's."""
    tokens = chance = 1.0
    for length in range(most):
        chance *= (hits + length) / (hits + length + misses + PRIOR_MISSES)
        if chance / price < MARGIN * tokens / (1 + length * price):
            return length
        tokens += chance
    return max(most, 0)
