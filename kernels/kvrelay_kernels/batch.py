"""The rows of one step, in buffers that recorded ops keep pointing at."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay_kernels.checks import require, require_indices
from kvrelay_kernels.kv_cache import KvCache

FIELDS = 5


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    """The position of the first token."""
    blocks: Sequence[int]
    """The sequence's block table, from position 0 through at least the last token."""
    first_rotation: int = 0
    """The row of `RopeStore`'s table that holds this sequence's position 0."""


class Rows(NamedTuple):
    """Spans that `Batch.arrange` has checked and flattened."""

    fields: NDArray[np.int32]
    """Tokens, positions, rotation rows, table starts and sources, each with an entry a row."""
    blocks: NDArray[np.int32]


class Batch:
    """A step's spans as flat arrays. `arrange` is the only way in, and it checks every index."""

    def __init__(
        self,
        cache: KvCache,
        *,
        vocabulary: int,
        max_rows: int,
        max_spans: int,
        max_context: int,
        max_source_rows: int = 1,
        more_rotations: int = 0,
    ) -> None:
        self.cache = cache
        self.device = cache.memory.device
        self.vocabulary = vocabulary
        self.max_rows = max_rows
        self.max_spans = max_spans
        self.max_context = max_context
        self.max_source_rows = max_source_rows
        self.rotations = max_context + more_rotations
        self.count = np.zeros(1, np.int32)
        self.fields = np.zeros((FIELDS, max_rows), np.int32)
        self.tokens, self.positions, self.rotation_rows, self.table_starts, self.sources = (
            self.fields
        )
        self.blocks = np.zeros(max_spans * cache.layout.blocks_for(max_context), np.int32)
        self.blocks_used = 0

    @property
    def rows(self) -> int:
        return int(self.count[0])

    def span_starts(self) -> NDArray[np.intp]:
        return np.flatnonzero(np.diff(self.table_starts[: self.rows], prepend=-1))

    def spans(self) -> list[Span]:
        spans = []
        for first, end in itertools.pairwise([*self.span_starts(), self.rows]):
            start, table = int(self.positions[first]), self.blocks[self.table_starts[first] :]
            blocks = table[: self.cache.layout.blocks_for(start + end - first)]
            spans.append(Span(self.tokens[first:end].tolist(), start, blocks.tolist()))
        return spans

    def load(self, spans: Sequence[Span], sources: Sequence[int] = ()) -> None:
        self.take(self.arrange(spans, sources))

    def arrange(self, spans: Sequence[Span], sources: Sequence[int] = ()) -> Rows:
        """`sources` gives, for `SelectRows`, the row of another batch that each row comes from."""
        tokens: list[int] = []
        positions: list[int] = []
        rotation_rows: list[int] = []
        table_starts: list[int] = []
        blocks: list[int] = []
        for span in spans:
            end = span.start + len(span.tokens)
            needed = self.cache.layout.blocks_for(end)
            if not 0 <= span.start < end <= self.max_context:
                raise ValueError(f"span {span.start}..{end} is not within 0..{self.max_context}")
            if len(span.blocks) < needed:
                raise ValueError(f"{end} tokens need {needed} blocks, not {len(span.blocks)}")
            if not 0 <= span.first_rotation <= self.rotations - end:
                raise ValueError(f"rotation {span.first_rotation + end} is beyond {self.rotations}")
            tokens += span.tokens
            positions += range(span.start, end)
            rotation_rows += range(span.first_rotation + span.start, span.first_rotation + end)
            table_starts += [len(blocks)] * len(span.tokens)
            blocks += span.blocks[:needed]

        rows = len(tokens)
        require(len(spans) <= self.max_spans, f"{len(spans)} spans, above {self.max_spans}")
        require(rows <= self.max_rows, f"{rows} rows, above {self.max_rows}")
        require(len(sources) in (0, rows), f"{len(sources)} sources for {rows} rows")
        require_indices("token", tokens, self.vocabulary)
        tables = np.fromiter(blocks, np.int32, len(blocks))  # Far more than all else here.
        require_indices("block", blocks and (tables.min(), tables.max()), self.cache.block_count)
        require_indices("source row", sources, self.max_source_rows)
        fields = [tokens, positions, rotation_rows, table_starts, sources or [0] * rows]
        return Rows(np.array(fields, np.int32), tables)

    def take(self, rows: Rows) -> None:
        self.count[0] = count = rows.fields.shape[1]
        self.blocks_used = len(rows.blocks)
        self.fields[:, :count] = rows.fields
        self.blocks[: self.blocks_used] = rows.blocks
