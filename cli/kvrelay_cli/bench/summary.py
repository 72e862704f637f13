"""Turns a run into figures. Whatever was not measured is None, never 0."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvrelay_cli.bench.results import OmittedIfNone, Result, Run, Target

_MOST_DELAY_MS = 20
_MOST_CPU_SHARE = 0.5


@dataclass(frozen=True)
class Distribution:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Turns:
    """Figures of conversations, whose later turns can find most of their prompts in a cache."""

    first_ttft_ms: Distribution | None
    later_ttft_ms: Distribution | None
    later_cached_share: float | None
    """Of the later turns' prompt tokens, by the server's count."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    planned: int
    completed: int
    errors: int
    seconds: float
    requests_per_second: float | None
    prompt_tokens_per_second: float | None
    output_tokens_per_second: float | None
    ttft_ms: Distribution | None
    gap_ms: Distribution | None
    """Between one event and the next, over all streams."""
    mean_gap_ms: Distribution | None
    attainment: float | None
    goodput: float | None
    passed: bool | None
    fails_unloaded: bool
    """Too many requests missed the target while they had the server to themselves."""
    lateness_ms: Distribution | None
    loop_lag_ms: Distribution | None
    cpu_share: float | None
    warnings: list[str]
    turns: OmittedIfNone[Turns] = None

    @property
    def stopped_early(self) -> bool:
        return self.completed + self.errors < self.planned


def spread_ms(seconds: Iterable[float]) -> Distribution | None:
    """Percentiles are by nearest rank, so each is a value that was seen."""
    if not (values := sorted(1000 * value for value in seconds)):
        return None
    ranked = (values[math.ceil(len(values) * percent / 100) - 1] for percent in (50, 90, 99, 100))
    return Distribution(sum(values) / len(values), *ranked)


def summarize(run: Run, target: Target | None = None) -> Summary:
    """Latencies cover every token that came. Rates count completed requests only."""
    results, seconds = run.results, run.ended - run.started
    completed = [result for result in results if result.completed]
    # Rates use at least the offered duration, or a run that ends early would inflate them.
    window = max(seconds, run.offered_seconds if len(completed) == run.planned else 0)

    def per_second(counts: Sequence[int | None]) -> float | None:
        return sum(filter(None, counts)) / window if counts and None not in counts else None

    verdicts = [target.met_by(result, run.ended) if target else None for result in results]
    met, missed = verdicts.count(True), verdicts.count(False)
    allowed = target.misses_allowed(run.planned) if target else run.planned
    all_judged = bool(results) and met + missed == run.planned
    lateness = spread_ms(r.sent - r.due for r in results if r.sent is not None)
    loop_lag = spread_ms(run.loop_lags)
    # In a shorter run, start-up would dominate the CPU share.
    cpu_share = run.cpu_seconds / seconds if seconds >= 1 else None
    return Summary(
        planned=run.planned,
        completed=len(completed),
        errors=sum(result.error is not None for result in results),
        seconds=seconds,
        requests_per_second=per_second([1] * len(completed)),
        prompt_tokens_per_second=per_second([result.prompt_tokens for result in completed]),
        output_tokens_per_second=per_second([result.output_tokens for result in completed]),
        ttft_ms=_ttft_ms(results),
        gap_ms=spread_ms(b - a for r in results for a, b in itertools.pairwise(r.events)),
        mean_gap_ms=spread_ms(r.mean_gap for r in completed if r.mean_gap is not None),
        attainment=met / run.planned if all_judged else None,
        goodput=met / window if all_judged else None,
        passed=False if missed > allowed else all_judged or None,
        fails_unloaded=_misses_alone(results, verdicts) > allowed,
        lateness_ms=lateness,
        loop_lag_ms=loop_lag,
        cpu_share=cpu_share,
        warnings=_about_answers(results) + _about_generator(lateness, loop_lag, cpu_share),
        turns=_turns(results),
    )


def _ttft_ms(results: Sequence[Result]) -> Distribution | None:
    return spread_ms(result.events[0] - result.due for result in results if result.events)


def _turns(results: Sequence[Result]) -> Turns | None:
    if not (first := [result for result in results if result.turn == 0]):
        return None
    later = [result for result in results if result.turn]
    share = None
    # A server may leave out a count of 0, as vLLM does.
    if any(result.cached_tokens is not None for result in later):
        tokens = sum(result.prompt_tokens or 0 for result in later)
        share = sum(result.cached_tokens or 0 for result in later) / tokens if tokens else None
    return Turns(_ttft_ms(first), _ttft_ms(later), share)


def _misses_alone(results: Sequence[Result], verdicts: Sequence[bool | None]) -> int:
    misses, busy_until = 0, -math.inf
    next_dues = [*(result.due for result in results[1:]), math.inf]
    for result, met, next_due in zip(results, verdicts, next_dues, strict=False):
        ended = math.inf if result.ended is None else result.ended
        misses += met is False and busy_until <= result.due and ended <= next_due
        busy_until = max(busy_until, ended)
    return misses


def _about_answers(results: Sequence[Result]) -> list[str]:
    errors = Counter(result.error for result in results if result.error is not None)
    warnings = [f"{count} failed: {message}" for message, count in errors.most_common(3)]
    if others := sum(count for _, count in errors.most_common()[3:]):
        warnings.append(f"{others} more failed, with other messages.")
    completed = [result for result in results if result.completed]
    counted = [(r, r.output_tokens) for r in completed if r.output_tokens is not None]
    if uncounted := len(completed) - len(counted):
        warnings.append(f"{uncounted} answers came without usage, so their tokens are not counted.")
    if short := sum(tokens < result.asked_tokens for result, tokens in counted):
        warnings.append(f"{short} answers were shorter than asked, which lightens the load.")
    events, tokens = sum(len(r.events) for r, _ in counted), sum(count for _, count in counted)
    if events < 0.9 * tokens:
        warnings.append(
            f"{tokens} tokens came in {events} events. Token gaps are between events, "
            "so compare servers by mean gap."
        )
    return warnings


def _about_generator(
    lateness: Distribution | None, lag: Distribution | None, cpu: float | None
) -> list[str]:
    signs = [
        f"{what} {delay.p99:.0f} ms late (p99)"
        for what, delay in (("it sent requests", lateness), ("its event loop ran", lag))
        if delay and delay.p99 > _MOST_DELAY_MS
    ]
    if cpu and cpu > _MOST_CPU_SHARE:
        signs.append(f"it used {cpu:.0%} of a core")
    return [f"The load generator may be the bottleneck: {', '.join(signs)}."] if signs else []
