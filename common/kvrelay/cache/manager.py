"""The pool as steps see it: which sequence has which slot, and which blocks a step may still use.

A slot is a row of the runner's persistent batch, not a place in a block. It holds one sequence's
block table and sampling state, so that a step carries only what has changed in them.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from kvrelay.cache.pool import BlockPool
from kvrelay.cache.snapshots import SeenPrefixes, SnapshotPositions
from kvrelay.cache.specs import Capacity

NO_SLOT = -1


TableUpdate = tuple[int, int, int, Sequence[int]]
"""A slot, a group, an index in that block table, and its entries from there on."""


class Slotted(Protocol):
    slot: int
    retention: int

    def table_updates(self) -> Iterable[TableUpdate]:
        """All of its entries."""


class Reclaimable(Protocol):
    def reclaim(self) -> bool: ...


class CacheChanges(NamedTuple):
    """What the runner must do before it computes a step."""

    copies: Sequence[tuple[int, int]] = ()
    """Source and target blocks."""
    table_updates: Sequence[TableUpdate] = ()


class CacheManager:
    def __init__(self, capacity: Capacity, pool: BlockPool | None = None) -> None:
        self.capacity = capacity
        self.pool = pool or BlockPool(capacity.blocks)
        self.spans = [
            (spec, capacity.step_blocks(spec, capacity.max_context)) for spec in capacity.groups
        ]
        self.snapshots, self.seen = SnapshotPositions(capacity), SeenPrefixes()
        self.reclaimable: dict[Reclaimable, None] = {}
        """The sequences that may hold recurrent states which they could do without."""
        self.is_short = False
        """Whether a request is waiting for blocks, so that none should be taken for such states."""
        self.uses: dict[int, int | Sequence[int]] = {}
        """What each block was last allocated for: a group's KV, or the state with these blocks."""
        self.copies: list[tuple[int, int]] = []
        self.table_updates: list[TableUpdate] = []
        self._free_slots = list(reversed(range(capacity.max_sequences)))
        self._slotted: dict[Slotted, None] = {}
        self._released_mid_step = deque[list[int]]()  # A list for each step that is under way.

    @property
    def stepping(self) -> bool:
        return bool(self._released_mid_step)

    def allocate(self, group: int) -> int:
        self.uses[block := self.pool.allocate()] = group
        return block

    def allocate_state(self) -> list[int]:
        blocks = [self.pool.allocate() for _ in range(self.capacity.state_blocks)]
        self.uses.update(dict.fromkeys(blocks, blocks))
        return blocks

    def release(self, blocks: Sequence[int], retention: int = 0) -> None:
        """Steps that are under way may still use the blocks, which are freed when those end.

        Those that are cached are retained for `retention` ticks.
        """
        if retention:
            self.pool.retain(blocks, retention)
        if self._released_mid_step:
            self._released_mid_step[-1] += blocks
        else:
            self.pool.release(blocks)

    def reclaim(self) -> bool:
        """Releases the blocks that sequences can do without. Returns whether there were any."""
        return any([each.reclaim() for each in self.reclaimable])  # noqa: C419 (each must be asked)

    def copy(self, source: int, target: int) -> None:
        """The next step copies the block, and holds both until it ends."""
        self.pool.share([source, target])
        self.copies.append((source, target))

    def give_slots(self, tables: Sequence[Slotted]) -> list[int]:
        """Gives each a slot, if need be from a sequence that is not among them.

        Returns the indices of those that had none.
        """
        joining = [index for index, table in enumerate(tables) if table.slot == NO_SLOT]
        if (lacking := len(joining) - len(self._free_slots)) > 0:
            needed = set(tables)
            for table in [each for each in self._slotted if each not in needed][:lacking]:
                self.free_slot(table)
        for table in map(tables.__getitem__, joining):
            table.slot, self._slotted[table] = self._free_slots.pop(), None
            self.table_updates += table.table_updates()
        return joining

    def free_slot(self, table: Slotted) -> None:
        if table.slot != NO_SLOT:
            self._free_slots.append(table.slot)
            del self._slotted[table]
            table.slot = NO_SLOT

    def begin_step(self) -> CacheChanges:
        changes = CacheChanges(self.copies, self.table_updates)
        self.copies, self.table_updates = [], []
        self._released_mid_step.append([block for copy in changes.copies for block in copy])
        return changes

    def end_step(self) -> None:
        """For the oldest of the steps that are under way."""
        self.pool.release(self._released_mid_step.popleft())
