"""Chunked prefill: divides a step's budget of tokens among the prompts."""

from collections.abc import Iterator, Sequence

from kvrelay.scheduler.fair_share import FairShare, by_tenant
from kvrelay.scheduler.output import SCORED_PER_STEP, Chunk
from kvrelay.scheduler.state import RequestState

MOST_STEPS_PASSED_OVER = 3  # Then the first in the queue goes first, however long it is.


class PromptChunker:
    def __init__(self, most_per_prompt: int | None, shares: FairShare) -> None:
        self._most_per_prompt, self._shares = most_per_prompt, shares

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
        for backlog, of_tenant in self._by_standing(ready):
            # A tenant that can fill steps of its own does not delay another's first token.
            if budget <= 0 or (ends_a_prompt and backlog > budget):
                continue
            for state in _in_turn(of_tenant, waiting):
                own = min(budget, self._most_per_prompt or budget)
                if not (chunk := state.prompt_chunk(own, scores, rows)):
                    continue
                # Once the step has a first token to give, no unfinished prompt lengthens it.
                is_last = len(chunk.tokens) == state.prompt_left - state.in_flight
                if is_last or not ends_a_prompt:
                    chunks.append(chunk)
                    ends_a_prompt |= is_last
                    budget, rows = budget - len(chunk.tokens), rows - len(chunk.tokens)
                    scores -= len(chunk.scored)
        return chunks

    def _by_standing(self, ready: list[RequestState]) -> Iterator[tuple[int, list[RequestState]]]:
        """Each tenant's prompts, and their tokens. Among equals, the lighter is first."""
        groups = by_tenant(ready)
        backlogs = {name: sum(each.prompt_left for each in own) for name, own in groups.items()}
        for name in sorted(groups, key=lambda name: (self._shares.standing(name), backlogs[name])):
            yield backlogs[name], groups[name]


def _in_turn(prompts: list[RequestState], waiting: Sequence[RequestState]) -> list[RequestState]:
    """One tenant's prompts, shortest first within a priority. The first in the queue is passed over
    for a few steps at most.

    A prompt whose prefix others wait for is as urgent as the most urgent of them.
    """
    states, first = {each.request: each for each in prompts}, prompts[0]
    urgency = {each: (each.request.priority, each.prompt_left) for each in prompts}
    for follower in waiting if prompts[1:] else ():
        if follower.leader and (leader := states.get(follower.leader[0])):
            left = follower.prompt.length - leader.prompt.computed
            urgency[leader] = min(urgency[leader], (follower.request.priority, left))
    shortest = sorted(prompts, key=urgency.__getitem__)
    if shortest[0] is first or first.passed_over == MOST_STEPS_PASSED_OVER:
        first.passed_over = 0
        return [first, *(each for each in shortest if each is not first)]
    first.passed_over += 1
    return shortest
