"""Turns the flags of `kvrelay plan` into kinds of worker and a load."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import click

from kvrelay.runtime.errors import StartupError
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.trace import read_trace
from kvrelay_cli.plan.kinds import Kind, read_kinds
from kvrelay_cli.plan.measure import kinds_so_far
from kvrelay_cli.plan.settings import PlanSettings
from kvrelay_cli.plan.trial import MOST_REQUESTS, Load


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
    context, tightest = min((kind.capacity().max_context, name) for name, kind in kinds.items())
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


def _from_trace(settings: PlanSettings, path: Path, context: int) -> Load:
    shapes = workload.scaled(read_trace(path), length=settings.length_scale or 1)
    shapes = workload.at_rate(shapes, settings.rate) if settings.rate else shapes
    if len(shapes) > MOST_REQUESTS:
        spans = (
            last.due - each.due
            for each, last in zip(shapes, shapes[MOST_REQUESTS - 1 :], strict=False)
        )
        span, first = min((span, index) for index, span in enumerate(spans))
        shapes, begins = shapes[first : first + MOST_REQUESTS], shapes[first].due
        click.echo(
            f"The trace's busiest {MOST_REQUESTS} requests take {span:.0f} s, from {begins:.0f} s."
        )
        shapes = [replace(each, due=each.due - begins) for each in shapes]
    if not (rate := workload.mean_rate(shapes)):
        raise StartupError(f"all requests of --trace {path} arrive at once, so they have no rate")
    fitted = [workload.clipped(each, context) for each in shapes]
    if clipped := sum(a != b for a, b in zip(shapes, fitted, strict=True)):
        click.echo(
            f"{clipped} of {len(shapes)} requests are cut to the context of {context} tokens."
        )
    return Load(fitted, rate, is_steady=False)
