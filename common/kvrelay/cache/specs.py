"""What each layer keeps in the cache, and how layers form groups that share one pool of blocks.

Everything that moves or keeps blocks asks a group's spec which of them a position needs, and never
which kind of layer wrote them. Recurrent state has no positions, so it is one more group with rules
of its own, which are in states.py.
"""

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MOST_PADDING = 1 / 8  # The share of unused layers that is accepted for the sake of fewer groups.


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


@dataclass(frozen=True, order=True)
class CacheSpec:
    """Keys and values, of every position or of a sliding window."""

    window: int = 0
    """If not 0, a token attends to only this many positions, its own among them."""

    def first_needed(self, position: int) -> int:
        """The earliest position that the token at `position`, or any later one, reads."""
        return max(position - self.window + 1, 0) if self.window else 0

    def most_needed(self, length: int, chunk_tokens: int) -> int:
        """The most positions that one step reads or writes, in a sequence of this length."""
        return min(self.window + chunk_tokens, length) if self.window else length


FULL = CacheSpec()


class CacheGroups(NamedTuple):
    """A block holds some tokens of one group's layers, and has the same size in every group."""

    specs: tuple[CacheSpec, ...]
    layers_per_block: int
    places: list[tuple[int, int]]
    """For each layer of the model: its group, and its index within that group's blocks."""


def group_layers(layers: Sequence[CacheSpec], spans: Sequence[int] = ()) -> CacheGroups:
    """Layers with equal specs are cut into groups of one size, so any block can serve any group.

    `spans` says how many of a block's layers each takes, if not one. Full attention comes first,
    so a model that has nothing else is a single group 0. Layers are dealt to their spec's groups in
    turn, so that a pipeline stage has about as many layers of each group.
    """
    spans = spans or [1] * len(layers)
    totals = Counter[CacheSpec]()
    for spec, span in zip(layers, spans, strict=True):
        totals[spec] += span

    def dealt(spec: CacheSpec, groups: int) -> tuple[dict[int, tuple[int, int]], int]:
        """Each layer's place among so many groups, and the size of the fullest."""
        places, used = {}, [0] * groups
        for number in (n for n, each in enumerate(layers) if each == spec):
            group = used.index(min(used))
            places[number], used[group] = (group, used[group]), used[group] + spans[number]
        return places, max(used)

    def grouped(size: int) -> CacheGroups:
        specs, places = list[CacheSpec](), [(0, 0)] * len(layers)
        for spec, total in sorted(totals.items()):
            count = next(n for n in itertools.count(-(-total // size)) if dealt(spec, n)[1] <= size)
            for number, (group, index) in dealt(spec, count)[0].items():
                places[number] = len(specs) + group, index
            specs += [spec] * count
        return CacheGroups(tuple(specs), size, places)

    def cost(groups: CacheGroups) -> tuple[float, int, int]:
        unused = len(groups.specs) * groups.layers_per_block - sum(spans)
        return max(unused, MOST_PADDING * sum(spans)), len(groups.specs), unused

    widest, fewest = max(spans, default=1), min(totals.values(), default=1)
    return min(map(grouped, range(fewest + widest - 1, widest - 1, -1)), key=cost)


@dataclass(frozen=True)
class Capacity:
    """The size of a worker's pool and of its steps."""

    blocks: int
    block_size: int
    max_context: int
    max_sequences: int
    chunk_tokens: int
    groups: tuple[CacheSpec, ...] = (FULL,)
    state_blocks: int = 0
    """How many blocks one recurrent state takes, if the model has any."""

    @property
    def tokens(self) -> int:
        """How many tokens of every layer's KV fit beside one request's state."""
        blocks = self.blocks - self.least_state_blocks()
        return blocks // max(len(self.groups), 1) * self.block_size

    def least_state_blocks(self, choices: int = 1) -> int:
        """A live state and the snapshot that it starts from. Choices also keep the prompt's."""
        return self.state_blocks * (2 if choices == 1 else 3)

    def step_blocks(self, spec: CacheSpec, length: int) -> int:
        """How many consecutive blocks one step can touch, however it is aligned to them."""
        return blocks_for(spec.most_needed(length, self.chunk_tokens), self.block_size) + 1

    def blocks_needed(self, length: int, choices: int = 1) -> int:
        """The most that a request holds when its prompt and answer have this many tokens.

        A sliding window holds the blocks of its current step, and also those at the prompt's end,
        which the answer starts from. Choices that outgrow the pool take turns, and each that waits
        keeps one block of its own in each group.
        """
        every = blocks_for(length, self.block_size)
        return self.least_state_blocks(choices) + sum(
            min(every, 2 * self.step_blocks(spec, length)) + choices - 1 for spec in self.groups
        )

    def answer_blocks(self, prompt: int, length: int) -> int:
        """The most that one choice holds beyond the prompt's blocks, once it has this length."""
        own = blocks_for(length, self.block_size) - blocks_for(prompt, self.block_size)
        of_kv = sum(min(own, self.step_blocks(spec, length)) for spec in self.groups)
        return of_kv + self.state_blocks

    @functools.lru_cache(4096)  # noqa: B019 (a capacity is a small value)
    def longest_request(self, choices: int = 1) -> int:
        """The most tokens in a prompt plus one answer, for a request alone in the pool."""
        lengths = range(1, self.max_context + 1)
        return bisect.bisect(lengths, self.blocks, key=lambda n: self.blocks_needed(n, choices))
