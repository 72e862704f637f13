"""Executes the scheduler's steps on the kernels."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from kvrelay.cache.manager import CacheManager, TableUpdate
from kvrelay.cache.specs import Capacity
from kvrelay.cache.table import BlockTable
from kvrelay.engine.adapters import ResidentAdapters
from kvrelay.engine.media_rows import NO_MEDIA, place_media, positions_saved
from kvrelay.engine.sampler import Sampler
from kvrelay.engine.step import NO_ADAPTERS, NO_CELLS, Step
from kvrelay.loader.loaders import Model
from kvrelay.loader.native_model import NativeModel
from kvrelay.scheduler.output import (
    MASK_WAS_LATE,
    SCORED_PER_STEP,
    Chunk,
    Decodes,
    Sample,
    SchedulerOutput,
)
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_kernels.batch import NO_ADAPTER, Batch, BlockTables
from kvrelay_kernels.cells import NO_CELL, SAME_SEQUENCE
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import Kernels, QueuingKernels
from kvrelay_kernels.sampled import SamplerOutput
from kvrelay_kernels.sampling import SamplingMetadata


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
        self._model: Model | None = model
        self._programs = model.record(self._batch, self._outputs, self.logits)
        self.adapters: ResidentAdapters | None = None
        self._with_adapters: Callable[[], None] | None = None
        self._slot_adapters = np.full(slots, NO_ADAPTER, np.int32)
        self._sampler = Sampler(slots, self.vocabulary, kernels.device)
        self._rope_offsets = np.zeros(slots, np.int32)
        self.tell_followers: Callable[[Step], None] | None = None
        self._launched: Step | None = None
        self._sent_ahead = deque[Step]()
        self._has_stages = isinstance(model, NativeModel) and model.rank.stages > 1

    def allow_adapters(self) -> None:
        if isinstance(self._model, NativeModel):
            self.adapters = ResidentAdapters(self._model.factors, self.kernels.device)

    def take_weights(self, model: Model) -> None:
        """Between steps. The old ones are freed first, since a GPU has no room for both."""
        self._model, self._programs, self._with_adapters = None, [], None
        if isinstance(model, NativeModel):
            model.move_to_device()
        self._model, self._programs = model, model.record(self._batch, self._outputs, self.logits)
        self.capture()

    def capture(self) -> None:
        """On a GPU, runs each program with no rows, so that no request waits for its graphs."""
        if self.kernels.device.type == "cuda" and isinstance(self._model, NativeModel):
            self._batch.count[0] = self._outputs.count[0] = 0
            for program in (*self._programs, *([self._adapted()] if self.adapters else ())):
                program()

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
        experts = self._experts_of(metadata)
        if following is None:
            return self._completed(self.kernels.sample(self.logits, metadata), experts)
        wait = cast(QueuingKernels, self.kernels).queue_sample(self.logits, metadata)
        step = self._launched = self._prepare(following)
        if not self.tell_followers:  # This rank's device knows the sampled tokens before the host.
            self.launch(step)
        sampled = wait()
        for tokens in (step.rows[0], step.outputs[0]):  # Each ~i now becomes its real token.
            tokens[tokens < 0] = np.maximum(sampled.tokens, 0)[~tokens[tokens < 0]]
        if self.tell_followers:
            self.launch(self._told(step))
        return self._completed(sampled, experts)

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
        if self._model and (media := self._model.media_inputs):
            media.load(step.media, step.embeddings.view(np.float32))
        if step.adapters.size and not step.drafts:
            self._batch.take_adapters(step.adapters)
            self._outputs.take_adapters(step.adapters[:, step.outputs[-1]])
            self._adapted()()
            return
        for program in self._programs[step.drafts :][:1]:
            program()

    def warm_up(self) -> None:
        """On one row, each op takes the scratch for its largest step.

        Kernels that check themselves get a longer step first, of varied tokens.
        """
        capacity, longest = self._capacity, self._capacity.max_context - 1
        lengths = [min(self.kernels.rows_to_check(), capacity.chunk_tokens, longest), 1]
        prompt = [7919 * position % self.vocabulary for position in range(sum(lengths))]
        request = EngineRequest(prompt, SamplingParams(max_tokens=1, temperature=1, top_logprobs=1))
        table, start = BlockTable(cache := CacheManager(capacity)), 0
        for length in filter(None, lengths):
            table.grow(start, end := start + length, cache.pool.free)
            chunk = Chunk(request, None, prompt[start:end], start, table, [Sample(0, ())])
            self.run(output := SchedulerOutput.begin(cache, Decodes(), [chunk]))
            start = end
        if self._programs[1:]:
            self.draft(output)

    def _adapted(self) -> Callable[[], None]:
        assert self.adapters
        assert isinstance(self._model, NativeModel)
        self._with_adapters = self._with_adapters or self.adapters.record(self._model)
        return self._with_adapters

    def _experts_of(self, metadata: SamplingMetadata) -> dict[int, bytes]:
        """For each sample that asks for them."""
        if not (wanted := self._sampler.wants_experts):
            return {}
        assert isinstance(self._model, NativeModel)
        assert self._model.routed is not None
        rows = self._model.routed[metadata.params["row"][wanted].tolist()].cpu().numpy()
        return {index: row.tobytes() for index, row in zip(wanted, rows, strict=True)}

    def _completed(self, sampled: SamplerOutput, experts: dict[int, bytes]) -> SamplerOutput:
        for index in experts.keys() & sampled.logprobs.keys() if experts else ():
            sampled.logprobs[index] = sampled.logprobs[index]._replace(experts=experts[index])
        for index in self._sampler.lacks_mask:
            sampled.tokens[index] = MASK_WAS_LATE
        return sampled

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
        adapters = self._slot_adapters[None, rows[3]]
        adapters = adapters if adapters.max(initial=NO_ADAPTER) >= 0 else NO_ADAPTERS
        cells = _cells_by_row(output)
        return Step(block_pairs, self._flattened(updates), rows, outputs, cells, *media, adapters)

    def _join(self, slot: int, request: EngineRequest) -> None:
        """Fills a slot for its new sequence."""
        indices = self.adapters.indices if self.adapters else {}
        self._slot_adapters[slot] = (
            indices[request.adapter.digest] if request.adapter else NO_ADAPTER
        )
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
        return NO_CELLS
    spans = [(position, 1) for position in output.decodes.positions]
    spans += [(chunk.start, len(chunk.tokens)) for chunk in output.chunks]
    sources, targets, row = [SAME_SEQUENCE] * (rows := output.token_count), [NO_CELL] * rows, 0
    for (start, count), cells in zip(spans, output.cells, strict=True):
        sources[row] = cells.source
        for position, cell in cells.targets.items():
            targets[row + position - start - 1] = cell
        row += count
    return np.array([sources, targets], np.int32)
