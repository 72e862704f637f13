"""Tries one deployment under a load, in simulation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from kvrelay.planning import estimate
from kvrelay.planning.costs import step_terms
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.results import Result, Target
from kvrelay_cli.bench.summary import spread_ms
from kvrelay_cli.bench.workload import Shape
from kvrelay_cli.plan.fleet import Fleet, QuietDecodeRole
from kvrelay_cli.plan.kinds import Kind
from kvrelay_prefill.role import PrefillRole

# A larger fleet is judged by a part of it, under that part of the load. The part has at most about
# so many workers of a role, and so many streams at once.
MOST_WORKERS, MOST_STREAMS, LEAST_WORKERS = 16, 300, 2
LEAST_REQUESTS, MOST_REQUESTS = 1000, 3000
WARM_UP_LIVES = 2  # A steady load is judged after so many times a request's duration, for as long.
BLOCKS_A_PROMPT = 32  # Blocks are made larger, until a mean prompt has about so many.
DEFAULT_GAP_SECONDS = 0.1


class Pool(NamedTuple):
    name: str
    kind: Kind
    workers: int


class Deployment(NamedTuple):
    prefill: Pool | None
    decode: Pool
    """With no prefill pool, serving is colocated."""

    @property
    def pools(self) -> list[Pool]:
        return [each for each in self if each]


@dataclass(frozen=True)
class Load:
    shapes: Sequence[Shape]
    rate: float
    is_steady: bool
    """It has no beginning or end, so any long enough stretch of it will do."""
    peaks: Sequence["Load"] = ()
    """If it was cut from a longer trace, that trace's heaviest minutes for each role."""

    @property
    def lasting(self) -> Sequence["Load"]:
        """The loads that go on for longer than a trial, so that workers must keep up with them."""
        return [self] if self.is_steady else self.peaks

    @cached_property
    def prompt_tokens(self) -> float:
        return fmean(each.prompt_tokens for each in self.shapes)

    @cached_property
    def stream_tokens(self) -> float:
        """Those of a mean answer, after its first."""
        return fmean(each.output_tokens - 1 for each in self.shapes)

    @cached_property
    def _stream_context(self) -> float:
        lengths = [each.prompt_tokens + each.output_tokens / 2 for each in self.shapes]
        return fmean(lengths, [each.output_tokens for each in self.shapes])

    @cached_property
    def _uncached(self) -> tuple[float, float]:
        """The prompts' tokens that were not seen before, and their pairs in attention."""
        tokens, pairs, seen = 0.0, 0.0, set[tuple[int, int]]()
        for shape in self.shapes:
            blocks = set(enumerate(shape.block_ids))
            cached = min(int(len(blocks & seen) * shape.block_tokens), shape.prompt_tokens - 1)
            seen |= blocks
            terms = step_terms((), [(cached, shape.prompt_tokens - cached)])
            tokens, pairs = tokens + terms.prompt_token, pairs + terms.prompt_context
        return tokens, pairs

    def prompts_busy(self, kind: Kind) -> float:
        """How many workers its prompts keep busy, if whatever was seen before is cached."""
        tokens, pairs = self._uncached
        full_steps = step_terms((), [(0, kind.chunk_tokens)]).times(tokens / kind.chunk_tokens)
        seconds = kind.costs.dot(full_steps._replace(prompt_context=pairs))
        return self.rate * seconds / len(self.shapes)

    def streams_on(self, kind: Kind, target: Target) -> estimate.Streams:
        gap = target.max_mean_gap_ms / 1000 if target.max_mean_gap_ms else math.inf
        return estimate.Streams(kind.costs, kind.capacity(), self._stream_context, gap)

    def first_tokens(self) -> "Load":
        """The same, but that decode takes no part."""
        shapes = [replace(each, output_tokens=1) for each in self.shapes]
        return replace(self, shapes=shapes, peaks=[each.first_tokens() for each in self.peaks])


@dataclass(frozen=True)
class Outcome:
    deployment: Deployment
    attainment: float
    """The share of requests that met the target."""
    goodput: float
    ttft_p90_ms: float | None
    mean_gap_p90_ms: float | None
    cached_share: float
    judges_prefill: bool = True
    """If not, prefill had workers to spare, since a part of that pool would queue more than all."""

    def with_prefill(self, first_tokens: "Outcome") -> "Outcome":
        """Adds the misses of the prefill pool, which was tried by itself."""
        ttfts = filter(None, [self.ttft_p90_ms, first_tokens.ttft_p90_ms])
        return replace(
            self,
            attainment=self.attainment * first_tokens.attainment,
            goodput=self.goodput * first_tokens.attainment,
            ttft_p90_ms=max(ttfts, default=None),
            judges_prefill=True,
        )


