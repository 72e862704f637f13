"""Executes the scheduler's plans on the kernels."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, cast

import torch

from kvrelay.engine.job import Job, Part, Sampling
from kvrelay.engine.plan import SCORED_PER_STEP, Chunk, Plan, Turn
from kvrelay.engine.sampler import next_draw, scoring_draw
from kvrelay.engine.scheduler import Capacity
from kvrelay_kernels.batch import Batch, Rows, Span
from kvrelay_kernels.draw import Draw, Pick
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import Kernels, QueuingKernels


class Model(Protocol):
    vocabulary: int
    numerics: str
    """What, beside the kernels, decides its bits."""
    short_context: int
    """As `Rope.short_context`."""

    def record(self, batch: Batch, outputs: Batch, logits: torch.Tensor) -> Callable[[], None]:
        """Returns a step. `outputs` holds those rows of `batch` whose logits are wanted."""


class Step(NamedTuple):
    """What every rank needs of a plan."""

    copies: Sequence[Sequence[int]]
    rows: Rows
    outputs: Rows


class Runner:
    """Every buffer is made here, at the size of the largest step, so steps allocate none."""

    def __init__(self, model: Model, kernels: Kernels, cache: KvCache, capacity: Capacity) -> None:
        self.kernels = kernels
        self.cache = cache
        self.vocabulary = model.vocabulary
        self.numerics = kernels.numerics + model.numerics
        self.short_context = model.short_context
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
                more_rotations=model.short_context,
            )
            for max_rows in (rows, output_rows)
        )
        self.logits = resident_zeros((output_rows, self.vocabulary), torch.float32, kernels.device)
        self._forward = model.record(self._batch, self._outputs, self.logits)
        self.tell_followers: Callable[[Step], None] | None = None
        self._launched: Plan | None = None

    def run(self, plan: Plan, following: Plan | None = None) -> list[list[Pick | None]]:
        """For each chunk, a pick for each scored position and then for each draw.

        `following` needs `QueuingKernels`. It is under way on return, so run it next.
        """
        if plan is not self._launched:
            self.launch(self._prepare(plan))
        self._launched = following
        if following:
            picks = iter(self._sample_and_go_on(plan, following))
        else:
            picks = iter(self.sample(list(_draws(plan))))
        return [list(itertools.islice(picks, len(c.scored) + len(c.draws))) for c in plan.chunks]

    def sample(self, draws: Sequence[Draw]) -> list[Pick | None]:
        return self.kernels.sample(self.logits, draws)

    def launch(self, step: Step) -> None:
        if self.tell_followers:
            self.tell_followers(step)
        for source, target in step.copies:
            self.cache.copy_block(source, target)
        self._batch.take(step.rows)
        self._outputs.take(step.outputs)
        self._forward()

    def warm_up(self) -> None:
        """One short step is enough: on its first run each op takes the scratch for its largest."""
        job = Job(Part.WHOLE, [0], Sampling(max_tokens=1, temperature=1, top_logprobs=1))
        self.run(Plan((), [Chunk(job, None, job.prompt, 0, [0], [Turn(0, ())])]))

    def _sample_and_go_on(self, plan: Plan, following: Plan) -> list[Pick | None]:
        """Both only decode, so each chunk is one row and one draw."""
        wait = cast(QueuingKernels, self.kernels).queue_sample(self.logits, list(_draws(plan)))
        step, tokens = self._prepare(following), [~index for index in range(len(plan.chunks))]
        if self.tell_followers:  # Only this rank's device knows what is drawn.
            tokens = [pick.token if pick else 0 for pick in wait()]
        drawn = {(c.job, c.choice): token for c, token in zip(plan.chunks, tokens, strict=True)}
        step.rows.fields[0] = [drawn.get((c.job, c.choice), c.tokens[0]) for c in following.chunks]
        self.launch(step)
        return wait()

    def _prepare(self, plan: Plan) -> Step:
        outputs: list[Span] = []
        sources: list[int] = []
        rows = 0
        for chunk in plan.chunks:
            if wanted := len(chunk.scored) + chunk.draw_rows:
                scored = chunk.scored
                first = scored.start - 1 - chunk.start if scored else len(chunk.tokens) - wanted
                sources += range(rows + first, rows + first + wanted)
                outputs.append(self._span(chunk, first, wanted))
            rows += len(chunk.tokens)
        arranged = self._outputs.arrange(outputs, sources)
        if len(sources) == rows:
            return Step(plan.copies, arranged, arranged)
        spans = [self._span(chunk, 0, len(chunk.tokens)) for chunk in plan.chunks]
        return Step(plan.copies, self._batch.arrange(spans), arranged)

    def _span(self, chunk: Chunk, first: int, count: int) -> Span:
        """A request keeps one set of LongRoPE factors throughout, since its KV cannot change."""
        is_short = len(chunk.job.prompt) + chunk.job.sampling.max_tokens <= self.short_context
        tokens, start = chunk.tokens[first : first + count], chunk.start + first
        return Span(tokens, start, chunk.blocks, self._batch.max_context if is_short else 0)


def _draws(plan: Plan) -> Iterator[Draw]:
    row = 0
    for chunk in plan.chunks:
        yield from (scoring_draw(chunk.job, at, row + i) for i, at in enumerate(chunk.scored))
        row += len(chunk.scored)
        for order, turn in enumerate(chunk.draws):
            yield next_draw(chunk.job, turn, row + min(order, chunk.drafts))
        row += chunk.draw_rows
