"""Executes the scheduler's steps on the kernels."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from kvrelay.cache.manager import CacheManager, TableUpdate
from kvrelay.cache.specs import Capacity
from kvrelay.cache.table import BlockTable
from kvrelay.engine.media_rows import NO_MEDIA, place_media, positions_saved
from kvrelay.engine.sampler import Sampler
from kvrelay.layers.media import MEDIA_FIELDS
from kvrelay.loader.loaders import Model, NativeModel
from kvrelay.scheduler.output import SCORED_PER_STEP, Chunk, Decodes, Sample, SchedulerOutput
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_kernels.batch import FIELDS, Batch, BlockTables
from kvrelay_kernels.cells import NO_CELL, SAME_SEQUENCE
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import Kernels, QueuingKernels
from kvrelay_kernels.sampled import SamplerOutput

_NO_CELLS = np.zeros((2, 0), np.int32)


class Step(NamedTuple):
    """What every rank needs of a step."""

    copies: NDArray[np.int32]
    """Source blocks, and target blocks."""
    table_updates: NDArray[np.int32]
    """Indices into the block tables, and their blocks."""
    rows: NDArray[np.int32]
    """As `Batch.take` has them."""
    outputs: NDArray[np.int32]
    """Those of the rows whose logits are wanted."""
    cells: NDArray[np.int32]
    """As `Batch.take_cells` has them, if the model has recurrent state."""
    media: NDArray[np.int32] = NO_MEDIA[0]
    embeddings: NDArray[np.int32] = NO_MEDIA[1]
    """These two are as `place_media` gives them."""
    drafts: bool = False
    """Whether it runs only the attached drafter."""

    def to_bytes(self) -> bytes:
        arrays = self[:-1]
        header = [self.drafts, *(each.shape[1] for each in arrays)]
        return np.concatenate([header, *(each.ravel() for each in arrays)], dtype="i").tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Step":
        heights = np.array([2, 2, FIELDS, FIELDS, 2, MEDIA_FIELDS, 1])  # Of each array.
        message = np.frombuffer(bytearray(data), np.int32)
        [drafts], widths, rest = np.split(message, [1, 1 + len(heights)])
        flat = np.split(rest, (heights * widths).cumsum()[:-1])
        return cls._make([*map(np.reshape, flat, zip(heights, widths, strict=True)), bool(drafts)])


class Runner:
    """The model's buffers are made here once, at the size of the largest step."""

    def __init__(self, model: Model, kernels: Kernels, cache: KvCache, capacity: Capacity) -> None:
        self.kernels, self.cache, self._capacity = kernels, cache, capacity
        self.vocabulary = model.vocabulary
        self.numerics = kernels.numerics + model.numerics
        self.short_context = model.short_context
        slots = capacity.max_sequences
        rows = capacity.chunk_tokens + slots
        output_rows = min(SCORED_PER_STEP, capacity.chunk_tokens) + slots
        self._media = model.media
        self._has_mrope = bool(model.media and model.media.rope_sections)
        self._tables = BlockTables(
            cache,
            slots=slots,
            max_context=capacity.max_context,
            groups=len(capacity.groups),
            state_blocks=capacity.state_blocks,
        )
        self._batch, self._outputs = (
            Batch(
                self._tables,
                vocabulary=self.vocabulary,
                max_rows=max_rows,
                max_source_rows=rows,
                more_rotations=model.short_context + rows * self._has_mrope,
            )
            for max_rows in (rows, output_rows)
        )
        self.logits = resident_zeros((output_rows, self.vocabulary), torch.float32, kernels.device)
        self._programs = model.record(self._batch, self._outputs, self.logits)
        self._media_inputs = model.media_inputs
        self._sampler = Sampler(slots, self.vocabulary, kernels.device)
        self._rope_offsets = np.zeros(slots, np.int32)
        self.tell_followers: Callable[[Step], None] | None = None
        self._launched: Step | None = None
        self._sent_ahead = deque[Step]()
        self._has_stages = isinstance(model, NativeModel) and model.rank.stages > 1

    def send_ahead(self, output: SchedulerOutput) -> None:
        """Starts a step on the earlier stages. `run` must be given such steps first, in order."""
        self._sent_ahead.append(self._told(self._prepare(output)))

    def run(
        self, output: SchedulerOutput, following: SchedulerOutput | None = None
    ) -> SamplerOutput:
        """`following` needs `QueuingKernels`. It is under way on return, so run it next."""
        step, self._launched = self._launched, None
        if step is None:
            ahead = self._sent_ahead
            self.launch(step := ahead.popleft() if ahead else self._told(self._prepare(output)))
        metadata = self._sampler.metadata(output, step.rows)
        if following is None:
            return self.kernels.sample(self.logits, metadata)
        wait = cast(QueuingKernels, self.kernels).queue_sample(self.logits, metadata)
        step = self._launched = self._prepare(following)
        if not self.tell_followers:  # This rank's device knows the sampled tokens before the host.
            self.launch(step)
        sampled, tokens = wait(), step.rows[0]  # Each ~i there now becomes its real token.
        tokens[tokens < 0] = np.maximum(sampled.tokens, 0)[~tokens[tokens < 0]]
        if self.tell_followers:
            self.launch(self._told(step))
        return sampled

    def draft(self, output: SchedulerOutput) -> SamplerOutput:
        """Runs a step of the attached drafter alone. Every row must be among its outputs."""
        self.launch(step := self._told(self._prepare(output)._replace(drafts=True)))
        return self.kernels.sample(self.logits, self._sampler.metadata(output, step.rows))

    def launch(self, step: Step) -> None:
        """Runs this rank's part of a step."""
        for source, target in zip(*step.copies.tolist(), strict=True):
            self.cache.copy_block(source, target)
        if step.drafts and step.copies.size and self._has_stages:
            distributed.barrier()  # Or the last stage, which alone drafts, would not wait for them.
        self._tables.update(*step.table_updates)
        self._batch.take(step.rows)
        self._outputs.take(step.outputs)
        if step.cells.size:
            (self._outputs if step.drafts else self._batch).take_cells(step.cells)
        if self._media_inputs:
            self._media_inputs.load(step.media, step.embeddings.view(np.float32))
        for program in self._programs[step.drafts :][:1]:
            program()

    def warm_up(self) -> None:
        """One short step is enough: on its first run each op takes the scratch for its largest."""
        request = EngineRequest([0], SamplingParams(max_tokens=1, temperature=1, top_logprobs=1))
        table = BlockTable(cache := CacheManager(self._capacity))
        table.grow(0, 1, cache.pool.free)
        chunk = Chunk(request, None, request.prompt, 0, table, [Sample(0, ())])
        self.run(output := SchedulerOutput.begin(cache, Decodes(), [chunk]))
        if self._programs[1:]:
            self.draft(output)

    def _told(self, step: Step) -> Step:
        if self.tell_followers:
            self.tell_followers(step)
        return step

    def _prepare(self, output: SchedulerOutput) -> Step:
        (copies, updates), decodes, chunks, slots, joined, _ = output
        for slot, request, _ in joined:
            self._join(slot, request)
        count, sources = len(decodes.choices), list[int]()
        tokens, positions = array("i", decodes.tokens), array("i", decodes.positions)
        row_slots = array("i", slots[:count])
        for chunk, slot in zip(chunks, slots[count:], strict=True):
            sources += (len(tokens) + row for row in chunk.output_rows)
            tokens.fromlist(list(chunk.tokens))
            positions.extend(range(chunk.start, chunk.start + len(chunk.tokens)))
            row_slots.extend([slot] * len(chunk.tokens))
        rope_rows = self._rope_offsets[row_slots] + positions
        rows = np.array([tokens, positions, rope_rows, row_slots, np.arange(len(tokens))], np.int32)
        media = NO_MEDIA
        if self._media and any(chunk.request.media for chunk in chunks):
            media = place_media(
                self._media, chunks, rows, self._batch.rotations - self._batch.max_rows
            )
        outputs = rows[:, [*range(count), *sources]] if chunks else rows
        block_pairs = np.array(copies, np.int32).reshape(-1, 2).T
        return Step(
            block_pairs, self._flattened(updates), rows, outputs, _cells_by_row(output), *media
        )

    def _join(self, slot: int, request: EngineRequest) -> None:
        """Fills a slot for its new sequence."""
        # A request keeps one set of LongRoPE factors throughout, since its KV cannot change.
        is_short = len(request.prompt) + request.sampling.max_tokens <= self.short_context
        self._rope_offsets[slot] = self._tables.max_context if is_short else 0
        if self._has_mrope:
            self._rope_offsets[slot] -= positions_saved(request.media, len(request.prompt))

    def _flattened(self, updates: Sequence[TableUpdate]) -> NDArray[np.int32]:
        indices, blocks, tables = array("i"), array("i"), self._tables
        for slot, group, first, own in updates:
            first += (slot * tables.groups + group) * tables.width
            indices.extend(range(first, first + len(own)))
            blocks.extend(own)
        # Holes become block 0. No kernel uses what is in them, but each entry must be a real block.
        return np.maximum(np.frombuffer(indices + blocks, np.int32).reshape(2, -1), 0)


def _cells_by_row(output: SchedulerOutput) -> NDArray[np.int32]:
    if not output.cells:
        return _NO_CELLS
    spans = [(position, 1) for position in output.decodes.positions]
    spans += [(chunk.start, len(chunk.tokens)) for chunk in output.chunks]
    sources, targets, row = [SAME_SEQUENCE] * (rows := output.token_count), [NO_CELL] * rows, 0
    for (start, count), cells in zip(spans, output.cells, strict=True):
        sources[row] = cells.source
        for position, cell in cells.targets.items():
            targets[row + position - start - 1] = cell
        row += count
    return np.array([sources, targets], np.int32)
