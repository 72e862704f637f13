"""Divides a step between the streams and the prompts, and among the prompts."""

from collections.abc import Sequence

from kvrelay.engine import seats
from kvrelay.engine.plan import SCORED_PER_STEP, Chunk
from kvrelay.engine.request import Request
from kvrelay.engine.step_cost import StepCost
from kvrelay.kv.pool import blocks_for

MOST_STEPS_PASSED_OVER = 3  # Then the oldest prompt goes first, however long it is.
SKIP_INTERLEAVE = 4
FAIR_AIM = 0.875  # Of the target, since half of all steps are slower than the fit says.
LEAST_FAIR_TOKENS = 16
LEAST_FAIR_STRETCH = 1.5  # Streams that miss the target by themselves still leave prompts time.


class Policy:
    def __init__(
        self,
        mixed: str = "shared",
        *,
        gap_seconds: float = 0,
        interleave: int | None = None,
        most_per_prompt: int | None = None,
    ) -> None:
        """The arguments are `--mixed-prefill` and its companions."""
        self.cost = StepCost()
        self._mixed = mixed
        self._gap_seconds = gap_seconds
        self._interleave = interleave or (SKIP_INTERLEAVE if mixed == "skip" else None)
        self.most_per_prompt = most_per_prompt
        self._prompt_steps = 0  # In a row, while there were streams.
        self._passed_over = 0

    def chunks(self, running: Sequence[Request], most_tokens: int, most_seats: int) -> list[Chunk]:
        """The next step's, for requests in order of rank."""
        shares = seats.share(running, most_seats)
        budget = min(self._budget(running, shares) or most_tokens, most_tokens)
        answers, owners = [], []
        for request, share in zip(running, shares, strict=True):
            for chunk in request.answer_chunks(budget, share) if request.has_prompt else ():
                answers.append(chunk)
                owners.append(request)
                budget -= len(chunk.tokens) - 1
        streams_turn = answers and self._prompt_steps == self._interleave
        prompts = [] if streams_turn else self._prompt_chunks(running, budget)
        self._prompt_steps = self._prompt_steps + 1 if prompts and answers else 0
        if prompts:
            return prompts if self._mixed == "skip" else answers + prompts
        replayed = sum(len(chunk.tokens) - 1 for chunk in answers)
        spare = min(most_tokens - replayed, SCORED_PER_STEP)
        for order, request in enumerate(owners):
            answers[order] = request.with_draft(answers[order], spare)
            spare -= answers[order].drafts
        return answers

    def _budget(self, running: Sequence[Request], shares: Sequence[int]) -> int | None:
        """How many tokens may join the streams' step, if that is less than a whole chunk."""
        if self._mixed in ("skip", "shared"):
            return None
        seated = zip(running, shares, strict=True)
        if not (streams := sum(share for request, share in seated if request.is_streaming)):
            return None
        if self._mixed != "fair":
            return int(self._mixed)
        alone = self.cost.seconds(streams)
        spare = max(FAIR_AIM * self._gap_seconds, LEAST_FAIR_STRETCH * alone) - alone
        return max(int(spare / self.cost.per_token) if alone else 0, LEAST_FAIR_TOKENS)

    def _prompt_chunks(self, running: Sequence[Request], budget: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        scores, ends_a_prompt, taken = SCORED_PER_STEP, False, set[int]()
        for request in self._in_turn([r for r in running if r.prompt_left and not r.paused]):
            most = min(budget, self.most_per_prompt or budget)
            if not (chunk := request.prompt_chunk(most, scores)):
                continue
            size, end = request.block_size, chunk.start + len(chunk.tokens)
            written = chunk.blocks[chunk.start // size : blocks_for(end, size)]
            is_last = len(chunk.tokens) == request.prompt_left
            # A first token waits for its whole step, which takes only what it can finish.
            if taken.isdisjoint(written) and (is_last or not ends_a_prompt):
                taken.update(written)
                chunks.append(chunk)
                ends_a_prompt |= is_last
                budget -= len(chunk.tokens)
                scores -= len(chunk.scored)
        return chunks

    def _in_turn(self, prompts: list[Request]) -> list[Request]:
        """The shortest go first within a priority, but the oldest is never passed over for long."""
        shortest = sorted(prompts, key=lambda each: (each.job.priority, each.prompt_left))
        if shortest[:1] == prompts[:1] or self._passed_over == MOST_STEPS_PASSED_OVER:
            self._passed_over = 0
            return prompts[:1] + [each for each in shortest if each is not prompts[0]]
        self._passed_over += 1
        return shortest
