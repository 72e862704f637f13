"""One sequence's recurrent states, each of which takes `state_blocks` blocks of the pool.

The live state is updated in place, step after step. A state can also be pinned to a position: the
step that reaches that position stores it there, and a step that starts there reads it from there.
Pins serve every purpose that needs an earlier state, and none of them copies one: a snapshot for
the prefix cache, a hit, the prompt that several choices start from, and each token of a draft.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvrelay.cache.keys import snapshot_keys
from kvrelay.cache.manager import NO_SLOT, CacheManager, Slotted, TableUpdate
from kvrelay_kernels.cells import NO_CELL, STATE_CELLS

LIVE = 0
RECENT_SNAPSHOTS = 2  # The last may be too near an answer's end to be of use.


class StepCells(NamedTuple):
    source: int
    """The cell that holds the state before the step."""
    targets: dict[int, int]
    """Positions, and the cells in which to store the state that is reached at each."""


class States:
    def __init__(self, cache: CacheManager, table: Slotted, branch_points: set[int]) -> None:
        self._cache, self._table, self._pool = cache, table, cache.pool
        self._count, self._size = cache.capacity.state_blocks, cache.capacity.block_size
        self._branch_points = branch_points
        self.keys: list[bytes] = []
        """Of its full blocks of tokens. Only a position that these cover can have a snapshot."""
        self.takes_snapshots = False
        self.prompt_length = 0
        self._cells: dict[int, list[int]] = {}
        """Each state's blocks, by its cell in the sequence's block table."""
        self._pinned: dict[int, int] = {}
        """Positions and their cells."""
        self._shared: set[int] = set()
        """Cells that others may read, and that so are never written again."""
        self._spare: list[int] = []
        self._fetching: tuple[int, int] | None = None
        """A position, and the cell into which its state is being fetched."""
        self._position = 0
        """Where `slide` last saw the sequence."""
        self._kept_for_replay: int | None = None
        self._snapshots: set[int] = set()
        """The positions of all that it has taken from the prefix cache, or added."""

    @property
    def lacking(self) -> int:
        """How many blocks it needs before it can be computed."""
        return 0 if LIVE in self._cells else self._count

    def allocate(self) -> None:
        if self.lacking:
            self._set(LIVE, self._cache.allocate_state())

    def adopt(self, position: int, blocks: Sequence[int]) -> None:
        """Makes it go on from a state that others hold too."""
        self._set(cell := self._unused_cell(), self._pool.share(blocks))
        self._pinned[position], self._position = cell, position
        self._shared.add(cell)
        self._snapshots.add(position)
        self._cache.reclaimable[self] = None

    def continue_from(self, prompt: "States", *, takes_over: bool) -> None:
        """For an answer. Unless it takes over the prompt's state, it keeps that to replay from."""
        self.keys, self.prompt_length = prompt.keys[:], prompt.prompt_length
        self._position, self._snapshots = prompt.prompt_length, prompt._snapshots
        if takes_over:
            self._set(LIVE, self._pool.share(prompt._cells[LIVE]))
        else:
            self.adopt(prompt.prompt_length, prompt._cells[LIVE])
            self._kept_for_replay = prompt.prompt_length

    def hold_last_snapshot(self, prompt: "States") -> None:
        """For an answer whose prompt has just been computed."""
        position = self._position
        for last in prompt._for_next_turn() if self.takes_snapshots else ():
            self.adopt(last, prompt.blocks_at(last))
        self._position = position

    def blocks_at(self, position: int) -> list[int]:
        """Those that hold, or are to receive, the state at the position."""
        if self._fetching and self._fetching[0] == position:
            return self._cells[self._fetching[1]]
        return self._cells[self._pinned.get(position, LIVE)]

    def reserve(self, position: int) -> bool:
        """Makes room for a state from elsewhere. It counts once `slide` reaches its position."""
        self._stop_fetching()
        if (cell := self._take_cell()) is not None:
            self._fetching = position, cell
        return cell is not None

    def pin(self, position: int) -> bool:
        """Has the step that reaches the position keep its state, if there is room for that."""
        if position not in self._pinned and (cell := self._take_cell()) is not None:
            self._pinned[position] = cell
        return position in self._pinned

    def unpin_after(self, position: int) -> None:
        """For the states after a draft's rejected tokens."""
        for later in [each for each in self._pinned if each > position]:
            self._unpin(later)

    def latest_pin(self, position: int) -> int:
        """The last position up to this one that it can go on from, if it never uses `LIVE`."""
        return max((each for each in self._pinned if each <= position), default=0)

    def plan(self, start: int, end: int) -> StepCells:
        """For a step that computes these positions. It pins any snapshots that are due in them."""
        if self._fetching:
            self._stop_fetching()
        if start // self._size < end // self._size and self.takes_snapshots:
            self._pin_snapshots(start, end)
        pinned = self._pinned
        targets = {end: LIVE} | {at: cell for at, cell in pinned.items() if start < at <= end}
        return StepCells(pinned.get(start, LIVE if start else NO_CELL), targets)

    def slide(self, position: int) -> None:
        """The sequence is at this position. Caches its snapshots, and unpins what it has left."""
        if self._fetching and self._fetching[0] == position:
            (_, self._pinned[position]), self._fetching = self._fetching, None
            self._branch_points.add(position)
        self._position = position
        kept = {position, self._kept_for_replay, *self._for_next_turn()}
        for passed in [each for each in self._pinned if each <= position]:
            if self._is_lasting(passed):
                self._add_to_cache(passed)
            if passed not in kept:
                self._unpin(passed)

    def reclaim(self) -> bool:
        """Gives back the blocks that it can do without. Returns whether there were any."""
        held = len(self._cells)
        for position in self._for_next_turn():
            if position < self._position:
                self._add_to_cache(position)
                self._unpin(position)
        self._free_spares()
        return len(self._cells) < held

    def release(self, *, for_replay: bool = False) -> None:
        """An answer's recent snapshots now enter the cache, unless it is only being parked."""
        for position in () if for_replay else self._recent():
            self._add_to_cache(position)
        kept = {at: cell for at, cell in self._pinned.items() if at == self._kept_for_replay}
        self._pinned = kept if for_replay else {}
        for cell in self._cells.keys() - self._pinned.values():
            self._free(cell)
        self._spare, self._fetching, self._position = [], None, self.prompt_length
        self._cache.reclaimable.pop(self, None)

    def table_updates(self) -> Iterator[TableUpdate]:
        return map(self._table_update, self._cells)

    def keys_used(self) -> Iterator[bytes]:
        """Of every snapshot that it has taken from the prefix cache, or added."""
        for position in self._snapshots:
            if self._has_key(position):
                yield from snapshot_keys(self.keys, position // self._size, self._count)

    def _pin_snapshots(self, start: int, end: int) -> None:
        ends = range(start - start % self._size + self._size, end + 1, self._size)
        # A prompt's own end is left to the live state, which a lease or an answer holds already.
        lasting = [at for at in ends if at != self.prompt_length and self._is_lasting(at)]
        for position in sorted(lasting, key=lambda at: at not in self._branch_points):
            self.pin(position)
        for position in [at for at in ends if self._is_of_answer(at)][-RECENT_SNAPSHOTS:]:
            for oldest in self._recent()[: 1 - RECENT_SNAPSHOTS]:
                self._unpin(oldest)
            if self._spare or not self._cache.is_short:
                self.pin(position)
        if end == start + 1:  # It is not drafting, so it has no use for spares.
            self._free_spares()

    def _is_lasting(self, position: int) -> bool:
        return position in self._branch_points or not position % self._cache.snapshots.interval

    def _is_of_answer(self, position: int) -> bool:
        snapshots, length = self._cache.snapshots, self.prompt_length
        return position > length and not (position - snapshots.near_end(length)) % snapshots.stride

    def _recent(self) -> list[int]:
        """The positions of the answer's last snapshots, which it holds since its end is unknown."""
        passed = (at for at in self._pinned if at <= self._position and self._is_of_answer(at))
        return sorted(passed)[-RECENT_SNAPSHOTS:] if self.takes_snapshots else []

    def _for_next_turn(self) -> list[int]:
        """The snapshots kept for a chat's next turn: the prompt's last, and the answer's latest.

        Holding the first keeps it from being evicted while the answer runs.
        """
        last = self._cache.snapshots.near_end(self.prompt_length)
        return [last] * (self.takes_snapshots and last in self._pinned) + self._recent()

    def _has_key(self, position: int) -> bool:
        return not position % self._size and 0 < position // self._size <= len(self.keys)

    def _add_to_cache(self, position: int) -> None:
        if (cell := self._pinned[position]) not in self._shared and self._has_key(position):
            keys = snapshot_keys(self.keys, position // self._size, self._count)
            for block, key in zip(self._cells[cell], keys, strict=True):
                self._pool.cache(block, key)
            self._shared.add(cell)
            self._snapshots.add(position)

    def _take_cell(self) -> int | None:
        if self._spare:
            return self._spare.pop()
        if self._pool.free < self._count or len(self._cells) >= STATE_CELLS - 1:
            return None
        self._set(cell := self._unused_cell(), self._cache.allocate_state())
        self._cache.reclaimable[self] = None
        return cell

    def _unused_cell(self) -> int:
        return next(cell for cell in range(LIVE + 1, STATE_CELLS) if cell not in self._cells)

    def _unpin(self, position: int) -> None:
        if (cell := self._pinned.pop(position)) in self._shared:
            self._free(cell)
        else:
            self._spare.append(cell)

    def _stop_fetching(self) -> None:
        if self._fetching:
            self._free(self._fetching[1])
            self._fetching = None

    def _free_spares(self) -> None:
        while self._spare:
            self._free(self._spare.pop())

    def _free(self, cell: int) -> None:
        self._cache.release(self._cells.pop(cell), self._table.retention)
        self._shared.discard(cell)

    def _set(self, cell: int, blocks: list[int]) -> None:
        self._cells[cell] = blocks
        if self._table.slot != NO_SLOT:
            self._cache.table_updates.append(self._table_update(cell))

    def _table_update(self, cell: int) -> TableUpdate:
        group = len(self._cache.capacity.groups)
        return self._table.slot, group, cell * self._count, self._cells[cell]
