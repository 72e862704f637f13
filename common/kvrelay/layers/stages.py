"""Divides a decoder's blocks among pipeline stages, and says what each stage holds."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kvrelay.cache.shares import Run
from kvrelay.layers.blocks import residuals_of
from kvrelay.layers.decoder import Decoder, with_parts
from kvrelay.layers.layer import CachePlaces, ModelPart, ResidualLayer
from kvrelay.layers.weights import Linear, NormWeights, WeightSpec
from kvrelay.runtime.errors import StartupError


class Stage(NamedTuple):
    blocks: range
    is_last: bool
    weights: Mapping[WeightSpec, str]
    """As in `Decoder`."""
    places: CachePlaces
    """Within its own share of the pool."""
    runs: tuple[tuple[Run, ...], ...]
    floats: range
    """These two are as in `Share`."""


def stages_of(decoder: Decoder, count: int) -> list[Stage]:
    return [_stage(decoder, blocks) for blocks in _divide(decoder, count)]


def _divide(decoder: Decoder, count: int) -> list[range]:
    """As evenly by weights as it can, since memory is what a pipeline is for."""
    sizes = [_size(block.weights) for block in decoder.blocks]
    sizes[0] += _size([decoder.embeddings, *_weights_of(decoder.before)])
    sizes[-1] += _size([decoder.head, *_weights_of(decoder.after)])
    if drafter := decoder.drafter:
        own = *drafter.weights, *_weights_of(residuals_of(drafter.blocks))
        sizes[-1] += _size([*own, *[decoder.embeddings] * (not decoder.tied)])
    cuts, totals = _allowed_cuts(decoder), [0, *itertools.accumulate(sizes)]
    if count > len(cuts) + 1:
        shared = "" if len(cuts) + 1 == len(sizes) else ", some of which share their KV,"
        raise StartupError(
            f"--pipeline-parallel is {count}, but the model's {len(sizes)} layers{shared} "
            f"allow at most {len(cuts) + 1}"
        )

    @functools.cache
    def best(start: int, stages: int) -> tuple[float, tuple[int, ...]]:
        """The least sum of squared sizes from this block on, and where those stages end."""
        if stages == 1:
            return (totals[-1] - totals[start]) ** 2, (len(sizes),)
        options = ((end, *best(end, stages - 1)) for end in cuts if end > start)
        return min(
            (
                ((totals[end] - totals[start]) ** 2 + cost, (end, *rest))
                for end, cost, rest in options
            ),
            default=(float("inf"), ()),
        )

    return list(itertools.starmap(range, itertools.pairwise((0, *best(0, count)[1]))))


def _allowed_cuts(decoder: Decoder) -> list[int]:
    """The blocks, but the first, that a stage may begin with."""
    numbers = {r.layer: n for n, block in enumerate(decoder.blocks) for r in block.residuals}
    bound = {
        cut
        for layer, number in numbers.items()
        if layer.reads_cache_of
        for cut in range(numbers[layer.reads_cache_of] + 1, number + 1)
    }
    return [cut for cut in range(1, len(decoder.blocks)) if cut not in bound]


def _stage(decoder: Decoder, blocks: range) -> Stage:
    is_last, whole = blocks.stop == len(decoder.blocks), decoder.places
    residuals = decoder.before * (not blocks.start) + residuals_of(
        decoder.blocks[blocks.start : blocks.stop]
    )
    weights: list[WeightSpec | None] = [decoder.positions] * (not blocks.start or is_last)
    # A block may use a norm of the layer before the blocks.
    weights += [each for each in _weights_of(decoder.before) if isinstance(each, NormWeights)]
    layers: list[ModelPart] = []
    if is_last:
        residuals, weights = residuals + decoder.after, [*weights, decoder.final_norm]
    if is_last and (drafter := decoder.drafter):
        residuals, weights = residuals + residuals_of(drafter.blocks), [*weights, *drafter.weights]
        layers = [drafter]
    layers = [*(each.layer for each in residuals), *layers]
    parts = list(dict.fromkeys(each for layer in layers for each in with_parts(layer)))
    own = {*weights, *_weights_of(residuals)}

    first_float = whole.states[
        next(each for each in parts if each.state_floats or each is parts[-1])
    ]
    floats = range(first_float, first_float + sum(each.state_floats for each in parts))
    kv, runs = {}, [list[Run]() for _ in decoder.cache_groups.specs]
    for part in sorted((each for each in parts if each in whole.kv), key=whole.kv.__getitem__):
        place, of_group = whole.kv[part], runs[whole.kv[part].group]
        at = of_group[-1].places.stop if of_group else 0
        kv[part] = place._replace(index=at)
        run = Run(range(place.index, place.index + place.span), at, *_slots(decoder, parts, part))
        _extend(of_group, run)
    states = {each: whole.states[each] - floats.start for each in parts}
    return Stage(
        blocks,
        is_last,
        {spec: prefix for spec, prefix in decoder.weights.items() if spec in own},
        CachePlaces(kv, states, whole.last if is_last and whole.last in layers else None),
        tuple(map(tuple, runs)),
        floats,
    )


def _slots(decoder: Decoder, parts: Sequence[ModelPart], shared: ModelPart) -> tuple[range, int]:
    """Which of every few slots a stage with these parts fills. Lane i is i slots from the end."""

    def lanes(among: Iterable[ModelPart]) -> list[int]:
        return [each.lane for each in among if each.lane is not None and each.parts[0] is shared]

    own, every, period = lanes(parts), lanes(decoder.places.states), shared.block_multiple
    if len(own) == len(every):
        return range(1), 1
    unused_too = max(own) == max(every)
    return range(0 if unused_too else period - 1 - max(own), period - min(own)), period


def _extend(runs: list[Run], run: Run) -> None:
    last = runs[-1] if runs else None
    if last and last.period == run.period == 1 and last.layers.stop == run.layers.start:
        runs[-1] = last._replace(layers=range(last.layers.start, run.layers.stop))
    else:
        runs.append(run)


def _weights_of(residuals: Iterable[ResidualLayer]) -> list[WeightSpec]:
    return [each for residual in residuals for each in residual.weights]


def _size(weights: Iterable[WeightSpec]) -> int:
    return sum(each.size for each in weights if isinstance(each, Linear))
