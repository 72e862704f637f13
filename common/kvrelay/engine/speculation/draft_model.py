"""Drafts with a smaller model, whose KV lies under the same block numbers in a pool of its own."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from kvrelay.engine.footprint import Footprint
from kvrelay.engine.job import Job
from kvrelay.engine.plan import Chunk, Plan, Turn
from kvrelay.engine.runner import Runner
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.speculation.speculator import Stream
from kvrelay.engine.step_cost import StepCost
from kvrelay_kernels.draw import Draw, Pick
from kvrelay_kernels.ops import Kernels

LEAST_CATCH_UP = 16
LIKELY_ANSWER = 256  # Tokens, over which catching up has to pay.


class _DraftRunner(Runner):
    """A request's options name the target's tokens, and this vocabulary may be of another size."""

    def sample(self, draws: Sequence[Draw]) -> list[Pick | None]:
        return super().sample(list(map(self._fitted, draws)))

    def _fitted(self, draw: Draw) -> Draw:
        size, mask_bytes = self.vocabulary, (self.vocabulary + 7) // 8
        return replace(
            draw,
            penalized=[token for token in draw.penalized if token < size],
            shifts={token: shift for token, shift in draw.shifts.items() if token < size},
            allowed=draw.allowed and draw.allowed[:mask_bytes].ljust(mask_bytes, b"\0"),
            top_logprobs=None,
        )


class ModelDrafter:
    """It notes which token each slot was computed for, so no one need tell it when a block is
    shared, copied or reused. Being wrong about that costs only a draft.
    """

    def __init__(
        self, footprint: Footprint, kernels: Kernels, scheduler: Scheduler, target_vocabulary: int
    ) -> None:
        self._target_vocabulary = target_vocabulary
        self._context = min(footprint.shape.context, scheduler.capacity.max_context)
        [rank], capacity = footprint.ranks, replace(scheduler.capacity, max_context=self._context)
        model = footprint.loader.load(kernels, rank)
        self.runner = _DraftRunner(model, kernels, footprint.new_cache(rank, capacity), capacity)
        self._scheduler = scheduler
        self._held = np.full((capacity.blocks, capacity.block_size), -1, np.int32)
        self._known = WeakKeyDictionary[Stream, int]()  # What need not be looked at again.
        self._cost = StepCost()

    def prospect(self, job: Job, stream: Stream, streams: int) -> tuple[float, float]:
        generated = stream.choice.generated
        if (length := len(job.prompt) + len(generated)) >= self._context:
            return 0, 0
        if stream not in self._known:
            self._known[stream] = self._first_lacking(stream, [*job.prompt, *generated])
        left = min(job.sampling.max_tokens - len(generated), LIKELY_ANSWER)
        catching_up = self._cost.per_token * (length - self._known[stream]) / left
        return stream.hits_or_hope, self._cost.seconds(streams) / streams + catching_up

    def draft(self, wanted: Mapping[Stream, tuple[Job, int]]) -> Mapping[Stream, Sequence[int]]:
        drafts: dict[Stream, list[int]] = {stream: [] for stream in wanted}
        going, budget = list(wanted), self._catch_up_budget(len(wanted))
        while going:
            chunks = []
            for stream in going:
                chunks.append(self._next_chunk(wanted[stream][0], stream, drafts[stream], budget))
                budget -= len(chunks[-1].tokens) - 1
            began = time.perf_counter()
            picks = self.runner.run(Plan((), chunks))
            self._cost.observe(sum(len(c.tokens) for c in chunks), time.perf_counter() - began)
            drawn = {
                stream: own[0]
                for stream, own in zip(going, picks, strict=True)
                if own and own[0] and own[0].token < self._target_vocabulary
            }
            for stream, pick in drawn.items():
                drafts[stream].append(pick.token)
            going = [
                stream
                for stream, chunk in zip(going, chunks, strict=True)
                if stream in drawn
                and len(drafts[stream]) < wanted[stream][1]
                and chunk.start + len(chunk.tokens) < self._context
            ]
        return drafts

    def _catch_up_budget(self, streams: int) -> int:
        """About one more step's time, so that no stream waits long for another's prompt."""
        step = self._scheduler.policy.cost.seconds(streams)
        tokens = int(step / self._cost.per_token) if self._cost.steps else 0
        return min(max(tokens, LEAST_CATCH_UP), self._scheduler.capacity.chunk_tokens)

    def _next_chunk(self, job: Job, stream: Stream, draft: list[int], budget: int) -> Chunk:
        """From the first token that the pool lacks. It draws only if it reaches the last."""
        generated, blocks = stream.choice.generated + draft, stream.choice.blocks
        tokens = [*job.prompt, *generated]
        start = self._first_lacking(stream, tokens)
        end = min(start + budget + 1, len(tokens))
        size = self._held.shape[1]
        for position in range(start, end):
            self._held[blocks[position // size], position % size] = tokens[position]
        self._known[stream] = min(end, len(tokens) - len(draft))
        draws = [Turn(stream.index, generated)] if end == len(tokens) else []
        # A token that this model lacks is read as token 0, which can only make the draft worse.
        known = [token if token < self.runner.vocabulary else 0 for token in tokens[start:end]]
        return Chunk(job, stream.index, known, start, blocks, draws)

    def _first_lacking(self, stream: Stream, tokens: Sequence[int]) -> int:
        """The last token counts as lacking, since its logits are needed."""
        size, blocks = self._held.shape[1], stream.choice.blocks
        start = min(self._known.get(stream, 0), len(tokens) - 1)
        held = self._held[blocks[start // size :]].ravel()[start % size :]
        unchecked = tokens[start:-1]
        return start + int(np.append(held[: len(unchecked)] != unchecked, True).argmax())
