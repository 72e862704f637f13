"""How many prompt tokens may join a step of running streams: `--mixed-prefill`."""

from kvrelay.scheduler.scheduler import SchedulerOptions
from kvrelay.scheduler.step_cost import StepCost

SKIP_INTERLEAVE = 4
FAIR_AIM = 0.875  # Of the target gap, since half of all steps are slower than the fit says.
LEAST_FAIR_TOKENS = 16
LEAST_FAIR_STRETCH = 1.5  # Prompts still get some time if the streams alone miss the target.


class Mixing:
    def __init__(self, options: SchedulerOptions, cost: StepCost) -> None:
        self._options, self._cost = options, cost
        self.excludes_streams = options.mixed == "skip"
        """Prompts and streams take turns, instead of sharing steps."""
        self._interleave = options.interleave or (
            SKIP_INTERLEAVE if self.excludes_streams else None
        )
        self._prompt_steps = 0  # In a row, while there were streams.

    @property
    def is_streams_turn(self) -> bool:
        """Whether the streams are due a step with no prompt in it."""
        return self._prompt_steps == self._interleave

    def note_step(self, had_both: bool) -> None:
        self._prompt_steps = self._prompt_steps + 1 if had_both else 0

    def budget(self, streams: int, chunk_tokens: int) -> int:
        mixed, cost = self._options.mixed, self._cost
        if mixed in ("skip", "shared") or not streams:
            return chunk_tokens
        if mixed != "fair":
            return min(int(mixed), chunk_tokens)
        alone = cost.seconds(streams)
        spare = max(FAIR_AIM * self._options.gap_seconds, LEAST_FAIR_STRETCH * alone) - alone
        return min(
            max(int(spare / cost.per_token) if alone else 0, LEAST_FAIR_TOKENS), chunk_tokens
        )
