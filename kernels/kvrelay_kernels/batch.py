"""The rows of one step, in buffers that recorded ops keep pointing at."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvrelay_kernels.checks import require, require_indices
from kvrelay_kernels.kv_cache import KvCache


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    """The position of the first token."""
    blocks: Sequence[int]
    """The sequence's block table, from position 0 through at least the last token."""


class Batch:
    """A step's spans as flat arrays. `load` is the only way in, and it checks every index."""

    def __init__(
        self,
        cache: KvCache,
        *,
        vocabulary: int,
        max_rows: int,
        max_spans: int,
        max_context: int,
        max_source_rows: int = 1,
    ) -> None:
        self.cache = cache
        self.vocabulary = vocabulary
        self.max_rows = max_rows
        self.max_spans = max_spans
        self.max_context = max_context
        self.max_source_rows = max_source_rows
        self.spans: Sequence[Span] = ()
        self.count = np.zeros(1, np.int32)
        self.tokens, self.positions, self.table_starts, self.sources = np.zeros(
            (4, max_rows), np.int32
        )
        self.blocks = np.zeros(max_spans * cache.layout.blocks_for(max_context), np.int32)

    @property
    def rows(self) -> int:
        return int(self.count[0])

    def load(self, spans: Sequence[Span], sources: Sequence[int] = ()) -> None:
        """`sources` gives, for `SelectRows`, the row of another batch that each row comes from."""
        self.spans, self.count[0] = (), 0
        tokens: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        blocks: list[int] = []
        for span in spans:
            end = span.start + len(span.tokens)
            needed = self.cache.layout.blocks_for(end)
            if not 0 <= span.start < end <= self.max_context:
                raise ValueError(f"span {span.start}..{end} is not within 0..{self.max_context}")
            if len(span.blocks) < needed:
                raise ValueError(f"{end} tokens need {needed} blocks, not {len(span.blocks)}")
            tokens += span.tokens
            positions += range(span.start, end)
            table_starts += [len(blocks)] * len(span.tokens)
            blocks += span.blocks[:needed]

        rows = len(tokens)
        require(len(spans) <= self.max_spans, f"{len(spans)} spans, above {self.max_spans}")
        require(rows <= self.max_rows, f"{rows} rows, above {self.max_rows}")
        require(len(sources) in (0, rows), f"{len(sources)} sources for {rows} rows")
        require_indices("token", tokens, self.vocabulary)
        require_indices("block", blocks, self.cache.block_count)
        require_indices("source row", sources, self.max_source_rows)
        self.tokens[:rows] = tokens
        self.positions[:rows] = positions
        self.table_starts[:rows] = table_starts
        self.sources[:rows] = sources or 0
        self.blocks[: len(blocks)] = blocks
        self.spans, self.count[0] = spans, rows
