"""Executes the scheduler's plans on the kernels."""

import itertools

import torch

from kvrelay.engine.job import Job, Part, Sampling
from kvrelay.engine.llama import Llama
from kvrelay.engine.plan import SCORED_PER_STEP, Chunk, Plan, Turn
from kvrelay.engine.sampler import next_draw, scoring_draw
from kvrelay.engine.scheduler import Capacity
from kvrelay_kernels.batch import Batch, Span
from kvrelay_kernels.draw import Draw, Pick
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import Kernels


class Runner:
    """Every buffer is made here, at the size of the largest step, so steps allocate none."""

    def __init__(self, model: Llama, kernels: Kernels, cache: KvCache, capacity: Capacity) -> None:
        self.kernels = kernels
        self.cache = cache
        self.vocabulary = model.architecture.vocabulary
        sequences = capacity.max_sequences
        rows = capacity.chunk_tokens + sequences
        output_rows = min(SCORED_PER_STEP, capacity.chunk_tokens) + sequences
        self._batch, self._outputs = (
            Batch(
                cache,
                vocabulary=self.vocabulary,
                max_rows=max_rows,
                max_spans=sequences,
                max_context=capacity.max_context,
                max_source_rows=rows,
            )
            for max_rows in (rows, output_rows)
        )
        self.logits = resident_zeros((output_rows, self.vocabulary), torch.float32)
        self._forward = kernels.record(model.step_ops(self._batch, self._outputs, self.logits))

    def run(self, plan: Plan) -> list[list[Pick | None]]:
        """For each chunk, a pick for each scored position and then for each draw."""
        for source, target in plan.copies:
            self.cache.copy_block(source, target)

        outputs: list[Span] = []
        sources: list[int] = []
        draws: list[Draw] = []
        rows = 0
        for chunk in plan.chunks:
            job, scored = chunk.job, chunk.scored
            if wanted := len(scored) + bool(chunk.draws):
                first = scored.start - 1 - chunk.start if scored else len(chunk.tokens) - 1
                draws += (scoring_draw(job, at, row) for row, at in enumerate(scored, len(sources)))
                sources += range(rows + first, rows + first + wanted)
                draws += (next_draw(job, turn, len(sources) - 1) for turn in chunk.draws)
                tokens = chunk.tokens[first : first + wanted]
                outputs.append(Span(tokens, chunk.start + first, chunk.blocks))
            rows += len(chunk.tokens)
        self._batch.load([Span(chunk.tokens, chunk.start, chunk.blocks) for chunk in plan.chunks])
        self._outputs.load(outputs, sources)
        self._forward()

        picks = iter(self.kernels.sample(self.logits, draws))
        return [list(itertools.islice(picks, len(c.scored) + len(c.draws))) for c in plan.chunks]

    def warm_up(self) -> None:
        """One short step is enough: on its first run each op takes the scratch for its largest."""
        job = Job(Part.WHOLE, [0], Sampling(max_tokens=1, temperature=1, top_logprobs=1))
        self.run(Plan((), [Chunk(job, None, job.prompt, 0, [0], [Turn(0, ())])]))
