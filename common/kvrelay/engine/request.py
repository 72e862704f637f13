"""How far a job has got in the scheduler, and the chunks that would take it further."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvrelay.engine.job import Job, Part
from kvrelay.engine.plan import Chunk, Turn
from kvrelay.kv.keys import Chain
from kvrelay.kv.pool import blocks_for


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

    @property
    def is_decoding(self) -> bool:
        return len(self.generated) == self.computed + 1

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
        chain = Chain(job.cache_root, block_size)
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
    def sequences(self) -> int:
        return max(len(self.growing), 1)

    @property
    def size(self) -> int:
        """The most tokens that it may hold."""
        return len(self.job.prompt) + len(self.growing) * self.job.sampling.max_tokens

    @property
    def is_answering(self) -> bool:
        return self.has_prompt and any(choice.generated for choice in self.growing.values())

    @property
    def is_streaming(self) -> bool:
        return self.has_prompt and any(choice.is_decoding for choice in self.choices.values())

    @property
    def only_decodes(self) -> bool:
        """It has no prompt to compute, no tokens to replay, and no mask to wait for."""
        replays = (len(c.generated) > c.computed + 1 for c in self.choices.values())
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
        return blocks_for(len(self.job.prompt) + max(len(choice.generated), 1), self.block_size)

    def missing(self, choice: Choice) -> int:
        return max(self.reach(choice) - len(choice.blocks), 0)

    def own_block_counts(self) -> list[int]:
        """Choices share the prompt's full blocks. The first also takes over its partial one."""
        length, size = len(self.job.prompt), self.block_size
        return [
            self.reach(choice) - (length // size if order else blocks_for(length, size))
            for order, choice in enumerate(self.growing.values())
        ]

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

    def answer_chunks(self, budget: int) -> Iterator[Chunk]:
        """One token a choice. A resumed choice also replays earlier ones, out of the budget."""
        for index, choice in self.choices.items():
            if choice.generated and not (self.missing(choice) or self.lacks_mask(choice)):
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
