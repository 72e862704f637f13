"""What every role's scheduler does: admission, prompts, preemption, and the results of steps.

A request waits, is admitted with its blocks, and gets its prompt's KV from the cache, from another
worker or by computing it. Each `schedule` is followed by an `update`, and any other call may come
between the two. That may be another `schedule`, which keeps a GPU or a pipeline busy. What happened
is left in `events`.
"""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kvrelay.cache.keys import group_key
from kvrelay.cache.manager import CacheManager
from kvrelay.cache.table import BlockTable
from kvrelay.scheduler.adapter_room import AdapterRoom
from kvrelay.scheduler.events import (
    Admitted,
    Computed,
    Ended,
    EngineEvent,
    Outcome,
    Reused,
    Sampled,
    Scored,
)
from kvrelay.scheduler.fair_share import FairShare, first_to_give_way, in_the_way_of
from kvrelay.scheduler.media import Embeddings
from kvrelay.scheduler.output import Choice, Chunk, Decodes, SchedulerOutput
from kvrelay.scheduler.prompts import PromptChunker
from kvrelay.scheduler.request import Adapter, EngineRequest
from kvrelay.scheduler.state import RequestState
from kvrelay.scheduler.step_cost import StepCost
from kvrelay_kernels.sampled import Logprobs, SamplerOutput

MOST_SKIPPED = 16  # How far admission looks behind requests that do not fit.
SPARE_STATES = 2  # Admission leaves room for so many snapshots, or a busy pool would take none.

State = TypeVar("State", bound=RequestState)


@dataclass(frozen=True)
class SchedulerOptions:
    """`--mixed-prefill` and its companions, as `EngineSettings` explains them."""

    mixed: str = "shared"
    gap_seconds: float = 0
    interleave: int | None = None
    most_per_prompt: int | None = None
    stages: int = 1
    adapters: int = 0
    adapter_parameters: int = 0
    """The running requests' adapters must fit within these two."""


@dataclass
class SchedulerContext:
    """What a worker's schedulers share, and so what it keeps through a change of role."""

    cache: CacheManager
    options: SchedulerOptions = SchedulerOptions()
    cost: StepCost = field(default_factory=StepCost)
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    tokens_generated: int = 0


