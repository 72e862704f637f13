"""How far a job has got in the scheduler, and the chunks that would take it further."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvrelay.engine.job import Job, Part
from kvrelay.engine.plan import Chunk, Turn
from kvrelay.kv.keys import Chain
from kvrelay.kv.pool import blocks_for

LIKELY_ANSWER = 256  # Tokens. Most answers end far short of their max_tokens.


@dataclass(eq=False)
class Choice:
    generated: list[int]
    chain: Chain | None
    """Has taken every token with KV, if the choice's blocks are to be cached."""
    computed: int = 0
    """How many generated tokens have KV. A decoding choice lacks only its last."""
    blocks: list[int] = field(default_factory=list)
    draft: Sequence[int] | None = None
    """A guess at its next tokens, for which it has blocks. None until one has been considered."""
    masks: Sequence[bytes] = ()
    """Under a grammar: what may follow it, and then each allowed token of its draft.

    The choice sits out the steps until that is known.
    """
    parked: bool = False
    """It has given its answer's blocks back, and waits for other choices to finish."""

    @property
    def is_decoding(self) -> bool:
        return len(self.generated) == self.computed + 1 and not self.parked

    def turn(self, index: int, draft: Sequence[int] = ()) -> Turn:
        generated = [*self.generated, *draft] if draft else self.generated
        return Turn(index, generated, self.masks[len(draft)] if self.masks else None)

    def append(self, token: int) -> None:
        self.generated.append(token)
        self.draft, self.masks = None, ()


