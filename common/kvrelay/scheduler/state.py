"""How far a request has got in the scheduler."""

from collections.abc import Iterable, Mapping

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.prompt import PromptBlocks
from kvrelay.scheduler.media import PromptMedia
from kvrelay.scheduler.output import Choice, Chunk
from kvrelay.scheduler.request import EngineRequest


def blocks_of(request: EngineRequest, cache: CacheManager, length: int = 0) -> PromptBlocks:
    """For the request's prompt, or for only so many of its tokens. None is allocated yet."""
    media_keys = [(each.tiles[0].start, each.key) for each in request.media]
    tokens = request.prompt[:length] if length else request.prompt
    reusable = length - 1 if length else request.reusable
    return PromptBlocks(
        cache, tokens, request.cache_root, reusable, request.computes_from, media_keys
    )


class RequestState:
    """Covers the prompt and each choice's first token. Decode extends it to whole answers."""

    def __init__(self, request: EngineRequest, cache: CacheManager) -> None:
        self.request = request
        self.prompt = blocks_of(request, cache)
        # The next request may well ask another question about the same pictures.
        self.prompt.table.branch_points.update(each.tiles[-1].end for each in request.media[-1:])
        self.media = PromptMedia(request.media)
        self.prompt.table.retention = request.retention
        self.prompt_left = len(request.prompt) - request.computes_from
        """How many prompt tokens are yet to be computed here."""
        self.in_flight = 0
        """How many of those are in steps that are under way."""
        indices = request.choices if request.sampling.max_tokens else ()
        self.choices: Mapping[int, Choice] = {index: Choice(request, index) for index in indices}
        self.constrained = bool(request.sampling.grammar)
        self.paused = request.paused
        self.leader: tuple[EngineRequest, int] | None = None
        """Another request, and the length of their common prefix, which this one waits for."""
        self.overtaken_by = 0
        """The sizes of all that were admitted ahead of their turn while this waited."""
        self.passed_over = 0
        """For how many steps in a row shorter prompts went first, while it led its tenant's."""

    def may_overtake(self, waiting: "Iterable[RequestState]") -> bool:
        """Each of those lets later requests go first, until their sizes add up to its own."""
        return all(each.overtaken_by + self.size < each.size for each in waiting)

    def overtake(self, waiting: "Iterable[RequestState]") -> None:
        for each in waiting:
            each.overtaken_by += self.size

    @property
    def has_prompt(self) -> bool:
        return self.prompt.computed == self.prompt.length

    @property
    def next_position(self) -> int:
        """Where its next chunk begins."""
        return self.prompt.computed + self.in_flight

    @property
    def computable(self) -> int:
        """How many of `prompt_left` come before the first medium that it is waiting for."""
        waiting = self.prompt.length - self.media.computable(self.prompt.length)
        return max(self.prompt_left - waiting, 0)

    def misses_media(self, hit: int) -> bool:
        """Whether, after a hit of so many tokens, it would compute a medium from its start."""
        return bool(self.prompt_left) and any(
            m.tiles[0].start >= hit for m in self.request.media[-1:]
        )

    @property
    def can_step(self) -> bool:
        """Whether it has the blocks for its shortest next chunk."""
        start = self.next_position
        return self.prompt.table.room >= start + self.media.shortest_chunk(start)

    @property
    def size(self) -> int:
        """About how many tokens it will hold."""
        return self.prompt.length

    @property
    def tokens_left(self) -> int:
        """About how many its tenant is yet to be charged for here."""
        return self.prompt_left

    def admit(self, hit: int, spare: int) -> bool:
        """Takes its blocks, unless that uses more than `spare`."""
        return self.prompt.admit(hit, spare)

    def proceed(self) -> None:
        self.paused = False

    def advance(self, tokens: int) -> None:
        """The prompt's first `tokens` have their KV."""
        self.prompt.advance(tokens)
        self.media.advance(tokens)
        self.prompt_left = self.prompt.length - max(tokens, self.request.computes_from)

    def blocks_wanted(self) -> int:
        """How many more blocks its next step needs."""
        prompt = self.prompt
        if not self.prompt_left or prompt.table.room >= prompt.length:
            return 0
        return prompt.table.lacking(prompt.computed, prompt.length)

    def awaiting_masks(self) -> dict[int, Choice]:
        """The choices that are to sample here, but lack their grammar's masks."""
        return {i: c for i, c in self.choices.items() if c.masks is None and not c.generated}

    def drop_choice(self, index: int) -> None:
        self.choices = {other: choice for other, choice in self.choices.items() if other != index}

    def release(self) -> None:
        self.prompt.table.truncate()

    def prompt_chunk(self, budget: int, scores: int, rows: int) -> Chunk | None:
        """The next, if the budgets for tokens and for scored tokens allow one.

        A tile that cannot be cut may exceed the budget, up to the `rows` that the step has left.
        """
        request, prompt = self.request, self.prompt
        start, scored = self.next_position, range(0)
        unstarted = [choice for choice in self.choices.values() if not choice.generated]
        # The last token is left until the masks have come, since its logits are sampled from.
        ready = prompt.length - any(choice.masks is None for choice in unstarted)
        if budget > 0:
            budget = min(max(budget, self.media.shortest_chunk(start)), rows)
        end = min(start + min(budget, self.computable - self.in_flight), ready, prompt.table.room)
        end = self.media.chunk_end(end)
        if request.score_from is not None:
            first = max(request.score_from, start + 1)
            end = min(end, first - 1 + scores)
            scored = range(first, min(end + 1, prompt.length))
        if start >= end:
            return None
        samples = [choice.sample() for choice in unstarted] if end == prompt.length else []
        tokens, tiles = request.prompt[start:end], self.media.between(start, end)
        return Chunk(request, None, tokens, start, prompt.table, samples, scored, tiles=tiles)
