"""One sequence's blocks in every cache group."""

import itertools
from collections.abc import Iterable, Sequence

from kvrelay.cache.keys import group_key
from kvrelay.cache.manager import NO_SLOT, CacheManager, TableUpdate
from kvrelay.cache.specs import CacheSpec, blocks_for
from kvrelay.cache.states import States

HOLE = -1
BRANCH_SLACK = 64  # A chat's next turn often differs in the last few tokens of this turn's prompt.
WINDOWS_PER_INTERVAL = 8  # In a long sequence, one window in so many is worth keeping.

Ranges = Sequence[range]
"""A range of block indices for each group."""


class BlockTable:
    """Entry i of a group holds positions from i * block_size, or is a HOLE if it holds none."""

    def __init__(self, cache: CacheManager, branch_points: set[int] | None = None) -> None:
        self._cache, self._specs = cache, cache.capacity.groups
        self._size = cache.capacity.block_size
        self.groups: list[list[int]] = [[] for _ in self._specs]
        self.slot = NO_SLOT
        self.retention = 0
        """For how many ticks the blocks that it releases are evicted after others."""
        self.room = 0
        """The position up to which it has blocks, and so can be computed."""
        self.first_released = [0] * len(self._specs)
        """For each group, the next index that `slide` may release."""
        self.first_whole = [0] * len(self._specs)
        """For each group, blocks before this may have been received only in part."""
        self.branch_points = set() if branch_points is None else branch_points
        """Positions from which a later request is likely to go on differently."""
        has_state = cache.capacity.state_blocks
        self.states = States(cache, self, self.branch_points) if has_state else None

    def table_updates(self) -> list[TableUpdate]:
        of_kv = [(self.slot, group, 0, blocks[:]) for group, blocks in enumerate(self.groups)]
        return [*of_kv, *(self.states.table_updates() if self.states else ())]

    def to_transfer(self, tokens: int) -> list[list[int]]:
        """Each group's entries, and last the blocks of any recurrent state after so many tokens."""
        of_state = [self.states.blocks_at(tokens)] if self.states else []
        return [blocks[:] for blocks in (*self.groups, *of_state)]

    def first_needed(self, position: int) -> list[int]:
        """For each group, the first block that the token at this position reads."""
        return [spec.first_needed(position) // self._size for spec in self._specs]

    def tail(self, length: int) -> list[range]:
        """The blocks that a sequence of this length needs in order to go on."""
        return [range(first, blocks_for(length, self._size)) for first in self.first_needed(length)]

    def next_blocks(self, position: int, length: int) -> list[range]:
        """The blocks that are to be written next, on the way from `position` to `length`."""
        size, end = self._size, blocks_for(length, self._size)
        return [
            range(position // size, min(spec.first_needed(position) // size + span, end))
            for spec, span in self._cache.spans
        ]

    def holes(self, ranges: Ranges) -> list[tuple[int, int]]:
        """The group and index of each of these entries that has no block."""
        return [
            (group, index)
            for group, blocks in enumerate(self.groups)
            for index in ranges[group]
            if index >= len(blocks) or blocks[index] == HOLE
        ]

    def allocate(self, ranges: Ranges, spare: int) -> bool:
        """Fills the holes, unless that takes more than `spare` blocks."""
        if (holes := self.holes(ranges)) and len(holes) > spare:
            return False
        for group, index in holes:
            blocks = self.groups[group]
            blocks += [HOLE] * (index + 1 - len(blocks))
            blocks[index] = self._cache.allocate(group)
            if self.slot != NO_SLOT:
                self._cache.table_updates.append((self.slot, group, index, [blocks[index]]))
        return True

    def grow(self, position: int, length: int, spare: int) -> bool:
        """Allocates what `next_blocks` names, and a live state, unless that takes over `spare`."""
        ranges, for_state = self.next_blocks(position, length), self._state_lacking
        if (for_state and for_state > spare) or not self.allocate(ranges, spare - for_state):
            return False
        if self.states:
            self.states.allocate()
        end = min([each.stop for each in ranges], default=blocks_for(length, self._size))
        self.room = max(end * self._size, self.room)
        return True

    def lacking(self, position: int, length: int) -> int:
        """How many blocks `grow` would take."""
        return len(self.holes(self.next_blocks(position, length))) + self._state_lacking

    @property
    def _state_lacking(self) -> int:
        return self.states.lacking if self.states else 0

    def adopt(self, firsts: Sequence[int], blocks: Iterable[Iterable[int]]) -> None:
        """Makes an empty table a holder of others' blocks, each group's from its first index on."""
        for group, (first, shared) in enumerate(zip(firsts, blocks, strict=True)):
            self.groups[group] = [HOLE] * first + self._cache.pool.share(shared)
        self.first_released = list(firsts)

    def fork(self, ranges: Ranges, *, takes_over: bool = True) -> "BlockTable":
        """Another table that shares these blocks, and our `first_whole` and `branch_points`.

        It goes on from a prompt's recurrent state, in place if it `takes_over`.
        """
        forked = BlockTable(self._cache, self.branch_points)
        parts = zip(self.groups, ranges, strict=True)
        forked.adopt([r.start for r in ranges], (blocks[r.start : r.stop] for blocks, r in parts))
        forked.first_whole, forked.retention = self.first_whole, self.retention
        if forked.states and self.states:
            forked.states.continue_from(self.states, takes_over=takes_over)
        return forked

    def add_to_cache(self, first: int, keys: Sequence[bytes]) -> None:
        """The blocks from index `first` on are now full, and have these keys."""
        if self.states:
            self.states.keys[first : first + len(keys)] = keys
        cache_block = self._cache.pool.cache
        for group, blocks in enumerate(self.groups):
            for index in range(max(first, self.first_whole[group]), first + len(keys)):
                if blocks[index] != HOLE:
                    cache_block(blocks[index], group_key(keys[index - first], group))

    def slide(self, position: int) -> None:
        """Releases the blocks that no token from this position on reads."""
        if self.states:
            self.states.slide(position)
        for group, spec in enumerate(self._specs):
            blocks, first = self.groups[group], spec.first_needed(position) // self._size
            for index in range(self.first_released[group], first):
                if (block := blocks[index]) != HOLE:
                    if not self._is_worth_keeping(spec, index):
                        self._cache.pool.evict_first(block)
                    self._cache.release([block], self.retention)
                    blocks[index] = HOLE
                self.first_released[group] = index + 1

    def _held(self, first: int) -> list[int]:
        """Its blocks from an index on, in order of position."""
        by_position = itertools.zip_longest(*(each[first:] for each in self.groups), fillvalue=HOLE)
        return [block for block in itertools.chain.from_iterable(by_position) if block != HOLE]

    def truncate(self, count: int = 0) -> None:
        """Releases all but the first `count` entries of each group, and the slot.

        Of recurrent states it keeps, unless `count` is 0, only the one that an answer replays from.
        """
        if self.states:
            self.states.release(for_replay=bool(count))
            self.room = 0
        self._cache.release(self._held(count), self.retention)
        self._cache.free_slot(self)
        self.groups = [blocks[:count] for blocks in self.groups]
        self.first_released = [min(first, count) for first in self.first_released]
        self.room = min(self.room, count * self._size)

    def _is_worth_keeping(self, spec: CacheSpec, index: int) -> bool:
        """Whether a prefix hit at a branch point, or at a regular interval, needs the block."""
        start, interval = index * self._size, WINDOWS_PER_INTERVAL * spec.window
        return any(
            spec.first_needed(point - BRANCH_SLACK) - self._size < start < point
            for point in (*self.branch_points, start - start % interval + interval)
        )
