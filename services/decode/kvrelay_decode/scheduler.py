"""Decode's steps: a token for every stream, beside drafts, replays and any prompts of its own.

A stream is one choice that is being generated. To replay is to compute again the KV of tokens that
it generated earlier, after a resume or after it was parked.

The loops over streams run for each token of each of them, so they read only plain attributes, and
leave all else to the step in which a block fills or a stream ends.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import cast

from kvrelay.scheduler.events import Sampled
from kvrelay.scheduler.output import (
    MASK_WAS_LATE,
    SCORED_PER_STEP,
    Choice,
    Chunk,
    Decodes,
    SchedulerOutput,
)
from kvrelay.scheduler.request import EngineRequest
from kvrelay.scheduler.scheduler import Scheduler, SchedulerContext
from kvrelay_decode import seats
from kvrelay_decode.mixing import Mixing
from kvrelay_decode.state import AnswerState, Stream
from kvrelay_kernels.sampled import SamplerOutput


class DecodeScheduler(Scheduler[AnswerState]):
    def __init__(self, context: SchedulerContext) -> None:
        super().__init__(context)
        self._mixing = Mixing(context.options, context.cost)
        self._steady: tuple[int, SchedulerOutput] | None = None
        """The value of `_changes`, and a decode-only step that is reused until that changes."""
        self._in_flight = deque[SchedulerOutput]()
        self._sampling: dict[Choice, int] = {}
        """Streams whose next input token the running step is still sampling. Each maps to ~i, where
        i is its index among that step's samples. It is empty outside `schedule`.
        """

    def streams(self) -> list[Stream]:
        return [stream for state in self.running for stream in state.streams]

    def lacks_room(self, request: EngineRequest) -> bool:
        """It waits for blocks or a seat, and not for a prefix that another request is bringing."""
        return self.is_waiting(request) and not self.states[request].leader

    def receive_first_token(self, request: EngineRequest, index: int, token: int) -> None:
        state = self.states.get(request)
        if state and (stream := state.choices.get(index)) and not stream.generated:
            stream.append(token)
            state.refresh()
            self._changes += 1

    def make_room(self, stream: Stream, drafts: int) -> int:
        """Gives a stream room for as many of so many drafts as spare blocks allow."""
        self._changes += bool(drafts)
        if drafts and stream.length + drafts > stream.table.room:
            spare = self.pool.free - self._blocks_wanted()
            stream.table.grow(stream.position, stream.length + drafts, spare)
        return max(min(drafts, stream.table.room - stream.length), 0)

    def schedule(self, batches: int = 1) -> SchedulerOutput | None:
        """While the same streams only decode, each step is the last one moved on by a token."""
        if self._steady and self._steady[0] == self._changes and not self._in_flight:
            self._in_flight.append(self._steady[1].begin_again(self.cache))
            return self._in_flight[0]
        self._steady, has_stages = None, self.context.options.stages > 1
        if self._in_flight and not has_stages:
            decoding = self._in_flight[-1].decodes.choices
            # If its mask is late, a stream computes its token again, which a state does not allow.
            if self.capacity.state_blocks and any(each.constrained for each in self.running):
                return None
            self._sampling = {choice: ~index for index, choice in enumerate(decoding)}
        output, self._sampling = super().schedule(batches), {}
        if output:
            if not (has_stages or self._in_flight) and self._is_steady(output):
                self._steady = self._changes, output
            self._in_flight.append(output)
        return output

    def update(self, output: SchedulerOutput, sampled: SamplerOutput) -> None:
        self._in_flight.popleft()
        if streams := cast(Sequence[Stream], output.decodes.choices):
            positions = [position + 1 for position in output.decodes.positions]
            event = Sampled(streams, positions, sampled.tokens[: len(streams)], sampled.logprobs)
            self.events.append(event)
            for index, (stream, token) in enumerate(zip(streams, event.tokens, strict=True)):
                position = stream.length
                if position < stream.plain_until and token not in stream.final_tokens:
                    stream.generated.append(token)
                    stream.position, stream.length, stream.draft = position, position + 1, None
                else:
                    self._update_stream(stream, event, index)
            self._shares.charge_a_token_each([each.request for each in streams])
            self.context.tokens_generated += len(streams) - event.tokens.count(-1)
            if self._steady:
                decodes = output.decodes._replace(positions=positions, tokens=event.tokens)
                self._steady = self._steady[0], output._replace(decodes=decodes, joined=())
        super().update(output, sampled)
        if self._steady and self._steady[0] != self._changes:
            self._steady = None  # It would keep finished requests in memory.

    def _update_stream(self, stream: Stream, event: Sampled, index: int) -> None:
        """For a decoded token that may fill a block, or end its stream."""
        if stream.ended or event.tokens[index] == MASK_WAS_LATE:
            event.tokens[index] = -1
        elif event.tokens[index] < 0:
            self._fail_stream(stream)
        else:
            position = stream.position = stream.length
            size, table = self.capacity.block_size, stream.table
            if not position % size:
                stream.finish_blocks()
            if not stream.constrained:
                stream.plain_until = min(position - position % size + size, stream.final_position)
            self._take_token(stream, event, index)
            if self._steady and not stream.ended and position >= table.room:
                self._changes += not table.grow(position, position + 1, self.pool.free)

    def _is_steady(self, output: SchedulerOutput) -> bool:
        """Whether all streams decode, and no prompt, grammar or parking could change that."""
        others = (
            each.prompt_left
            or each.constrained
            or (each.may_park and (self.waiting or len(each.active) < len(each.choices)))
            for each in self.running
        )
        return not (output.chunks or any(others)) and 0 < len(output.slots) == len(self.streams())

    def _new_state(self, request: EngineRequest) -> AnswerState:
        return AnswerState(request, self.cache)

    def _is_done(self, state: AnswerState) -> bool:
        return state.has_prompt and not state.choices

    def _seats_claimed(self, state: AnswerState) -> int:
        return seats.claim(state, self.capacity.max_sequences) if state.may_park else 1

    def _would_follow(self, state: AnswerState, leader: AnswerState, common: int) -> bool:
        """A transfer is usable only once it has ended. So it is waited for only if it brings at
        least a chunk of the common prefix, and at most a chunk of other tokens. Those
        must not be an image's, which may take long to encode.
        """
        if state.prompt_left or leader.prompt_left:
            return super()._would_follow(state, leader, common)
        if any(each.tiles[0].start >= common for each in leader.request.media):
            return False
        least, prompt = self.capacity.chunk_tokens, leader.prompt
        as_urgent = leader.request.priority <= state.request.priority
        return as_urgent and common >= max(prompt.computed + least, prompt.length - least)

    def _grow(self) -> None:
        """Also allocates a block for each stream whose newest token has none."""
        super()._grow()
        for state in [each for each in self.running if each.may_park]:
            if self.waiting and state.holds_too_much() and self._is_drained():
                state.park_last()
            state.unpark_first(0 if self.waiting else self.pool.free)
        for stream in [each for each in self.streams() if each.length > each.table.room]:
            while not (stream.ended or stream.parked):
                grown = stream.table.grow(stream.position, stream.length, self.pool.free)
                if grown or not self._free_blocks_for(self.states[stream.request]):
                    break
        sampling = cast(Iterable[Stream], self._sampling)
        for stream in [each for each in sampling if each.length == each.table.room]:
            if not stream.ended and stream.length < stream.final_position:
                stream.table.grow(stream.length, stream.length + 1, self.pool.free)

    def _preempt_for(self, state: AnswerState) -> bool:
        """Its own extra choices give way first, if they hold too much."""
        if state.has_prompt and state.holds_too_much():
            state.park_last()
            return True
        return super()._preempt_for(state)

    def _select(self, prompts: list[AnswerState], batches: int) -> tuple[Decodes, list[Chunk]]:
        mixing, capacity = self._mixing, self.capacity
        sampling, busy = self._sampling, self._busy_streams()
        ready = [
            each
            for each in self.streams()
            if each.masks is not None
            and each.position + (each in sampling) < min(each.table.room, each.final_position)
        ]
        in_a_batch = -(-len(ready) // batches)
        ready = [each for each in ready if each not in busy] if busy else ready
        if len(ready) + len(prompts) > capacity.max_sequences:
            ready = seats.choose(self.running, set(ready), capacity.max_sequences)
        del ready[in_a_batch:]
        decoding = [each for each in ready if each.length == each.position + 1]
        budget = mixing.budget(len(decoding) or len(busy), capacity.chunk_tokens)
        chunks, beyond_budget = list[Chunk](), capacity.chunk_tokens - budget
        for stream in ready if len(decoding) < len(ready) else ():
            if not stream.is_decoding:
                chunks.append(stream.replay_chunk(budget))
                budget -= len(chunks[-1].tokens) - 1
        due = prompts and not (ready and mixing.is_streams_turn)
        of_prompts = (
            self._chunker.chunks(prompts, self.waiting, budget, budget + beyond_budget)
            if due
            else []
        )
        mixing.note_step(bool(of_prompts and ready))
        if of_prompts and mixing.excludes_streams:
            return Decodes(), of_prompts
        if not of_prompts and (drafts := self._draft_chunks(decoding, chunks)):
            decoding = [each for each in decoding if each not in drafts]
            chunks += drafts.values()
        tables = [each.table for each in decoding]
        positions = [each.position + (each in sampling) for each in decoding]
        tokens = [sampling.get(each) or each.generated[-1] for each in decoding]
        return Decodes(decoding, tables, positions, tokens), chunks + of_prompts

    def _busy_streams(self) -> set[Choice]:
        """Those that cannot go on until a step that is under way has ended."""
        busy = set[Choice]()
        for output in self._in_flight:
            busy.update(() if self._sampling else output.decodes.choices)
            for chunk in output.chunks:
                state = self.states.get(chunk.request)
                if state and chunk.choice in state.choices:
                    busy.add(state.choices[chunk.choice])
        return busy

    def _draft_chunks(self, decoding: list[Stream], replays: list[Chunk]) -> dict[Stream, Chunk]:
        replayed = sum(len(chunk.tokens) - 1 for chunk in replays)
        spare, chunks = min(self.capacity.chunk_tokens - replayed, SCORED_PER_STEP), {}
        for stream in [each for each in decoding if each.draft and each not in self._sampling]:
            if chunk := stream.draft_chunk(spare):
                chunks[stream], spare = chunk, spare - chunk.drafts
        return chunks

    def _update_chunk(
        self, state: AnswerState, chunk: Chunk, sampled: SamplerOutput, indices: range
    ) -> None:
        if chunk.choice is None:
            super()._update_chunk(state, chunk, sampled, indices)
            state.refresh()
        elif stream := state.choices.get(chunk.choice):
            rejected = chunk.drafts - chunk.accepted(sampled.tokens[indices.start : indices.stop])
            indices = indices[: len(indices) - rejected]
            if all(sampled.tokens[index] >= 0 for index in indices):
                stream.position += len(chunk.tokens) - chunk.drafts
                self._take_samples(state, stream, sampled, indices)
            elif chunk.drafts:  # A draft's own KV may be the cause, so it tries again without.
                stream.draft = ()
            else:
                self._fail_stream(stream)
            stream.forget_draft_states()

    def _take_samples(
        self, state: AnswerState, stream: Stream, sampled: SamplerOutput, indices: range
    ) -> None:
        """Each after the first stands for an accepted token of the draft."""
        for order, index in enumerate(indices):
            if not stream.ended:
                stream.position += bool(order)
                stream.finish_blocks()
                self._append(state, stream, sampled.tokens[index], sampled.logprobs.get(index))
        if not indices:
            stream.finish_blocks()

    def _fail_stream(self, stream: Stream) -> None:
        prompt = (state := self.states[stream.request]).prompt
        answer = prompt.chain.fork().extend(stream.generated) if stream.chain else []
        self._fail_not_finite(state, prompt.keys + answer, stream.table)
