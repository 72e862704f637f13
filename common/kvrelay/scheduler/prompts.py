"""Chunked prefill: divides a step's budget of tokens among the prompts."""

from collections.abc import Sequence

from kvrelay.scheduler.output import SCORED_PER_STEP, Chunk
from kvrelay.scheduler.state import RequestState

MOST_STEPS_PASSED_OVER = 3  # Then the first in the queue goes first, however long it is.


class PromptChunker:
    def __init__(self, most_per_prompt: int | None) -> None:
        self._most_per_prompt = most_per_prompt
        self._passed_over = 0

    def chunks(
        self,
        prompts: Sequence[RequestState],
        waiting: Sequence[RequestState],
        budget: int,
        rows: int,
    ) -> list[Chunk]:
        """`prompts` are the running requests that have prompt tokens left, in queue order.

        `rows` is the most that the step can take, which may be more than its budget.
        """
        chunks: list[Chunk] = []
        scores, ends_a_prompt = SCORED_PER_STEP, False
        ready = [each for each in prompts if each.computable > each.in_flight and not each.paused]
        for state in self._in_turn(ready, waiting):
            own = min(budget, self._most_per_prompt or budget)
            if not (chunk := state.prompt_chunk(own, scores, rows)):
                continue
            # Once the step has a first token to give, it is not lengthened by unfinished prompts.
            is_last = len(chunk.tokens) == state.prompt_left - state.in_flight
            if is_last or not ends_a_prompt:
                chunks.append(chunk)
                ends_a_prompt |= is_last
                budget, rows = budget - len(chunk.tokens), rows - len(chunk.tokens)
                scores -= len(chunk.scored)
        return chunks

    def _in_turn(
        self, prompts: list[RequestState], waiting: Sequence[RequestState]
    ) -> list[RequestState]:
        """Shortest first within a priority. The first in the queue is passed over for a few steps
        at most.

        A prompt whose prefix others wait for is as urgent as the most urgent of them.
        """
        states = {each.request: each for each in prompts}
        urgency = {each: (each.request.priority, each.prompt_left) for each in prompts}
        for follower in waiting if prompts[1:] else ():
            if follower.leader and (leader := states.get(follower.leader[0])):
                left = follower.prompt.length - leader.prompt.computed
                urgency[leader] = min(urgency[leader], (follower.request.priority, left))
        shortest = sorted(prompts, key=urgency.__getitem__)
        if shortest[:1] == prompts[:1] or self._passed_over == MOST_STEPS_PASSED_OVER:
            self._passed_over = 0
            return prompts[:1] + [each for each in shortest if each is not prompts[0]]
        self._passed_over += 1
        return shortest
