"""Decides who holds blocks, and keeps each job's progress. No I/O, clock or tensors.

A job waits, is admitted with every block that its known tokens need, gets its prompt's KV
(found in the cache, received or computed), and then grows a token a step. Each plan is recorded
in turn, and any other call may come between the two. What happened is left in `notes`.
"""

import bisect
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvrelay.engine import seats
from kvrelay.engine.job import (
    Admitted,
    Computed,
    Ended,
    Job,
    Note,
    Outcome,
    Part,
    Reused,
    Sampled,
    Scored,
)
from kvrelay.engine.plan import Chunk, Plan
from kvrelay.engine.policy import Policy
from kvrelay.engine.request import Choice, Request
from kvrelay.engine.sampler import finish_of
from kvrelay.kv.pool import blocks_for
from kvrelay.kv.prefix_pool import PrefixPool
from kvrelay_kernels.draw import Pick

MOST_PASSED_IN_QUEUE = 16  # How far admission looks behind requests that do not fit.


@dataclass(frozen=True)
class Capacity:
    blocks: int
    block_size: int
    max_context: int
    max_sequences: int
    chunk_tokens: int


class Scheduler:
    def __init__(self, capacity: Capacity, policy: Policy | None = None) -> None:
        self.capacity = capacity
        self.policy = policy or Policy()
        self.pool = PrefixPool(capacity.blocks, capacity.block_size)
        self.notes: list[Note] = []
        self.prompt_tokens_computed = 0
        self.prompt_tokens_cached = 0
        self.tokens_generated = 0
        self.drafting = False
        self.waiting: list[Request] = []  # Both in order of rank.
        self.running: list[Request] = []
        self._requests: dict[Job, Request] = {}
        self._fetching: dict[Job, set[int]] = {}  # Paused jobs' blocks, which others could find.
        self._copies: list[tuple[int, int]] = []
        self._freed_mid_step = deque[list[int]]()  # For each plan that is yet to be recorded.

    @property
    def stepping(self) -> bool:
        return bool(self._freed_mid_step)

    def submit(self, job: Job) -> None:
        """The job must fit an empty pool, by `room_per_choice`, or it would wait for ever."""
        request = self._requests[job] = Request(job, self.capacity.block_size)
        while any(job.choices.values()) and request.holds_too_much(self.pool.total):
            request.park_last()  # A resume's choices may have outgrown the pool together.
        if job.part is Part.ANSWER and request.keys:
            least = self.capacity.chunk_tokens
            rivals = (each for each in self.running if each.job.priority <= job.priority)
            request.leader = next((r.job for r in rivals if r.would_bring(request, least)), None)
        bisect.insort(self.waiting, request, key=_rank)
        self._admit()

    def cancel(self, job: Job) -> None:
        """It admits no one, so that a job which is submitted in its place keeps its room."""
        if request := self._requests.get(job):
            self._remove(request)

    def stop_choice(self, job: Job, index: int) -> None:
        if (request := self._requests.get(job)) and index in request.choices:
            self._drop_choice(request, index)
            self._admit()

    def receive_prompt(self, job: Job, tokens: int) -> None:
        """The prompt's first `tokens` now have KV that came from elsewhere."""
        if request := self._requests.get(job):
            self.pool.fill(request.prompt_blocks, range(request.prompt_known, tokens))
            self._reuse(request, tokens)

    def proceed(self, job: Job) -> None:
        """Nothing more will come for a paused job, which computes the rest."""
        if request := self._requests.get(job):
            request.paused = False
            self._fetching.pop(job, None)

    def receive_first_token(self, job: Job, index: int, token: int) -> None:
        request = self._requests.get(job)
        if request and (choice := request.choices.get(index)) and not choice.generated:
            choice.append(token)

    def unmasked(self) -> Iterator[tuple[Job, dict[int, Choice]]]:
        """The choices that need `receive_masks`."""
        for request in self.running:
            if request.job.sampling.grammar:
                lacking = {
                    index: choice
                    for index, choice in request.choices.items()
                    if request.lacks_mask(choice) and (request.job.answers or not choice.generated)
                }
                if lacking:
                    yield request.job, lacking

    def receive_masks(
        self, job: Job, index: int, after_tokens: int, masks: Sequence[bytes]
    ) -> None:
        request = self._requests.get(job)
        choice = request.choices.get(index) if request else None
        if choice and len(choice.generated) == after_tokens:
            choice.masks = masks

    def make_room(self, request: Request, choice: Choice, drafts: int) -> int:
        """Gives a choice slots for as many drafts as spare blocks allow. Returns how many."""
        length, size = len(request.job.prompt) + len(choice.generated), self.capacity.block_size
        if (lacking := blocks_for(length + drafts, size) - len(choice.blocks)) > 0 and drafts:
            choice.blocks += self.pool.allocate(max(min(lacking, self.pool.free - self._owed()), 0))
        return max(min(drafts, len(choice.blocks) * size - length), 0)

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
        return sum(request.prompt_left for request in self._requests.values())

    def uncached_tokens(self, job: Job) -> int:
        """How many tokens of its prompt the pool lacks. The job need not have been submitted."""
        request = Request(job, self.capacity.block_size)
        found = self.pool.find(request.keys[: request.reusable_blocks], claimed_too=False)
        return len(job.prompt) - len(found) * request.block_size

    def is_waiting(self, job: Job) -> bool:
        return self._requests.get(job) in self.waiting

    def lacks_room(self, job: Job) -> bool:
        """It waits for blocks or a seat, and not for a prefix that another job is bringing."""
        return self.is_waiting(job) and not self._prefix_is_on_its_way(self._requests[job])

    def is_answering(self, job: Job) -> bool:
        """It is past its prompt and its first tokens."""
        request = self._requests.get(job)
        return bool(request and request.is_answering)

    def awaited_by(self, job: Job) -> str:
        """What an admitted job needs next, in words."""
        request = self._requests.get(job)
        if request is None:
            return "its KV to be read"
        if not request.has_prompt:
            received = job.part is Part.ANSWER
            return "its prompt's KV" if received else f"prompt token {request.prompt_known}"
        choices = request.choices.values()
        if any(request.missing(choice) for choice in choices):
            return "a free block"
        return "a decode step" if any(c.generated for c in choices) else "its first token"

    def plan(self) -> Plan | None:
        """The next step, or None while there is nothing to compute."""
        self._grow()
        self._admit()
        for request in self.running:
            if request.prompt_left:  # Others with its prefix may have computed some.
                self._reuse(request, self._known(request))
        limits = self.capacity.chunk_tokens, self.capacity.max_sequences
        return self._begin(self.policy.chunks(self.running, *limits))

    def plan_following(self, current: Plan) -> Plan | None:
        """The step after one that is not recorded yet, if both do nothing but decode.

        It takes every choice to go on. A token that `current` is to draw is left to the runner.
        """
        plain = (c for c in current.chunks if c.choice is not None and c.draw_rows == 1)
        drawing = {(chunk.job, chunk.choice) for chunk in plain}
        if len(drawing) < len(current.chunks) or not all(r.only_decodes for r in self.running):
            return None
        if sum(request.sequences for request in self.running) > self.capacity.max_sequences:
            return None
        chunks = []
        for request in self.running:
            for index, choice in request.growing.items() if request.has_prompt else ():
                if chunk := request.next_token_chunk(index, (request.job, index) in drawing):
                    if chunk.start == len(choice.blocks) * request.block_size:
                        if not self.pool.free:
                            return None
                        choice.blocks += self.pool.allocate(1)
                    chunks.append(chunk)
        return self._begin(chunks)

    def record(self, plan: Plan, picks: Sequence[Sequence[Pick | None]]) -> None:
        """Takes a finished step's results, as `Runner.run` gives them."""
        for chunk, chunk_picks in zip(plan.chunks, picks, strict=True):
            if chunk.choice is None:  # Even if its job has gone: another may share the blocks.
                self.prompt_tokens_computed += len(chunk.tokens)
                self.pool.fill(chunk.blocks, range(chunk.start, chunk.start + len(chunk.tokens)))
            if request := self._requests.get(chunk.job):
                self._record_chunk(request, chunk, chunk_picks)
        self.pool.release(self._freed_mid_step.popleft())
        self._admit()

    def _begin(self, chunks: Sequence[Chunk]) -> Plan | None:
        if not chunks and not self._copies:
            return None
        copies, self._copies = self._copies, []
        self._freed_mid_step.append([block for copy in copies for block in copy])
        return Plan(copies, chunks)

    def _admit(self) -> None:
        """In order of rank. One that does not fit lets smaller ones by, up to its own size."""
        if not self.waiting:
            return
        most = self.capacity.max_sequences
        unclaimed = most - sum(seats.claim(request, most) for request in self.running)
        owed = self._owed()
        ahead: list[Request] = []
        for request in list(self.waiting):
            if unclaimed <= 0 or len(ahead) == MOST_PASSED_IN_QUEUE:
                break
            if self._prefix_is_on_its_way(request):
                continue
            may_pass = all(each.overtaken_by + request.size < each.size for each in ahead)
            if may_pass and self._place(request, owed):
                unclaimed -= seats.claim(request, most)
                self.waiting.remove(request)
                for each in ahead:
                    each.overtaken_by += request.size
            else:
                ahead.append(request)

    def _owed(self) -> int:
        """The blocks that running choices need for their next step."""
        return sum(r.missing(choice) for r in self.running for choice in r.growing.values())

    def _prefix_is_on_its_way(self, request: Request) -> bool:
        """If so it waits, and then fetches only what follows."""
        if request.leader in self._requests and not self._requests[request.leader].has_prompt:
            return True
        found = self._find(request) if self._fetching else ()
        return not all(blocks.isdisjoint(found) for blocks in self._fetching.values())

    def _find(self, request: Request) -> list[int]:
        keys = request.keys[: request.reusable_blocks]
        return self.pool.find(keys, claimed_too=request.job.part is not Part.ANSWER)

    def _place(self, request: Request, owed: int) -> bool:
        """Gives a request all of its blocks, if that leaves those owed to others."""
        job, pool, found = request.job, self.pool, self._find(request)
        new = blocks_for(len(job.prompt), pool.block_size) - len(found)
        tables = request.own_block_counts()
        if pool.idle_among(found) + new + sum(tables) + owed > pool.free:
            return False
        blocks = request.prompt_blocks = pool.share(found) + pool.allocate(new)
        if job.part is not Part.ANSWER:  # A transfer is not to be trusted until it has ended.
            claimed = slice(len(found), request.reusable_blocks)
            pool.claim(blocks[claimed], request.keys[claimed])
            if request.paused:
                self._fetching[job] = set(blocks[claimed])
        for choice, count in zip(request.growing.values(), tables, strict=True):
            choice.blocks = pool.share(blocks[: request.reach(choice) - count])
            choice.blocks += pool.allocate(count)
        bisect.insort(self.running, request, key=_rank)

        known = self._known(request)
        follows_another = known < len(found) * pool.block_size
        lacking = range(known, known if follows_another else request.reusable)
        self.notes.append(Admitted(job, blocks, lacking, request.keys))
        self._reuse(request, known)
        return True

    def _known(self, request: Request) -> int:
        return self.pool.known(request.prompt_blocks, request.prompt_known, request.reusable_blocks)

    def _reuse(self, request: Request, tokens: int) -> None:
        if tokens > request.prompt_known:
            if request.prompt_left:
                self.prompt_tokens_cached += tokens - request.prompt_known
            self.notes.append(Reused(request.job, tokens))
            self._advance(request, tokens)

    def _advance(self, request: Request, tokens: int) -> None:
        full = slice(request.prompt_known // request.block_size, tokens // request.block_size)
        self.pool.cache(request.prompt_blocks[full], request.keys[full])
        request.prompt_known = tokens
        if request.has_prompt:
            self._fork(request)

    def _fork(self, request: Request) -> None:
        """Gives each choice its own copy of the prompt's partial block."""
        last, source = len(request.prompt_blocks) - 1, request.prompt_blocks[-1]
        for choice in request.growing.values():
            if (target := choice.blocks[last]) != source:
                self.pool.share([source, target])
                self._copies.append((source, target))
        self._release(request.prompt_blocks)
        request.prompt_blocks = []

    def _grow(self) -> None:
        """Finds each choice a slot for its newest token."""
        pool = self.pool
        for request in self.running:  # Only entries after this one are ever removed.
            if self.waiting and request.holds_too_much(pool.total):
                self._release(request.park_last())
            request.unpark_first(pool.total, 0 if self.waiting else pool.free)
            for choice in request.growing.values():
                while (missing := request.missing(choice)) > pool.free:
                    if not self._free_some_for(request):
                        break
                if 0 < missing <= pool.free:
                    choice.blocks += pool.allocate(missing)

    def _free_some_for(self, request: Request) -> bool:
        """Its own extra choices give way if they hold too much, and otherwise the last in rank."""
        if request.holds_too_much(self.pool.total):
            self._release(request.park_last())
        elif self.running[-1] is not request:
            self._end(self.running[-1], Outcome.PREEMPTED)
        else:
            return False
        return True

    def _record_chunk(self, request: Request, chunk: Chunk, picks: Sequence[Pick | None]) -> None:
        rejected = chunk.drafts - (accepted := chunk.accepted(picks))
        picks, draws = picks[: len(picks) - rejected], chunk.draws[: len(chunk.draws) - rejected]
        job, sound = request.job, [pick for pick in picks if pick]
        if len(sound) < len(picks) and chunk.drafts:  # A draft's own KV may be the cause.
            for each in request.choices.values():
                each.draft = ()
            return
        if len(sound) < len(picks):
            self.pool.spoil(chunk.blocks)
            self._end(request, Outcome.NOT_FINITE)
            return
        if chunk.choice is None:
            self.notes.append(Computed(job, chunk.start + len(chunk.tokens)))
            self._advance(request, chunk.start + len(chunk.tokens))
        elif choice := request.choices.get(chunk.choice):
            count = len(chunk.tokens) - chunk.drafts
            tokens = choice.generated[choice.computed : choice.computed + count]
            tokens += chunk.tokens[count : count + accepted]
            choice.computed += len(tokens)
            if choice.chain and (keys := choice.chain.extend(tokens)):
                self.pool.cache(choice.blocks[choice.chain.depth - len(keys) :], keys)

        self.notes += (Scored(job, *each) for each in zip(chunk.scored, sound, strict=False))
        for (index, *_), pick in zip(draws, sound[len(chunk.scored) :], strict=True):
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

    def _drop_choice(self, request: Request, index: int) -> None:
        self._release(request.choices.pop(index).blocks)
        if not request.choices:
            self._end(request, Outcome.DONE)

    def _end(self, request: Request, outcome: Outcome, detail: str = "") -> None:
        self._remove(request)
        self.notes.append(Ended(request.job, outcome, detail))

    def _remove(self, request: Request) -> None:
        del self._requests[request.job]
        self._fetching.pop(request.job, None)
        (self.running if request in self.running else self.waiting).remove(request)
        self._release(request.prompt_blocks)
        for choice in request.choices.values():
            self._release(choice.blocks)

    def _release(self, blocks: Sequence[int]) -> None:
        if self.stepping:  # The steps under way may still write to them.
            self._freed_mid_step[-1] += blocks
        else:
            self.pool.release(blocks)


def _rank(request: Request) -> int:
    return request.job.rank
