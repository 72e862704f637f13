"""The block tables and the rows of a step, in buffers that recorded ops keep pointing at."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay_kernels.cells import NO_CELL, SAME_SEQUENCE, STATE_CELLS
from kvrelay_kernels.checks import Ranges, require
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.memory import upload

FIELDS = 5
NO_ADAPTER, MOST_ADAPTERS = -1, 256


class BlockTables:
    """Every sequence's block tables, kept between steps.

    Entry (slot, group, i) is at index `(slot * groups + group) * width + i`. If the model has
    recurrent state, one more group comes last. It is divided into cells, which each list the
    `state_blocks` blocks of one state.
    """

    def __init__(
        self,
        cache: KvCache,
        *,
        slots: int,
        max_context: int,
        groups: int = 1,
        state_blocks: int = 0,
    ) -> None:
        self.cache, self.slots, self.max_context = cache, slots, max_context
        self.groups, self.state_blocks = groups + bool(state_blocks), state_blocks
        self.width = max(cache.layout.blocks_for(max_context), STATE_CELLS * state_blocks)
        self.blocks = np.zeros(slots * self.groups * self.width, np.int32)
        self._ranges = Ranges(table_index=range(self.blocks.size), block=range(cache.block_count))
        self._changed: list[NDArray[np.int32]] | None = None

    def update(self, indices: NDArray[np.int32], blocks: NDArray[np.int32]) -> None:
        """If an index occurs twice, its last block is kept."""
        self._ranges.check(entries := np.array((indices, blocks)))
        self.blocks.put(indices, blocks)
        if self._changed is not None and len(indices):
            self._changed.append(entries[0])

    def cell(self, slot: int, cell: int) -> list[int]:
        first = ((slot + 1) * self.groups - 1) * self.width + cell * self.state_blocks
        return list(map(int, self.blocks[first : first + self.state_blocks]))

    @cached_property
    def mirror(self) -> torch.Tensor:
        """A copy of `blocks` on the device, which `update_mirror` keeps current."""
        self._changed = []
        return torch.tensor(self.blocks, device=self.cache.memory.device)

    def update_mirror(self) -> None:
        """Queues the upload of the entries that have changed, on the current stream."""
        if self._changed:
            changed, self._changed = np.concatenate(self._changed), []
            indices, blocks = upload(np.array((changed, self.blocks[changed])), self.mirror.device)
            self.mirror[indices] = blocks


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    """The position of the first token."""
    blocks: Sequence[int]
    """The sequence's block table, from position 0 through at least the last token."""
    first_rotation: int = 0
    """The row of `RopeStore`'s table that holds this sequence's position 0."""


class Batch:
    """The rows of one step. The `take` methods are the only ways in, and check every index."""

    def __init__(
        self,
        tables: BlockTables,
        *,
        vocabulary: int,
        max_rows: int,
        max_source_rows: int = 1,
        more_rotations: int = 0,
    ) -> None:
        self.tables, self.cache, self.device = tables, tables.cache, tables.cache.memory.device
        self.max_rows, self.max_source_rows = max_rows, max_source_rows
        self.vocabulary, self.max_context = vocabulary, tables.max_context
        self.rotations = self.max_context + more_rotations
        self.count = np.zeros(1, np.int32)
        self.fields = np.zeros((FIELDS, max_rows), np.int32)
        self.tokens, self.positions, self.rotation_rows, self.slots, self.sources = self.fields
        self.cells = np.full((2, max_rows), NO_CELL, np.int32)
        self.source_cells, self.target_cells = self.cells
        self._cell_ranges = Ranges(
            source_cell=range(SAME_SEQUENCE, STATE_CELLS), target_cell=range(NO_CELL, STATE_CELLS)
        )
        self.adapters = np.full(max_rows, NO_ADAPTER, np.int32)
        self._adapter_ranges = Ranges(adapter=range(NO_ADAPTER, MOST_ADAPTERS))
        self.accept_queued_samples(0)

    @property
    def rows(self) -> int:
        return int(self.count[0])

    def accept_queued_samples(self, count: int) -> None:
        """A backend that queues steps calls this, so that a token may be ~i for i below `count`."""
        self._ranges = Ranges(
            token=range(-count, self.vocabulary),
            position=range(self.max_context),
            rotation_row=range(self.rotations),
            slot=range(self.tables.slots),
            source_row=range(self.max_source_rows),
        )

    def take(self, fields: NDArray[np.int32]) -> None:
        """`fields` is (5, rows): tokens, positions, rotation rows, slots and sources.

        A sequence's rows are adjacent and in order. A source is the row of another batch that
        `SelectRows` copies. Token ~i stands for the i-th sample of the step before.
        """
        self._ranges.check(fields)
        if (rows := fields.shape[1]) > self.max_rows:
            raise ValueError(f"the step has {rows} rows, above the limit of {self.max_rows}")
        self.count[0], self.fields[:, :rows] = rows, fields

    def take_cells(self, cells: NDArray[np.int32]) -> None:
        """`cells` is (2, rows), for a model with recurrent state.

        First is the cell that holds the state before each row: NO_CELL stands for zeros, and rows
        after a sequence's first have SAME_SEQUENCE. Then comes the cell in which to store the state
        after each row, or NO_CELL.
        """
        self._cell_ranges.check(cells)
        require(cells.shape[1] == self.rows and SAME_SEQUENCE not in cells[0, :1], "wrong cells")
        self.cells[:, : self.rows] = cells

    def take_adapters(self, adapters: NDArray[np.int32]) -> None:
        """`adapters` is (1, rows): each row's index into every `LowRankTable`, or NO_ADAPTER."""
        self._adapter_ranges.check(adapters)
        self.adapters[: self.rows] = adapters[0]

    def load(self, spans: Sequence[Span], sources: Sequence[int] = ()) -> None:
        """A convenience over `update` and `take`, which puts span i in slot i of group 0."""
        tables, rows, entries = self.tables, [], []
        for slot, (tokens, start, blocks, first_rotation) in enumerate(spans):
            needed = self.cache.layout.blocks_for(end := start + len(tokens))
            require(start < end, f"span {start}..{end} is empty")
            require(len(blocks) >= needed, f"{end} tokens need {needed} blocks, not {len(blocks)}")
            rows += [(t, at, first_rotation + at, slot, 0) for at, t in enumerate(tokens, start)]
            entries += list(enumerate(blocks[:needed], slot * tables.groups * tables.width))
        fields = np.array(rows, np.int32).reshape(-1, FIELDS).T
        require(len(sources) in (0, len(rows)), f"{len(sources)} sources for {len(rows)} rows")
        fields[-1, : len(sources)] = sources
        self._ranges.check(fields)
        tables.update(*np.array(entries, np.int32).reshape(-1, 2).T)
        self.take(fields)

    def span_starts(self) -> NDArray[np.intp]:
        """The first row of each run of consecutive positions in one slot."""
        slots, positions = self.slots[: self.rows], self.positions[: self.rows]
        return np.flatnonzero(np.diff(slots, prepend=-1) | (np.diff(positions, prepend=0) != 1))

    def spans(self, group: int = 0) -> list[Span]:
        tables, spans = self.tables.blocks.reshape(-1, self.tables.groups, self.tables.width), []
        for first, end in itertools.pairwise([*self.span_starts(), self.rows]):
            start, table = int(self.positions[first]), tables[self.slots[first], group]
            blocks = table[: self.cache.layout.blocks_for(start + end - first)]
            spans.append(Span(self.tokens[first:end].tolist(), start, blocks.tolist()))
        return spans
