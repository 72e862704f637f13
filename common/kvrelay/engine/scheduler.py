"""Decides who holds blocks and what each step computes. No I/O, clock or tensors.

A job waits, is admitted with every block that its known tokens need, gets its prompt's KV
(computed here or received), and then grows a token a step. `plan` and `record` alternate;
any other call may come between them. What happened is left in `notes`.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvrelay.engine.job import Admitted, Computed, Ended, Job, Note, Outcome, Part, Sampled, Scored
from kvrelay.engine.plan import SCORED_PER_STEP, Chunk, Plan, Turn
from kvrelay.engine.sampler import finish_of
from kvrelay.kv.pool import BlockPool, blocks_for
from kvrelay_kernels.draw import Pick


@dataclass(frozen=True)
class Capacity:
    blocks: int
    block_size: int
    max_context: int
    max_sequences: int
    chunk_tokens: int


@dataclass(eq=False)
class _Choice:
    generated: list[int]
    computed: int = 0
    """How many generated tokens have KV. A decoding choice lacks only its last."""
    blocks: list[int] = field(default_factory=list)
    allowed: bytes | None = None
    """Under a grammar, what may follow. The choice sits out the steps until that is known."""

    def append(self, token: int) -> None:
        self.generated.append(token)
        self.allowed = None


@dataclass(eq=False)
class _Request:
    job: Job
    choices: dict[int, _Choice]
    prompt_blocks: list[int] = field(default_factory=list)
    prompt_computed: int = 0

    @property
    def has_prompt(self) -> bool:
        return self.prompt_computed == len(self.job.prompt)

    @property
    def growing(self) -> dict[int, _Choice]:
        """The choices that need blocks of their own."""
        return self.choices if self.job.answers else {}

    @property
    def sequences(self) -> int:
        return max(len(self.growing), 1)

    def lacks_mask(self, choice: _Choice) -> bool:
        return bool(self.job.sampling.grammar) and choice.allowed is None


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = BlockPool(capacity.blocks)
        self.notes: list[Note] = []
        self.prompt_tokens_computed = 0
        self.tokens_generated = 0
        self.waiting: list[_Request] = []  # Both oldest first.
        self.running: list[_Request] = []
        self._requests: dict[Job, _Request] = {}
        self._copies: list[tuple[int, int]] = []
        self.stepping = False
        self._freed_mid_step: list[int] = []

    def submit(self, job: Job) -> None:
        """The job must fit an empty pool at its full length, or it would wait for ever."""
        choices = {index: _Choice(list(tokens)) for index, tokens in job.choices.items()}
        request = self._requests[job] = _Request(job, choices)
        bisect.insort(self.waiting, request, key=_age)
        self._admit()

    def cancel(self, job: Job) -> None:
        if request := self._requests.get(job):
            self._remove(request)
            self._admit()

    def stop_choice(self, job: Job, index: int) -> None:
        if (request := self._requests.get(job)) and index in request.choices:
            self._drop_choice(request, index)
            self._admit()

    def receive_prompt(self, job: Job) -> None:
        """The prompt's blocks now hold KV that another worker computed."""
        if request := self._requests.get(job):
            request.prompt_computed = len(job.prompt)
            self._fork(request)

    def receive_first_token(self, job: Job, index: int, token: int) -> None:
        request = self._requests.get(job)
        if request and (choice := request.choices.get(index)) and not choice.generated:
            choice.append(token)

    def unmasked(self) -> Iterator[tuple[Job, dict[int, list[int]]]]:
        """The choices that need `receive_mask`, each with its tokens so far."""
        for request in self.running:
            if request.job.sampling.grammar:
                lacking = {
                    index: choice.generated
                    for index, choice in request.choices.items()
                    if request.lacks_mask(choice) and (request.job.answers or not choice.generated)
                }
                if lacking:
                    yield request.job, lacking

    def receive_mask(self, job: Job, index: int, after_tokens: int, allowed: bytes) -> None:
        request = self._requests.get(job)
        choice = request.choices.get(index) if request else None
        if choice and len(choice.generated) == after_tokens:
            choice.allowed = allowed

    def fail(self, job: Job, outcome: Outcome, detail: str) -> None:
        if request := self._requests.get(job):
            self._end(request, outcome, detail)
            self._admit()

    def release(self, blocks: Sequence[int]) -> None:
        """Gives back a hold that was taken with `pool.share`."""
        self._release(blocks)
        self._admit()

    def queued_tokens(self) -> int:
        """Prompt tokens that are yet to be computed here."""
        own = (each for each in self._requests.values() if each.job.part is not Part.ANSWER)
        return sum(len(request.job.prompt) - request.prompt_computed for request in own)

    def is_waiting(self, job: Job) -> bool:
        return self._requests.get(job) in self.waiting

    def awaited_by(self, job: Job) -> str:
        """What the job needs next, in words."""
        request = self._requests.get(job)
        if request is None:
            return "its KV to be read"
        if request in self.waiting:
            return "admission"
        if not request.has_prompt:
            received = job.part is Part.ANSWER
            return "its prompt's KV" if received else f"prompt token {request.prompt_computed}"
        choices = request.choices.values()
        if any(self._missing(request, choice) for choice in choices):
            return "a free block"
        return "a decode step" if any(c.generated for c in choices) else "its first token"

    def plan(self) -> Plan | None:
        """The next step, or None while there is nothing to compute."""
        self._grow()
        self._admit()
        chunks: list[Chunk] = []
        budget, scores = self.capacity.chunk_tokens, SCORED_PER_STEP
        for request in self.running:
            if request.has_prompt:
                for chunk in self._answer_chunks(request, budget):
                    chunks.append(chunk)
                    budget -= len(chunk.tokens) - 1
            elif request.job.part is not Part.ANSWER:
                for chunk in _prompt_chunks(request, budget, scores):
                    chunks.append(chunk)
                    budget -= len(chunk.tokens)
                    scores -= len(chunk.scored)
        if not chunks and not self._copies:
            return None
        self.stepping = True
        copies, self._copies = self._copies, []
        self._release([block for copy in copies for block in copy])
        return Plan(copies, chunks)

    def record(self, plan: Plan, picks: Sequence[Sequence[Pick | None]]) -> None:
        """Takes a finished step's results, as `Runner.run` gives them."""
        self.stepping = False
        self._release(self._freed_mid_step)
        self._freed_mid_step = []
        for chunk, chunk_picks in zip(plan.chunks, picks, strict=True):
            if chunk.choice is None:
                self.prompt_tokens_computed += len(chunk.tokens)
            if request := self._requests.get(chunk.job):
                self._record_chunk(request, chunk, chunk_picks)
        self._admit()

    def _admit(self) -> None:
        """In order of age, with no overtaking, so that small requests cannot starve a large one."""
        if not self.waiting:
            return
        sequences = sum(request.sequences for request in self.running)
        owed = sum(self._missing(r, choice) for r in self.running for choice in r.growing.values())
        while self.waiting:
            request = self.waiting[0]
            sequences += request.sequences
            tables = self._own_block_counts(request)
            wanted = self._blocks_for(len(request.job.prompt)) + sum(tables)
            if sequences > self.capacity.max_sequences or wanted + owed > self.pool.free:
                return
            request.prompt_blocks = self.pool.allocate(wanted - sum(tables))
            for choice, count in zip(request.growing.values(), tables, strict=True):
                shared = request.prompt_blocks[: self._reach(request, choice) - count]
                choice.blocks = self.pool.share(shared) + self.pool.allocate(count)
            bisect.insort(self.running, self.waiting.pop(0), key=_age)
            self.notes.append(Admitted(request.job, request.prompt_blocks))

    def _own_block_counts(self, request: _Request) -> list[int]:
        """Choices share the prompt's full blocks. The first also takes over its partial one."""
        length = len(request.job.prompt)
        return [
            self._reach(request, choice)
            - (length // self.capacity.block_size if order else self._blocks_for(length))
            for order, choice in enumerate(request.growing.values())
        ]

    def _fork(self, request: _Request) -> None:
        """Gives each choice its own copy of the prompt's partial block."""
        last, source = len(request.prompt_blocks) - 1, request.prompt_blocks[-1]
        for choice in request.growing.values():
            if (target := choice.blocks[last]) != source:
                self.pool.share([source, target])
                self._copies.append((source, target))
        self._release(request.prompt_blocks)
        request.prompt_blocks = []

    def _grow(self) -> None:
        """Finds each choice a slot for its newest token. The youngest request gives way."""
        for request in self.running:  # Only entries after this one are ever removed.
            for choice in request.growing.values():
                if missing := self._missing(request, choice):
                    while self.pool.free < missing and self.running[-1] is not request:
                        self._end(self.running[-1], Outcome.PREEMPTED)
                    if self.pool.free >= missing:
                        choice.blocks += self.pool.allocate(missing)

    def _answer_chunks(self, request: _Request, budget: int) -> Iterator[Chunk]:
        """One token a choice. A resumed choice also replays earlier ones, out of the budget."""
        for index, choice in request.choices.items():
            if choice.generated and not (
                self._missing(request, choice) or request.lacks_mask(choice)
            ):
                tokens = choice.generated[choice.computed : choice.computed + budget + 1]
                budget -= len(tokens) - 1
                caught_up = choice.computed + len(tokens) == len(choice.generated)
                draws = [Turn(index, choice.generated, choice.allowed)] if caught_up else []
                start = len(request.job.prompt) + choice.computed
                yield Chunk(request.job, index, tokens, start, choice.blocks, draws)

    def _record_chunk(self, request: _Request, chunk: Chunk, picks: Sequence[Pick | None]) -> None:
        job = request.job
        if chunk.choice is None:
            request.prompt_computed += len(chunk.tokens)
            self.notes.append(Computed(job, request.prompt_computed))
            if request.has_prompt:
                self._fork(request)
        elif choice := request.choices.get(chunk.choice):
            choice.computed += len(chunk.tokens)

        sound = [pick for pick in picks if pick]
        if len(sound) < len(picks):
            self._end(request, Outcome.NOT_FINITE)
            return
        self.notes += (Scored(job, *each) for each in zip(chunk.scored, sound, strict=False))
        for (index, *_), pick in zip(chunk.draws, sound[len(chunk.scored) :], strict=True):
            if not (choice := request.choices.get(index)):
                continue
            position = len(job.prompt) + len(choice.generated)
            choice.append(pick.token)
            self.tokens_generated += 1
            finish = finish_of(job.sampling, index, choice.generated)
            self.notes.append(Sampled(job, index, position, pick, finish))
            if finish:
                self._drop_choice(request, index)
        if not job.answers and request.has_prompt and request.choices:
            self._end(request, Outcome.DONE)

    def _drop_choice(self, request: _Request, index: int) -> None:
        self._release(request.choices.pop(index).blocks)
        if not request.choices:
            self._end(request, Outcome.DONE)

    def _end(self, request: _Request, outcome: Outcome, detail: str = "") -> None:
        self._remove(request)
        self.notes.append(Ended(request.job, outcome, detail))

    def _remove(self, request: _Request) -> None:
        del self._requests[request.job]
        (self.running if request in self.running else self.waiting).remove(request)
        self._release(request.prompt_blocks)
        for choice in request.choices.values():
            self._release(choice.blocks)

    def _release(self, blocks: Sequence[int]) -> None:
        if self.stepping:  # The running step may still write to them.
            self._freed_mid_step += blocks
        else:
            self.pool.release(blocks)

    def _reach(self, request: _Request, choice: _Choice) -> int:
        """How many blocks a choice needs for its next step."""
        return self._blocks_for(len(request.job.prompt) + max(len(choice.generated), 1))

    def _missing(self, request: _Request, choice: _Choice) -> int:
        return self._reach(request, choice) - len(choice.blocks)

    def _blocks_for(self, tokens: int) -> int:
        return blocks_for(tokens, self.capacity.block_size)


def _age(request: _Request) -> int:
    return request.job.arrival


def _prompt_chunks(request: _Request, budget: int, scores: int) -> Iterator[Chunk]:
    """The next chunk, if the budgets allow one. The last waits for the masks that it draws with."""
    job, start = request.job, request.prompt_computed
    end, scored = min(start + budget, len(job.prompt)), range(0)
    if job.score_from is not None:
        first = max(job.score_from, start + 1)
        end = min(end, first - 1 + scores)
        scored = range(first, min(end + 1, len(job.prompt)))
    draws_now = end == len(job.prompt) and job.sampling.max_tokens
    unstarted = {i: c for i, c in request.choices.items() if draws_now and not c.generated}
    if start < end and not any(map(request.lacks_mask, unstarted.values())):
        draws = [Turn(index, (), choice.allowed) for index, choice in unstarted.items()]
        yield Chunk(job, None, job.prompt[start:end], start, request.prompt_blocks, draws, scored)
