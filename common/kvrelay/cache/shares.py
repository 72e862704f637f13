"""Which part of each block a rank holds, and what two ranks' parts have in common.

A worker's pool has one set of block ids. A whole block is [layer][head], and that is its form on
disk. A rank holds some heads of the layers of its own stage, in a smaller block with the same id.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from kvrelay.cache.specs import blocks_for


def overlap(a: range, b: range) -> range:
    return range(start := max(a.start, b.start), max(min(a.stop, b.stop), start))


def shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


class Run(NamedTuple):
    """Adjacent layers of a whole block that a rank holds."""

    layers: range
    at: int
    """The place of the first in the rank's own block."""
    slots: range = range(1)
    period: int = 1
    """It holds only these of every `period` slots, if stages share a layer of compressed caches."""

    def common(self, other: "Run") -> "Run":
        """The part of this that the other has too, which may be empty."""
        layers, period = overlap(self.layers, other.layers), max(self.period, other.period)
        slots = (each.slots if each.period > 1 else range(period) for each in (self, other))
        return Run(layers, self.at + layers.start - self.layers.start, overlap(*slots), period)

    @property
    def places(self) -> range:
        return range(self.at, self.at + len(self.layers))


class Share(NamedTuple):
    """What one rank holds. Two ranks of a worker have equal shares, or nothing in common."""

    heads: range
    depth: int
    """How many layers its own blocks have room for."""
    runs: tuple[tuple[Run, ...], ...]
    """Those of each cache group. The group after the last is the recurrent state."""
    floats: range = range(0)
    """Its part of each head's recurrent state. The first of these begins its first block."""

    @classmethod
    def whole(cls, heads: int, layers: int, groups: int = 1, state_floats: int = 0) -> "Share":
        return cls(range(heads), layers, ((Run(range(layers), 0),),) * groups, range(state_floats))

    def is_state(self, group: int) -> bool:
        return group == len(self.runs)

    def common_runs(self, other: "Share", group: int) -> Iterator[tuple[Run, Run]]:
        """Each run that both hold, as it lies here and as it lies in the other."""
        for ours, theirs in itertools.product(self.runs[group], other.runs[group]):
            if (here := ours.common(theirs)).layers and here.slots:
                yield here, theirs.common(ours)

    def common_size(self, other: "Share", group: int) -> Fraction:
        """In layers, or in floats, of one head."""
        heads = Fraction(len(overlap(self.heads, other.heads)))
        if self.is_state(group):
            return heads * len(overlap(self.floats, other.floats))
        runs = (run for run, _ in self.common_runs(other, group))
        return heads * sum(Fraction(len(r.layers) * len(r.slots), r.period) for r in runs)


class Cut(NamedTuple):
    """Some layers and heads of a rank's blocks, each counted from that rank's first."""

    layers: range
    heads: range


class Part(NamedTuple):
    """What a reader needs of one source's blocks in one group."""

    cut: Cut
    blocks: slice
    """Which of the blocks: all of them, or those with its part of a recurrent state."""
    share: Share
    """What a copy of just this holds."""


@functools.lru_cache(1 << 14)
def part_of(source: Share, reader: Share, group: int, layer_floats: int) -> Part | None:
    """`layer_floats` is how many floats fit in one head of one layer of the source's blocks."""
    if not source.common_size(reader, group):
        return None
    heads, layers = overlap(source.heads, reader.heads), range(source.depth)
    blocks, share = slice(None), source._replace(heads=heads)
    if source.is_state(group):
        each = source.depth * layer_floats
        wanted = shifted(overlap(source.floats, reader.floats), -source.floats.start)
        blocks = slice(wanted.start // each, blocks_for(wanted.stop, each))
        share = share._replace(floats=source.floats[blocks.start * each : blocks.stop * each])
    else:
        runs = [run for run, _ in source.common_runs(reader, group)]
        layers = range(min(run.at for run in runs), max(run.places.stop for run in runs))
        own = tuple(run._replace(at=run.at - layers.start) for run in runs)
        by_group = tuple(own * (each == group) for each in range(len(source.runs)))
        share = Share(heads, len(layers), by_group)
    return Part(Cut(layers, shifted(heads, -source.heads.start)), blocks, share)


def parts_between(
    sources: Sequence[Share], readers: Sequence[Share], group: int, layer_floats: int
) -> Iterator[tuple[int, Share, Part]]:
    """Each part with its source's index and its reader, in the order of a range's checksums."""
    for (index, source), reader in itertools.product(enumerate(sources), readers):
        if part := part_of(source, reader, group, layer_floats):
            yield index, reader, part


@functools.lru_cache(256)
def covers(sources: tuple[Share, ...], reader: Share) -> bool:
    """Whether between them they hold exactly one copy of all that the reader does."""
    return all(
        sum(source.common_size(reader, group) for source in sources)
        == reader.common_size(reader, group)
        for group in range(len(reader.runs) + 1)
    )


class Placement(NamedTuple):
    """Where blocks from elsewhere go. A recurrent state needs only the first two fields."""

    group: int
    blocks: Sequence[int]
    positions: range = range(0)
    """Those to fill, counted from the start of the first of `blocks`."""
    origin: int = 0
    """The position, counted likewise, of the first token that arrives."""

    def of_tokens(self, arriving: range, block_size: int) -> "Placement":
        """For only these of the tokens that arrive, with only the blocks that they go to."""
        origin = self.origin + arriving.start
        positions = overlap(self.positions, range(origin, origin + len(arriving)))
        first = positions.start // block_size
        blocks = self.blocks[first : blocks_for(positions.stop, block_size)] if positions else []
        base = first * block_size
        return Placement(self.group, blocks, shifted(positions, -base), origin - base)