class Request:
    def __init__(self, job: Job, block_size: int) -> None:
        self.job = job
        self.block_size = block_size
        self._prompt_chain = chain = Chain(job.cache_root, block_size)
        self.keys = chain.extend(job.prompt) if job.cache_root else []
        caches = job.cache_root and job.caches_answer and job.answers
        self.choices = {
            index: Choice(list(tokens), chain.fork() if caches else None)
            for index, tokens in job.choices.items()
        }
        self.prompt_blocks: list[int] = []
        self.prompt_known = 0
        """How many of the prompt's tokens have KV."""
        self.paused = job.paused
        self.leader: Job | None = None
        """It is not admitted while this job is receiving their common prefix."""
        self.overtaken_by = 0
        """The sizes of all that were admitted ahead of their turn while this waited."""

    @property
    def has_prompt(self) -> bool:
        return self.prompt_known == len(self.job.prompt)

    @property
    def prompt_left(self) -> int:
        """How many prompt tokens are yet to be computed here."""
        return 0 if self.job.part is Part.ANSWER else len(self.job.prompt) - self.prompt_known

    @property
    def reusable(self) -> int:
        """How many prompt tokens may get their KV without being computed: those with no logits."""
        job = self.job
        return (
            len(job.prompt) if job.part is Part.ANSWER else (job.score_from or len(job.prompt)) - 1
        )

    @property
    def reusable_blocks(self) -> int:
        return min(self.reusable // self.block_size, len(self.keys))

    @property
    def growing(self) -> dict[int, Choice]:
        """The choices that need blocks of their own."""
        return self.choices if self.job.answers else {}

    @property
    def active(self) -> list[Choice]:
        """The growing choices that are not parked."""
        return [choice for choice in self.growing.values() if not choice.parked]

    @property
    def sequences(self) -> int:
        return max(len(self.active), 1)

    @property
    def size(self) -> int:
        """About how many tokens it will hold."""
        likely = min(self.job.sampling.max_tokens, LIKELY_ANSWER)
        answers = (max(len(choice.generated), likely) for choice in self.active)
        return len(self.job.prompt) + sum(answers)

    @property
    def is_answering(self) -> bool:
        return self.has_prompt and any(choice.generated for choice in self.growing.values())

    @property
    def is_streaming(self) -> bool:
        return self.has_prompt and any(choice.is_decoding for choice in self.choices.values())

    @property
    def only_decodes(self) -> bool:
        """It has no prompt to compute, no tokens to replay, and no mask to wait for."""
        replays = (c.parked or len(c.generated) > c.computed + 1 for c in self.choices.values())
        return not (self.prompt_left or self.job.sampling.grammar or any(replays))

    def would_bring(self, other: "Request", least: int) -> bool:
        """Whether this is to receive `least` of the other's tokens, and at most as many more."""
        common = max(self.prompt_known + least, len(self.job.prompt) - least)
        depth = blocks_for(common, self.block_size)
        last = slice(depth - 1, depth)
        return self.job.part is Part.ANSWER and [] != self.keys[last] == other.keys[last]

    def lacks_mask(self, choice: Choice) -> bool:
        return bool(self.job.sampling.grammar) and not choice.masks

    def reach(self, choice: Choice) -> int:
        """How many blocks a choice needs for its next step."""
        answer = 0 if choice.parked else max(len(choice.generated), 1)
        return blocks_for(len(self.job.prompt) + answer, self.block_size)

    def missing(self, choice: Choice) -> int:
        return max(self.reach(choice) - len(choice.blocks), 0)

    def own_block_counts(self) -> list[int]:
        """Choices share the prompt's full blocks. The first also takes over its partial one."""
        length, size = len(self.job.prompt), self.block_size
        return [
            self.reach(choice) - (length // size if order else blocks_for(length, size))
            for order, choice in enumerate(self.growing.values())
        ]

    def holds_too_much(self, pool_blocks: int) -> bool:
        """Whether several choices take over half of the blocks that the prompt leaves."""
        if len(self.choices) == 1 or len(active := self.active) <= 1:
            return False
        prompt = blocks_for(len(self.job.prompt), self.block_size)
        answers = sum(self.reach(choice) - prompt for choice in active)
        return 2 * answers > pool_blocks - prompt - len(self.choices)

    def park_last(self) -> list[int]:
        """Returns the blocks that the choice no longer needs. It will compute their KV again."""
        choice = self.active[-1]
        choice.parked, choice.draft, choice.masks = True, None, choice.masks[:1]
        kept = self.reach(choice)
        choice.blocks, freed = choice.blocks[:kept], choice.blocks[kept:]
        choice.computed = min(choice.computed, kept * self.block_size - len(self.job.prompt))
        if choice.chain:
            choice.chain = self._prompt_chain.fork()
            choice.chain.extend(choice.generated[: choice.computed])
        return freed

    def unpark_first(self, pool_blocks: int, spare_blocks: int) -> None:
        """If no other choice is left to go on, or if there is ample room for this one."""
        if choice := next((each for each in self.choices.values() if each.parked), None):
            choice.parked = False
            cramped = self.missing(choice) > spare_blocks or self.holds_too_much(pool_blocks)
            choice.parked = cramped and len(self.active) > 1

    def prompt_chunk(self, budget: int, scores: int) -> Chunk | None:
        """The next, if the budgets allow one. The last waits for the masks that it draws with."""
        job, start = self.job, self.prompt_known
        end, scored = min(start + budget, len(job.prompt)), range(0)
        if job.score_from is not None:
            first = max(job.score_from, start + 1)
            end = min(end, first - 1 + scores)
            scored = range(first, min(end + 1, len(job.prompt)))
        draws_now = end == len(job.prompt) and job.sampling.max_tokens
        unstarted = {i: c for i, c in self.choices.items() if draws_now and not c.generated}
        if start >= end or any(map(self.lacks_mask, unstarted.values())):
            return None
        draws = [choice.turn(index) for index, choice in unstarted.items()]
        return Chunk(job, None, job.prompt[start:end], start, self.prompt_blocks, draws, scored)

    def answer_chunks(self, budget: int, seats: int) -> Iterator[Chunk]:
        """One token a choice. A resumed choice also replays earlier ones, out of the budget.

        If there are more choices than seats, those that are furthest behind get them.
        """
        ready = [
            (index, choice)
            for index, choice in self.choices.items()
            if choice.generated
            and not (choice.parked or self.missing(choice) or self.lacks_mask(choice))
        ]
        if len(ready) > seats:
            ready = sorted(ready, key=lambda each: len(each[1].generated))[:seats]
        for index, choice in ready:
            tokens = choice.generated[choice.computed : choice.computed + budget + 1]
            budget -= len(tokens) - 1
            caught_up = choice.computed + len(tokens) == len(choice.generated)
            draws = [choice.turn(index)] if caught_up else []
            start = len(self.job.prompt) + choice.computed
            yield Chunk(self.job, index, tokens, start, choice.blocks, draws)

    def with_draft(self, chunk: Chunk, most: int) -> Chunk:
        """For one of `answer_chunks`."""
        assert chunk.choice is not None
        choice = self.choices[chunk.choice]
        most = min(most, len(choice.masks) - 1) if choice.masks else most
        if not (draft := (choice.draft or ())[:most]):
            return chunk
        draws = [choice.turn(chunk.choice, draft[:count]) for count in range(len(draft) + 1)]
        return chunk._replace(tokens=[*chunk.tokens, *draft], draws=draws, drafts=len(draft))

    def next_token_chunk(self, index: int, being_drawn: bool) -> Chunk | None:
        """For a decoding choice's newest token or, unless it is the last, the one being drawn."""
        choice = self.choices[index]
        count = len(choice.generated) + being_drawn
        if not 0 < count < self.job.sampling.most_tokens(index):
            return None
        start, turn = len(self.job.prompt) + count - 1, Turn(index, choice.generated)
        return Chunk(self.job, index, choice.generated[-1:], start, choice.blocks, [turn])
