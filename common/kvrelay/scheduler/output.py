"""One step: the scheduler writes it, and the runner only reads it.

A step samples in this order: a token for each of `decodes`, and then each chunk's scored positions
and its samples.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.cache.manager import CacheChanges, CacheManager
from kvrelay.cache.states import StepCells
from kvrelay.cache.table import BlockTable
from kvrelay.scheduler.media import Embeddings, PlacedTile
from kvrelay.scheduler.request import EngineRequest

SCORED_PER_STEP = 64  # Each scored prompt token, or drafted token, takes a row of logits.
MASK_WAS_LATE = -2  # In place of a sampled token. A later step computes that row again.


class Choice:
    """One of a request's `n` answers."""

    def __init__(self, request: EngineRequest, index: int) -> None:
        self.request, self.index = request, index
        self.generated = list(request.choices[index])
        self.constrained = bool(request.sampling.grammar)
        self.masks: Sequence[bytes] | None = None if self.constrained else ()
        """Under a grammar: the tokens allowed next, and then after each token of the draft.

        It is empty with no grammar. It is None until the masks have been computed, and the choice
        joins no further step meanwhile.
        """
        self.draft: Sequence[int] | None = None
        """A guess at its next tokens, for which it has blocks. None until one is considered."""

    def append(self, token: int) -> None:
        self.generated.append(token)
        self.draft, self.masks = None, None if self.constrained else ()

    def sample(self, draft: Sequence[int] = ()) -> "Sample":
        return Sample(
            self.index, self.generated, draft, self.masks[len(draft)] if self.masks else None
        )


class Sample(NamedTuple):
    """A token to be sampled: the one that follows a choice's tokens and then `draft`."""

    choice: int
    generated: Sequence[int]
    draft: Sequence[int] = ()
    allowed: bytes | None = None


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence: of a prompt, of a resumed answer, or with a draft."""

    request: EngineRequest
    choice: int | None
    """None for the prompt, which all choices share."""
    tokens: Sequence[int]
    start: int
    table: BlockTable
    samples: Sequence[Sample]
    """From the last token's logits or, with drafts, one from each of the last tokens'."""
    scored: range = range(0)
    """Prompt positions whose tokens are scored, each by the logits of the one before it."""
    drafts: int = 0
    """So many of the last tokens are guesses."""
    tiles: Sequence[tuple[PlacedTile, Embeddings]] = ()
    """Those that it has any tokens of, each with all of its embeddings."""

    @property
    def sample_rows(self) -> int:
        return self.drafts + bool(self.samples)

    @property
    def output_rows(self) -> range:
        """Which of its tokens need logits."""
        count = len(self.scored) + self.sample_rows
        first = self.scored.start - 1 - self.start if self.scored else len(self.tokens) - count
        return range(first, first + count)

    def accepted(self, sampled: Sequence[int]) -> int:
        """How many drafts, from the first, are the tokens that the sampler gave."""
        drafts = self.tokens[len(self.tokens) - self.drafts :]
        return next((i for i, draft in enumerate(drafts) if sampled[i] != draft), self.drafts)


class Decodes(NamedTuple):
    """The choices that compute one token and sample the next, in columns, as there are many."""

    choices: Sequence[Choice] = ()
    tables: Sequence[BlockTable] = ()
    positions: Sequence[int] = ()
    tokens: Sequence[int] = ()
    """Token ~i stands for the i-th sample of the step before, which is still under way."""


class SchedulerOutput(NamedTuple):
    changes: CacheChanges
    decodes: Decodes
    chunks: Sequence[Chunk]
    slots: Sequence[int]
    """Of each of `decodes`, and then of each chunk."""
    joined: Sequence[tuple[int, EngineRequest, int]]
    """The slot, request and choice of each sequence that was not in its slot before."""
    cells: Sequence[StepCells] = ()
    """With recurrent state: where that of each of `decodes`, and then of each chunk, is."""

    @classmethod
    def begin(
        cls, cache: CacheManager, decodes: Decodes, chunks: Sequence[Chunk]
    ) -> "SchedulerOutput":
        """Begins a step. `cache.end_step` must follow once it has run."""
        tables = [*decodes.tables, *(chunk.table for chunk in chunks)]
        owners = [(each.request, each.index) for each in decodes.choices]
        owners += [(each.request, each.choice or 0) for each in chunks]
        cells = _plan_states(cache, decodes, chunks)
        joined = [(tables[index].slot, *owners[index]) for index in cache.give_slots(tables)]
        slots = [table.slot for table in tables]
        return cls(cache.begin_step(), decodes, chunks, slots, joined, cells)

    def begin_again(self, cache: CacheManager) -> "SchedulerOutput":
        """The same for a step whose sequences have their slots already."""
        cells = _plan_states(cache, self.decodes, self.chunks)
        return self._replace(changes=cache.begin_step(), cells=cells)

    @property
    def token_count(self) -> int:
        return len(self.decodes.choices) + sum(len(chunk.tokens) for chunk in self.chunks)

    def spans(self) -> tuple[Sequence[int], list[tuple[int, int]]]:
        """The position of each stream, with or without drafts, and each other chunk's extent."""
        drafting = [each.start for each in self.chunks if each.drafts]
        others = [(each.start, len(each.tokens)) for each in self.chunks if not each.drafts]
        return [*self.decodes.positions, *drafting] if drafting else self.decodes.positions, others

    @property
    def prompts_ended(self) -> int:
        return sum(
            each.start + len(each.tokens) == len(each.request.prompt) for each in self.chunks
        )

    def sample_ranges(self) -> list[range]:
        """For each chunk, the indices of its results in the sampler's output."""
        ranges, first = [], len(self.decodes.choices)
        for chunk in self.chunks:
            ranges.append(range(first, first := first + len(chunk.scored) + len(chunk.samples)))
        return ranges


def _plan_states(cache: CacheManager, decodes: Decodes, chunks: Sequence[Chunk]) -> list[StepCells]:
    if not cache.capacity.state_blocks:
        return []
    spans = [(table, at, 1) for table, at in zip(decodes.tables, decodes.positions, strict=True)]
    spans += [(chunk.table, chunk.start, len(chunk.tokens)) for chunk in chunks]
    return [table.states.plan(at, at + count) for table, at, count in spans if table.states]
