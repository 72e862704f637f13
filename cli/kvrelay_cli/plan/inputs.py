"""Turns the flags of `kvrelay plan` into kinds of worker and a load."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import click

from kvrelay.runtime.errors import StartupError
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.trace import read_trace
from kvrelay_cli.bench.workload import Shape
from kvrelay_cli.plan.kinds import Kind, read_kinds
from kvrelay_cli.plan.measure import kinds_so_far
from kvrelay_cli.plan.settings import PlanSettings
from kvrelay_cli.plan.trial import MOST_REQUESTS, Load

PEAK_SECONDS = 300


def kinds_of(settings: PlanSettings) -> dict[str, Kind]:
    kinds = {} if settings.costs else kinds_so_far(settings)
    for path in settings.costs or ():
        for name, kind in read_kinds(path).items():
            if kinds.setdefault(name, kind) is not kind:
                raise StartupError(f"--costs has two kinds named {name}")
    priced = [name for name, kind in kinds.items() if kind.price]
    if priced and (others := [name for name in kinds if name not in priced]):
        raise StartupError(f"{priced[0]} has a price, but {others[0]} has none")
    for phase, is_known in (("prompts", "computes_prompts"), ("answers", "generates")):
        if not any(getattr(kind, is_known) for kind in kinds.values()):
            raise StartupError(
                f"no kind of worker has costs for {phase}: run `kvrelay plan measure`"
            )
    return kinds


def load_of(settings: PlanSettings, kinds: Mapping[str, Kind]) -> Load:
    """Its requests fit the longest context that some kind has for each role."""
    contexts = [(kind.capacity().max_context, name) for name, kind in kinds.items()]
    context, tightest = min(
        max(each for each in contexts if kinds[each[1]].computes_prompts),
        max(each for each in contexts if kinds[each[1]].generates),
    )
    if context < 2:
        raise StartupError(f"{tightest} has too few kv_blocks for any request")
    if settings.trace:
        return _from_trace(settings, Path(settings.trace), context)
    assert settings.rate and settings.prompt_tokens and settings.output_tokens  # noqa: PT018
    if (length := settings.prompt_tokens + settings.output_tokens) > context:
        raise StartupError(
            f"--prompt-tokens and --output-tokens make {length}, above the {context} of {tightest}"
        )
    lengths = settings.prompt_tokens, settings.output_tokens
    shapes = workload.poisson(MOST_REQUESTS, *lengths, settings.rate)
    if shared := settings.shared_tokens:
        shapes = [replace(each, block_ids=(0,), block_tokens=shared) for each in shapes]
    return Load(shapes, settings.rate, is_steady=True)


def able_to_hold(load: Load, kinds: Mapping[str, Kind]) -> dict[str, Kind]:
    shapes = (shape for each in (load, *load.peaks) for shape in each.shapes)
    longest, able = max(each.prompt_tokens + each.output_tokens for each in shapes), dict(kinds)
    for name, kind in kinds.items():
        if (context := kind.capacity().max_context) < longest:
            click.echo(f"{name} is left out: a request has {longest} tokens, above its {context}.")
            del able[name]
    return able


def _from_trace(settings: PlanSettings, path: Path, context: int) -> Load:
    given = workload.scaled(read_trace(path), length=settings.length_scale or 1)
    given = workload.at_rate(given, settings.rate) if settings.rate else given
    if not (rate := workload.mean_rate(given)):
        raise StartupError(f"all requests of --trace {path} arrive at once, so they have no rate")
    shapes = [workload.clipped(each, context) for each in given]
    if clipped := sum(a != b for a, b in zip(given, shapes, strict=True)):
        click.echo(
            f"{clipped} of {len(shapes)} requests are cut to the context of {context} tokens."
        )
    whole = Load(shapes, rate, is_steady=False)
    return whole if len(shapes) <= MOST_REQUESTS else _cut_down(whole)


def _cut_down(whole: Load) -> Load:
    """Prompts and answers weigh the same, over the whole trace."""
    shapes, count = whole.shapes, max(int(PEAK_SECONDS * whole.rate), MOST_REQUESTS)
    prompts = [each.prompt_tokens / whole.prompt_tokens for each in shapes]
    answers = [each.output_tokens / (whole.stream_tokens + 1) for each in shapes]
    peaks = [_heaviest(shapes, each, min(count, len(shapes))) for each in (prompts, answers)]
    part = _heaviest(shapes, map(operator.add, prompts, answers), MOST_REQUESTS)
    begins, span = part.shapes[0].due, part.shapes[-1].due - part.shapes[0].due
    click.echo(
        f"The trace's heaviest {MOST_REQUESTS} requests take {span:.0f} s, from {begins:.0f} s."
    )
    moved = [replace(each, due=each.due - begins) for each in part.shapes]
    return replace(part, shapes=moved, peaks=peaks)


def _heaviest(shapes: Sequence[Shape], weights: Iterable[float], count: int) -> Load:
    """So many requests in a row, with the most weight a second."""
    sums = list(accumulate(weights, initial=0))

    def seconds_a_weight(first: int) -> float:
        span = shapes[first + count - 1].due - shapes[first].due
        return span / (sums[first + count] - sums[first])

    first = min(range(len(shapes) - count + 1), key=seconds_a_weight)
    if not (rate := workload.mean_rate(part := shapes[first : first + count])):
        raise StartupError(f"{count} requests of --trace arrive at once, so they have no rate")
    return Load(part, rate, is_steady=False)
