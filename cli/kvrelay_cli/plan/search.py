"""Finds the cheapest split and the cheapest colocated deployment that meet a target.

The estimate says where to begin, and the simulation decides.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kvrelay.planning import estimate
from kvrelay.planning.costs import step_terms
from kvrelay_cli.bench.results import Target
from kvrelay_cli.plan.kinds import Kind
from kvrelay_cli.plan.trial import Deployment, Load, Outcome, Pool, try_out

FIRST_STEP, PRECISION = 0.08, 0.03  # As shares of a pool's size.
MOST_GROWTH, MOST_EXTRA = 3, 6  # So far above the estimate, more workers will not help.
WORTH_A_TRY = 1.3  # A kind whose estimate costs more than so many times the best's is left out.
GAP_DOUBT = 1.25  # The estimate of a gap may be so many times too long.


def cost_of(*pools: Pool) -> float:
    return sum(each.workers * (each.kind.price or each.kind.devices) for each in pools)


class Search:
    def __init__(self, kinds: Mapping[str, Kind], load: Load, target: Target) -> None:
        self._kinds, self._load, self._target = kinds, load, target
        self._first_tokens = load.first_tokens()
        self._prefills: dict[tuple[str, int], Outcome] = {}
        self.tried: dict[tuple[object, ...], Outcome] = {}
        """Each whole deployment that was simulated."""

    def colocated(self) -> Outcome | None:
        able = {n: k for n, k in self._kinds.items() if k.computes_prompts and k.generates}
        return self._cheapest_decode(None, able)

    def split(self) -> Outcome | None:
        """Prefill is sized first, by first tokens alone, for half of the allowed misses."""
        able = {name: kind for name, kind in self._kinds.items() if kind.computes_prompts}
        decodes = {name: kind for name, kind in self._kinds.items() if kind.generates}
        if not (able and decodes):
            return None
        enough = (1 + self._target.attainment) / 2
        prefill = self._cheapest(
            able, self._for_prompts, lambda pool: self._try_prefill(pool).attainment >= enough
        )
        best = self._cheapest_decode(prefill, decodes) if prefill else None
        # In a small fleet, decode may leave prefill more than its half.
        while best and prefill and 1 < prefill.workers < 1 / PRECISION:
            prefill = prefill._replace(workers=prefill.workers - 1)
            least = self._for_prompts(self._load, prefill.kind, estimate.LEAST_HEADROOM)
            if prefill.workers < least:
                break
            if not self.meets(smaller := self.outcome(best.deployment._replace(prefill=prefill))):
                break
            best = smaller
        return best

    def outcome(self, deployment: Deployment) -> Outcome:
        key = tuple((each.name, each.workers) for each in deployment.pools)
        if key not in self.tried:
            outcome = try_out(deployment, self._load, self._target)
            if deployment.prefill and not outcome.judges_prefill:
                outcome = outcome.with_prefill(self._try_prefill(deployment.prefill))
            self.tried[key] = outcome
        return self.tried[key]

    def meets(self, outcome: Outcome) -> bool:
        return outcome.attainment >= self._target.attainment

    def is_hopeless(self) -> bool:
        """Whether even a request that has a worker to itself would miss a target."""
        _, ttft, gap = self._alone()
        may_hit = any(each.block_ids for each in self._load.shapes)
        too_late = not may_hit and 1000 * ttft > (self._target.max_ttft_ms or math.inf)
        too_slow = 1000 * gap > (self._target.max_mean_gap_ms or math.inf)
        return too_late or (too_slow and all(s.output_tokens > 1 for s in self._load.shapes))

    def why_not(self) -> str:
        length, ttft, gap = self._alone()
        return (
            f"even alone, a prompt of {length} tokens takes {1000 * ttft:,.0f} ms, "
            f"and each token after it {1000 * gap:,.1f} ms"
        )

    def _alone(self) -> tuple[int, float, float]:
        """The longest prompt that must be in time, and its TTFT and gap on the quickest worker."""
        lengths = sorted(each.prompt_tokens for each in self._load.shapes)
        length = lengths[-1 - self._target.misses_allowed(len(lengths))]
        stream, kinds = step_terms([length], ()), self._kinds.values()
        ttft = min(kind.prompt_seconds(length) for kind in kinds if kind.computes_prompts)
        gap = min(kind.costs.dot(stream) for kind in kinds if kind.generates)
        return length, ttft, gap

    def _try_prefill(self, pool: Pool) -> Outcome:
        if (key := (pool.name, pool.workers)) not in self._prefills:
            alone = Deployment(pool, pool._replace(workers=1))
            self._prefills[key] = try_out(alone, self._first_tokens, self._target)
        return self._prefills[key]

    def _cheapest_decode(self, prefill: Pool | None, kinds: Mapping[str, Kind]) -> Outcome | None:
        def needed(load: Load, kind: Kind, headroom: estimate.Headroom) -> int:
            busy = 0 if prefill else load.prompts_busy(kind)
            streams = load.streams_on(kind, self._target)
            if headroom == estimate.LEAST_HEADROOM:
                streams = replace(streams, gap_seconds=GAP_DOUBT * streams.gap_seconds)
            for_streams = streams.workers_for(load.rate * load.stream_tokens, busy, headroom)
            return max(for_streams, 1 if prefill else self._for_prompts(load, kind, headroom))

        pool = self._cheapest(
            kinds, needed, lambda p: self.meets(self.outcome(Deployment(prefill, p)))
        )
        return self.outcome(Deployment(prefill, pool)) if pool else None

    def _for_prompts(self, load: Load, kind: Kind, headroom: estimate.Headroom) -> int:
        ttft = (self._target.max_ttft_ms or math.inf) / 1000
        return estimate.for_prompts(load.rate, load.prompts_busy(kind), ttft, headroom)

    def _cheapest(
        self,
        kinds: Mapping[str, Kind],
        needed: Callable[[Load, Kind, estimate.Headroom], int],
        is_enough: Callable[[Pool], bool],
    ) -> Pool | None:
        def for_all(loads: Sequence[Load], kind: Kind, headroom: estimate.Headroom) -> int:
            return max((needed(each, kind, headroom) for each in loads), default=1)

        loads = [self._load, *self._load.peaks]
        guesses = [Pool(n, k, for_all(loads, k, estimate.USUAL_HEADROOM)) for n, k in kinds.items()]
        best = None
        for guess in sorted(guesses, key=cost_of):
            if not best or cost_of(guess) <= WORTH_A_TRY * cost_of(best):
                # With fewer, the queue may grow too slowly for a short simulation to show it.
                least = for_all(self._load.lasting, guess.kind, estimate.LEAST_HEADROOM)
                found = _fewest(guess, least, is_enough)
                best = min(filter(None, [best, found]), key=cost_of, default=None)
        return best


def _fewest(guess: Pool, least: int, is_enough: Callable[[Pool], bool]) -> Pool | None:
    """Moves away from the guess in growing steps until the answer changes, and then bisects."""
    most = MOST_GROWTH * guess.workers + MOST_EXTRA
    too_few, enough = least - 1, most + 1
    count, step = max(guess.workers, least), math.ceil(FIRST_STEP * guess.workers)
    while enough - too_few > max(PRECISION * too_few, 1):
        if is_enough(guess._replace(workers=count)):
            enough, count = count, max(count - step, (too_few + count + 1) // 2)
        else:
            too_few = count
            count = min(count + step, (count + enough) // 2 if enough <= most else most)
            if too_few == most:
                return None
        count, step = min(max(count, too_few + 1), enough - 1), 2 * step
    return guess._replace(workers=enough) if enough <= most else None
