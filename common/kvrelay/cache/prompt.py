"""A prompt's blocks while their KV is found in the cache, fetched or computed."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence

from kvrelay.cache.keys import Chain, MediaKeys, group_key, snapshot_keys
from kvrelay.cache.manager import CacheManager
from kvrelay.cache.specs import blocks_for
from kvrelay.cache.table import BlockTable


class PromptBlocks:
    """A hit of n blocks means that every group has what a step at position n * block_size reads,
    and that any recurrent state has a snapshot there.

    From admission on it holds the blocks for the end of the prompt, which is what an answer or
    another worker needs. In a window, blocks before those are held only while they are computed.
    """

    def __init__(
        self,
        cache: CacheManager,
        tokens: Sequence[int],
        root: bytes,
        reusable: int,
        computes_from: int,
        media: MediaKeys = (),
    ) -> None:
        """Only the first `reusable` tokens may get their KV without being computed."""
        self._cache, self._size = cache, cache.capacity.block_size
        self._computes_from = computes_from
        self.length, self.reusable = len(tokens), reusable
        self.chain = Chain(root, self._size, media)
        self.keys = self.chain.extend(tokens) if root else []
        self.table = BlockTable(cache)
        if states := self.table.states:
            states.keys, states.prompt_length = self.keys, self.length
            states.takes_snapshots = bool(root)
            reusable = min(reusable, self.length - 1)  # The state at its end is never in the cache.
        self.depth = min(reusable // self._size, len(self.keys))
        """How many blocks a hit can have."""
        self.computed = 0
        """The tokens before this position have their KV, or lie behind every window."""

    @property
    def lacking(self) -> range:
        """The positions whose KV may be fetched instead of computed."""
        return range(self.computed, self.reusable)

    def find(self) -> int:
        """The longest hit in the pool, in blocks."""
        return self._longest_hit(
            self._cache.pool.cached.__contains__, self.depth, self._computes_from
        )

    def common_tokens(self, other: "PromptBlocks") -> int:
        """The length of their common prefix, in whole blocks that this prompt could reuse."""
        indices = range(min(self.depth, len(other.keys)))
        return self._size * bisect.bisect(
            indices, False, key=lambda i: self.keys[i] != other.keys[i]
        )

    def admit(self, hit: int, spare: int) -> bool:
        """Takes the hit's blocks and allocates the others, unless that uses more than `spare`."""
        table, pool = self.table, self._cache.pool
        position = self._next_position(hit, self._computes_from)
        firsts, found = self._cached_blocks(hit, position)
        ahead = [
            range(max(first, hit), each.stop)
            for first, each in zip(firsts, table.next_blocks(position, self.length), strict=True)
        ]
        tail = table.tail(self.length)
        tail = [range(max(a.stop, b.start), b.stop) for a, b in zip(ahead, tail, strict=True)]
        snapshot = self._cached_snapshot(hit, self._computes_from)
        new = sum(map(len, (*ahead, *tail))) + self._cache.capacity.state_blocks
        if sum(map(pool.idle_among, (*found, snapshot))) + new > spare:
            return False
        table.branch_points |= {hit * self._size, *self._branch_points()}
        table.adopt(firsts, found)
        if table.states and snapshot:
            table.states.adopt(hit * self._size, snapshot)
        table.allocate(ahead, spare)
        table.allocate(tail, spare)
        table.grow(position, self.length, spare)
        self.computed = hit * self._size
        return True

    def advance(self, tokens: int) -> None:
        """The KV of the first `tokens` is here, as far as it is needed."""
        first = self.computed // self._size
        self.table.add_to_cache(first, self.keys[first : tokens // self._size])
        self.table.slide(tokens)
        self.computed = tokens

    def receive(self, tokens: int) -> None:
        """Like `advance`, for KV that was found or fetched."""
        self.table.slide(tokens)  # First, since the blocks that it skips were never filled.
        self.advance(tokens)

    def reserve(self, tokens: int) -> bool:
        """Allocates the blocks into which to fetch the first `tokens`, if enough are free."""
        ranges = self.table.tail(max(tokens, self._computes_from))
        states = self.table.states if not self._computes_from else None
        return self.table.allocate(ranges, self._cache.pool.free) and (
            not states or states.reserve(tokens)
        )

    def note_transfer(self, tokens: int) -> None:
        """A transfer brings nothing from before a window, so its first block may be incomplete."""
        for group, spec in enumerate(self._cache.capacity.groups):
            if (first := spec.first_needed(tokens)) > self.computed:
                self.table.first_whole[group] = blocks_for(first, self._size)

    def loadable(self, holds: Callable[[bytes], bool]) -> dict[bytes, int]:
        """The keys and blocks to load from a lower tier, in order, for the longest hit there."""
        start, hit = self.computed // self._size, self.hit_with(holds)
        if hit <= start or not self.reserve(hit * self._size):
            return {}
        firsts = self.table.first_needed(self._next_position(hit, self._computes_from))
        found = {
            group_key(self.keys[index], group): blocks[index]
            for index in range(start, hit)
            for group, blocks in enumerate(self.table.groups)
            if index >= firsts[group]
        }
        if (states := self.table.states) and not self._computes_from:
            found.update(
                zip(self._snapshot_keys(hit), states.blocks_at(hit * self._size), strict=True)
            )
        return found

    def hit_with(self, has: Callable[[bytes], bool]) -> int:
        """The longest hit from the blocks that it holds, together with those that `has` accepts."""
        return self._longest_hit(has, self.depth, self._computes_from, self.computed // self._size)

    def lendable(self) -> int:
        """The longest prefix in the pool from which another worker could go on computing."""
        has = self._cache.pool.cached.__contains__
        return self._size * self._longest_hit(has, min(self.computed // self._size, self.depth), 0)

    def share_prefix(self, tokens: int) -> BlockTable:
        """A table that holds the blocks of a `lendable` prefix."""
        hit, table = tokens // self._size, BlockTable(self._cache)
        table.adopt(*self._cached_blocks(hit, self._next_position(hit, 0)))
        if table.states:
            table.states.adopt(tokens, self._cached_snapshot(hit, 0))
        return table

    def _branch_points(self) -> list[int]:
        """Its end, and where an earlier prompt parted from it, as the first group's blocks show."""
        parted, cache = _run_length(self._cache.pool.cached.__contains__, self.keys), self._cache
        if not self.table.states or self._computes_from:
            return [parted * self._size, self.length]
        parted = max(parted, cache.seen.add(self.keys))
        return [parted * self._size, self.length, *cache.snapshots.of_prompt(self.length)]

    def _cached_snapshot(self, hit: int, computes_from: int) -> list[int]:
        """The blocks of the state that a hit goes on from. A prompt that is pulled needs none."""
        keys = self._snapshot_keys(hit) if hit and self.table.states and not computes_from else ()
        return list(map(self._cache.pool.cached.__getitem__, keys))

    def _snapshot_keys(self, hit: int) -> Iterable[bytes]:
        return snapshot_keys(self.keys, hit, self._cache.capacity.state_blocks)

    def _next_position(self, hit: int, computes_from: int) -> int:
        """The first that is computed after a hit. The last token always is, for its logits."""
        return max(min(hit * self._size, self.length - 1), computes_from)

    def _cached_blocks(self, hit: int, position: int) -> tuple[list[int], list[list[int]]]:
        firsts, block_of = self.table.first_needed(position), self._cache.pool.cached.__getitem__
        return firsts, [list(map(block_of, self._keys_of(g, i, hit))) for g, i in enumerate(firsts)]

    def _longest_hit(
        self, has: Callable[[bytes], bool], hit: int, computes_from: int, held: int = 0
    ) -> int:
        """Lowers `hit` until no group lacks a block. Those before `held` need no checking.

        A lower hit moves a window back, so the groups are checked in turn until none objects.
        """
        checked, settled = [hit] * len(self.table.groups), False
        needs_state = self.table.states and not computes_from
        while not settled:
            settled = True
            for group, first in enumerate(
                self.table.first_needed(self._next_position(hit, computes_from))
            ):
                first, stop = max(first, held), min(checked[group], hit)
                if first < stop:
                    checked[group] = first
                    if (end := first + _run_length(has, self._keys_of(group, first, stop))) < stop:
                        hit, settled = end, False
            while needs_state and hit > held and not all(map(has, self._snapshot_keys(hit))):
                hit, settled = hit - 1, False
        return hit

    def _keys_of(self, group: int, first: int, stop: int) -> Iterable[bytes]:
        keys = self.keys[first:stop]
        return map(group_key, keys, itertools.repeat(group)) if group else keys


def _run_length(has: Callable[[bytes], bool], keys: Iterable[bytes]) -> int:
    return len(list(itertools.takewhile(has, keys)))