def try_out(deployment: Deployment, load: Load, target: Target) -> Outcome:
    (prefill, decode), streams = deployment, load.streams_on(deployment.decode.kind, target)
    batch = max(streams.most(), 1)
    if load.stream_tokens:
        most = min(max(int(MOST_STREAMS / batch), LEAST_WORKERS), MOST_WORKERS)
        part = min(most / decode.workers, 1)
    else:
        part = min(MOST_WORKERS / (prefill or decode).workers, 1)
    blocks = load.prompt_tokens / max(each.kind.block_size for each in deployment.pools)
    coarser = 2 ** int(math.log2(max(blocks / BLOCKS_A_PROMPT, 1)))
    longest = max(each.prompt_tokens + each.output_tokens for each in load.shapes)
    while coarser > 1 and any(
        p.kind.capacity(coarser).max_context < longest for p in deployment.pools
    ):
        coarser //= 2
    fleet = Fleet((target.max_mean_gap_ms or 0) / 1000 or DEFAULT_GAP_SECONDS, coarser)
    judges_prefill = not (prefill and load.stream_tokens and part < 1)
    for role, pool in ((PrefillRole, prefill), (QuietDecodeRole, decode)):
        if pool:
            count = math.ceil(round(pool.workers * part, 6))
            spare = 0 if role is QuietDecodeRole or judges_prefill else 1 + math.isqrt(4 * count)
            for _ in range(count + spare):
                fleet.add(role, pool.kind)

    shapes, warm_up = load.shapes, 0.0
    if load.is_steady and load.stream_tokens:
        step = streams.costs.stream_step + batch * streams.each
        warm_up = WARM_UP_LIVES * load.stream_tokens * step
        shapes = shapes[: max(int(2 * warm_up * load.rate * part), LEAST_REQUESTS)]
    shapes = workload.scaled(shapes, time=1 / part)
    fleet.send(shapes)
    fleet.clock.run_until(end := shapes[-1].due)
    while not load.is_steady and any(each.ended is None for each in fleet.results):
        fleet.clock.run_until(fleet.clock.time() + 10)
    warm_up = min(warm_up, end / 2)
    judged = [each for each in fleet.results if each.ended is None or each.ended >= warm_up]
    outcome = _outcome(deployment, judged, load, target, fleet.clock.time())
    if not all(_keeps_up(deployment, each) for each in load.lasting):
        outcome = replace(outcome, attainment=0, goodput=0)
    return replace(outcome, judges_prefill=judges_prefill)


def _keeps_up(deployment: Deployment, load: Load) -> bool:
    """If not, its queue grows without end, however little of that a short trial shows."""
    (prefill, decode), flat_out = deployment, estimate.Headroom(1, 0, 1)
    busy = load.prompts_busy((prefill or decode).kind)
    streams, tokens = load.streams_on(decode.kind, Target()), load.rate * load.stream_tokens
    if prefill:
        return busy < prefill.workers and streams.workers_for(tokens, 0, flat_out) <= decode.workers
    return streams.workers_for(tokens, busy, flat_out) <= decode.workers


def _outcome(
    deployment: Deployment, results: list[Result], load: Load, target: Target, now: float
) -> Outcome:
    verdicts = [target.met_by(each, now) for each in results]
    attainment = verdicts.count(True) / max(len(verdicts) - verdicts.count(None), 1)
    ttft = spread_ms(each.events[0] - each.due for each in results if each.events)
    gap = spread_ms(each.mean_gap for each in results if each.mean_gap is not None)
    prefilled = [each for each in results if each.cached_tokens is not None]
    cached = sum(each.cached_tokens or 0 for each in prefilled)
    tokens = sum(each.prompt_tokens or 0 for each in prefilled)
    ttft_p90, gap_p90 = (each.p90 if each else None for each in (ttft, gap))
    return Outcome(
        deployment, attainment, attainment * load.rate, ttft_p90, gap_p90, cached / max(tokens, 1)
    )