class Scheduler(ABC, Generic[State]):
    def __init__(self, context: SchedulerContext) -> None:
        self.context, self.cache = context, context.cache
        self.capacity, self.pool = context.cache.capacity, context.cache.pool
        self.events: list[EngineEvent] = []
        self.waiting: list[State] = []  # Both are in queue order.
        self.running: list[State] = []
        self.states: dict[EngineRequest, State] = {}
        self._shares = FairShare()
        self._chunker = PromptChunker(context.options.most_per_prompt, self._shares)
        self._blocked: State | None = None  # The first that the last admission had no room for.
        self._adapter_room = AdapterRoom[State](0, 0, ())  # That of the last admission.
        # Rises when a request or a choice comes, goes, or gets on with its prompt.
        self._changes = 0
        self._at_admission = 0, 0  # That count, and the free blocks, at the last admission.
        self._must_drain = False  # Blocks are to be taken from a request that may be in a step.

    def submit(self, request: EngineRequest) -> None:
        """The request must fit the empty pool, by `longest_request`, or it would wait for ever."""
        backlog = *self.waiting, *(each for each in self.running if each.prompt_left)
        self._shares.raise_floor({each.request.tenant for each in backlog})
        state = self.states[request] = self._new_state(request)
        bisect.insort(self.waiting, state, key=_queue_order)
        self._changes += 1
        self.admit()

    def cancel(self, request: EngineRequest) -> None:
        """Frees its blocks without admitting a waiting request, so that its retry can take them."""
        if state := self.states.get(request):
            self._remove(state)

    def fail(self, request: EngineRequest, outcome: Outcome, detail: str) -> None:
        if state := self.states.get(request):
            self._end(state, outcome, detail)
            self.admit()

    def stop_choice(self, request: EngineRequest, index: int) -> None:
        if (state := self.states.get(request)) and index in state.choices:
            self._drop_choice(state, index)
            self.admit()

    def receive_prompt(self, request: EngineRequest, tokens: int, *, pulled: bool = False) -> None:
        """The prompt's first `tokens` now have KV from a lower tier, or `pulled` from a worker.

        On decode, tokens pulled from prefill are charged to the tenant. Otherwise decode's
        admission would divide prefill by the number of requests, and not by their tokens.
        """
        if (state := self.states.get(request)) and tokens > state.prompt.computed:
            if pulled and not state.prompt_left:
                self._shares.charge(request, tokens - state.prompt.computed)
            self._reuse(state, state.prompt.computed, tokens)

    def proceed(self, request: EngineRequest) -> None:
        """Nothing more will be fetched for a paused request, which computes the rest."""
        if state := self.states.get(request):
            state.proceed()
            self._changes += 1

    def media_needed(self, request: EngineRequest) -> list[int]:
        """The indices of those whose tokens will be computed here, and so need `receive_media`."""
        state = self.states.get(request)
        return state.media.needed() if state and state.prompt_left else []

    def receive_media(self, request: EngineRequest, index: int, embeddings: Embeddings) -> None:
        if state := self.states.get(request):
            state.media.receive(index, embeddings)
            self._changes += 1

    def may_await_media(self, request: EngineRequest, coming: Sequence[EngineRequest] = ()) -> bool:
        """Requests that wait for embeddings get half of the seats and of the pool at most.

        The rest is left for prompts that can be computed. `coming` count as admitted.
        """
        others = [*coming, *(s.request for s in self.running if s.computable < s.prompt_left)]
        seats, tokens = len(others) + 1, sum(len(each.prompt) for each in (request, *others))
        return not others or (
            2 * seats <= self.capacity.max_sequences and 2 * tokens <= self.capacity.tokens
        )

    def awaiting_masks(self) -> Iterator[tuple[EngineRequest, dict[int, Choice]]]:
        """The choices that need `receive_masks`."""
        for state in [each for each in self.running if each.constrained]:
            if choices := state.awaiting_masks():
                yield state.request, choices

    def receive_masks(
        self, request: EngineRequest, index: int, after_tokens: int, masks: Sequence[bytes]
    ) -> None:
        state = self.states.get(request)
        choice = state.choices.get(index) if state else None
        if choice and len(choice.generated) == after_tokens:
            choice.masks = masks

    def queued_tokens(self) -> int:
        """Prompt tokens that are yet to be computed here."""
        return sum([state.prompt_left for state in self.states.values()])

    def spare_blocks(self) -> int:
        """How many can be held for a moment, with a block to grow by left for each request."""
        return self.pool.free - self._blocks_wanted() - len(self.running)

    def adapters_in_use(self) -> set[Adapter]:
        return {each.request.adapter for each in self.running if each.request.adapter}

    def is_waiting(self, request: EngineRequest) -> bool:
        return self.states.get(request) in self.waiting

    def awaited_by(self, request: EngineRequest) -> str:
        """What an admitted request needs next, in words."""
        if not (state := self.states.get(request)):
            return "its KV to be read"
        if state.blocks_wanted():
            return "a free block"
        if state.prompt_left and not state.computable:
            return "an image's embeddings"
        if not state.has_prompt:
            return (
                f"prompt token {state.prompt.computed}" if state.prompt_left else "its prompt's KV"
            )
        started = any(choice.generated for choice in state.choices.values())
        return "a decode step" if started else "its first token"

    def schedule(self, batches: int = 1) -> SchedulerOutput | None:
        """The next step, or None while there is nothing to compute.

        While steps are under way, a prompt goes on from its last chunk. With pipeline stages the
        streams take turns in so many `batches`. With one stage, only one step may be under way, and
        streams go on from the tokens that it is sampling.
        """
        self._must_drain = False
        self._grow()
        self.admit()
        self._make_way()
        if self._must_drain:
            return None
        prompts = [state for state in self.running if state.prompt_left]
        decodes, chunks = self._select(prompts, batches)
        if not (decodes.choices or chunks or self.cache.copies):
            return None
        for chunk in chunks:
            if chunk.choice is None:
                self.states[chunk.request].in_flight += len(chunk.tokens)
        return SchedulerOutput.begin(self.cache, decodes, chunks)

    def update(self, output: SchedulerOutput, sampled: SamplerOutput) -> None:
        """Takes the results of the oldest step that is under way."""
        for chunk, indices in zip(output.chunks, output.sample_ranges(), strict=True):
            self._shares.charge(chunk.request, len(chunk.tokens) - chunk.drafts)
            if chunk.choice is None:
                self.context.prompt_tokens_computed += len(chunk.tokens)
            if state := self.states.get(chunk.request):
                self._update_chunk(state, chunk, sampled, indices)
        self.cache.end_step()
        self.admit()

    def admit(self) -> None:
        """Admits waiting requests, the least-served tenant's first.

        Later ones may pass a request that does not fit, until their tokens add up to its size.
        """
        # Looking up a prompt is slow, so it is repeated only if the answer may have changed.
        if self.waiting and (self._changes, self.pool.free) > self._at_admission:
            self._admit_into(self._unclaimed_seats())
            self._at_admission = self._changes, self.pool.free
        self.cache.is_short &= bool(self.waiting)

    @abstractmethod
    def _new_state(self, request: EngineRequest) -> State: ...

    @abstractmethod
    def _select(self, prompts: list[State], batches: int) -> tuple[Decodes, list[Chunk]]:
        """What the next step computes. `prompts` are the running requests that have one left."""

    @abstractmethod
    def _is_done(self, state: State) -> bool:
        """Whether a request that has just been stepped needs no more steps here."""

    def _seats_claimed(self, state: State) -> int:
        """How many of a step's `max_sequences` the request counts for at admission."""
        return 1

    def _would_follow(self, state: State, leader: State, common: int) -> bool:
        """Whether to wait for a running request that is about to have a common prefix."""
        return bool(state.prompt_left and leader.prompt_left)

    def _unclaimed_seats(self) -> int:
        return self.capacity.max_sequences - sum(map(self._seats_claimed, self.running))

    def _blocks_wanted(self) -> int:
        return sum(state.blocks_wanted() for state in self.running)

    def _admit_into(self, seats: int) -> None:
        wanted, skipped = self._blocks_wanted() if seats > 0 else 0, list[State]()
        lacking_media_room: list[State] = []  # They hold back only others that miss media.
        self._blocked, options = None, self.context.options
        self._adapter_room = AdapterRoom(options.adapters, options.adapter_parameters, self.running)
        for state in self._shares.admission_order(self.waiting, self.running):
            if seats <= 0 or len(skipped) == MOST_SKIPPED:
                self._blocked = self._blocked or state
                break
            if not self._adapter_room.has_room_for(state):
                continue
            if self._is_following(state) or self._find_leader(state, hit := state.prompt.find()):
                continue
            misses_media = state.misses_media(hit * self.capacity.block_size)
            if misses_media and not self.may_await_media(state.request):
                lacking_media_room += [state] * (len(lacking_media_room) < MOST_SKIPPED)
                continue
            if misses_media and not state.may_overtake(lacking_media_room):
                continue
            if not (state.may_overtake(skipped) and self._take_blocks(state, hit, wanted)):
                self._blocked = self._blocked or state
                skipped.append(state)
                continue
            seats -= self._seats_claimed(state)
            self._adapter_room.take(state)
            self._changes += 1
            self.waiting.remove(state)
            bisect.insort(self.running, state, key=_queue_order)
            state.overtake([*skipped, *lacking_media_room] if misses_media else skipped)
            self.events.append(Admitted(state.request, state.prompt))
            if hit:
                self._reuse(state, 0, state.prompt.computed)
        self.cache.is_short = bool(skipped)

    def _make_way(self) -> None:
        """Preempts for a tenant that holds too little, since long answers would keep it out."""
        while self.waiting and (victim := self._in_the_way()) and self._is_drained():
            self._end(victim, Outcome.PREEMPTED)
            self.admit()

    def _in_the_way(self) -> State | None:
        if victim := self._adapter_room.to_preempt(self.running):
            return victim
        if not (blocked := self._blocked):
            return None
        if self._unclaimed_seats() <= 0:
            seats = self.capacity.max_sequences
            return in_the_way_of(blocked, self.running, self._seats_claimed, seats)
        tokens = sum(each.size for each in (*self.running, blocked))
        return in_the_way_of(blocked, self.running, lambda each: each.size, tokens)

    def _take_blocks(self, state: State, hit: int, wanted: int) -> bool:
        """Unless that leaves fewer than `wanted`."""
        if self.running and state.request.cache_root:
            wanted += SPARE_STATES * self.capacity.state_blocks
        while not state.admit(hit, self.pool.free - wanted):
            if not self.cache.reclaim():
                return False
        return True

    def _is_following(self, state: State) -> bool:
        if state.leader:
            leader, common = self.states.get(state.leader[0]), state.leader[1]
            if not leader or leader.prompt.computed >= common:
                state.leader = None
        return bool(state.leader)

    def _find_leader(self, state: State, hit: int) -> bool:
        """Requests that arrive together compute or fetch their common prefix only once."""
        for other in self.running if hit < state.prompt.depth else ():
            common = 0 if other.has_prompt else state.prompt.common_tokens(other.prompt)
            gains = common > max(other.prompt.computed, hit * self.capacity.block_size)
            if gains and self._would_follow(state, other, common):
                other.prompt.table.branch_points.add(common)
                state.leader = other.request, common
                return True
        return False

    def _reuse(self, state: State, start: int, tokens: int) -> None:
        if state.prompt_left:
            self.context.prompt_tokens_cached += tokens - start
        self.events.append(Reused(state.request, tokens))
        state.prompt.table.slide(tokens)  # First, since the blocks that it skips were never filled.
        state.advance(tokens)
        self._changes += 1

    def _grow(self) -> None:
        """Gives each prompt's windows the blocks ahead, in place of those that they have left."""
        for state in [each for each in self.running if each.prompt_left]:
            prompt, table = state.prompt, state.prompt.table
            while state.request in self.states and table.room < prompt.length:
                grown = table.grow(state.next_position, prompt.length, self.pool.free)
                if grown or state.can_step or not self._free_blocks_for(state):
                    break

    def _free_blocks_for(self, state: State) -> bool:
        return self.cache.reclaim() or (self._is_drained() and self._preempt_for(state))

    def _is_drained(self) -> bool:
        """Whether no step is under way. If one is, no other is scheduled until it has ended."""
        self._must_drain |= self.cache.stepping
        return not self._must_drain

    def _preempt_for(self, state: State) -> bool:
        """Ends the running request that is first to give way, unless that is this one.

        Its gateway then submits it again, here or elsewhere.
        """
        if (victim := first_to_give_way(self.running)) is not state:
            self._end(victim, Outcome.PREEMPTED)
        return victim is not state

    def _update_chunk(
        self, state: State, chunk: Chunk, sampled: SamplerOutput, indices: range
    ) -> None:
        """For a chunk of the prompt."""
        if any(sampled.tokens[index] < 0 for index in indices):
            self._fail_not_finite(state, state.prompt.keys, state.prompt.table)
            return
        request, end = state.request, chunk.start + len(chunk.tokens)
        self.events.append(Computed(request, end))
        state.in_flight -= len(chunk.tokens)
        state.advance(end)
        self._changes += 1
        for position, index in zip(chunk.scored, indices, strict=False):
            self.events.append(Scored(request, position, sampled.logprobs[index]))
        for sample, index in zip(chunk.samples, indices[len(chunk.scored) :], strict=True):
            if choice := state.choices.get(sample.choice):
                self._append(state, choice, sampled.tokens[index], sampled.logprobs.get(index))
        if request in self.states and self._is_done(state):
            self._end(state, Outcome.DONE)

    def _append(self, state: State, choice: Choice, token: int, logprobs: Logprobs | None) -> None:
        position = state.prompt.length + len(choice.generated)
        self.events.append(
            event := Sampled([choice], [position], [token], {0: logprobs} if logprobs else {})
        )
        self.context.tokens_generated += 1
        self._take_token(choice, event, 0)

    def _take_token(self, choice: Choice, event: Sampled, index: int) -> None:
        choice.append(event.tokens[index])
        if finish := choice.request.sampling.finish_of(choice.index, choice.generated):
            event.finishes[index] = finish
            self._drop_choice(self.states[choice.request], choice.index)

    def _fail_not_finite(self, state: State, keys: Sequence[bytes], table: BlockTable) -> None:
        """Any of the sequence's KV may be the cause, even in blocks that its windows have left."""
        self._end(state, Outcome.NOT_FINITE)  # First, since that may add snapshots to the cache.
        groups = range(len(self.capacity.groups))
        self.pool.invalidate(group_key(key, group) for key in keys for group in groups)
        self.pool.invalidate(table.states.keys_used() if table.states else ())

    def _drop_choice(self, state: State, index: int) -> None:
        state.drop_choice(index)
        self._changes += 1
        if not state.choices:
            self._end(state, Outcome.DONE)

    def _end(self, state: State, outcome: Outcome, detail: str = "") -> None:
        self._remove(state)
        self.events.append(Ended(state.request, outcome, detail))

    def _remove(self, state: State) -> None:
        del self.states[state.request]
        (self.running if state in self.running else self.waiting).remove(state)
        state.release()
        self._blocked = None if self._blocked is state else self._blocked
        self._changes += 1


def _queue_order(state: RequestState) -> int:
    return state.request.queue_order
