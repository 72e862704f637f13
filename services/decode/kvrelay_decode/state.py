"""A request on decode: its prompt, and a block table for each choice's answer."""

import itertools

from kvrelay.cache.keys import Chain
from kvrelay.cache.manager import CacheManager
from kvrelay.cache.specs import blocks_for
from kvrelay.cache.table import BlockTable
from kvrelay.scheduler.output import Choice, Chunk
from kvrelay.scheduler.request import EngineRequest
from kvrelay.scheduler.state import RequestState

LIKELY_ANSWER = 256  # Tokens. Most answers end far short of their max_tokens.


class Stream(Choice):
    """A choice that is generated here."""

    def __init__(
        self, request: EngineRequest, index: int, table: BlockTable, chain: Chain | None
    ) -> None:
        super().__init__(request, index)
        self.table = table
        self.chain = chain
        """The running hash that gives its blocks their keys, if the answer is to be cached."""
        self.position = len(request.prompt)
        """How many of its tokens have KV. While it decodes, only the last one has none."""
        self.length = self.position + len(self.generated)
        self.final_position = self.position + request.sampling.most_tokens(index) - 1
        self.final_tokens = request.sampling.stop_tokens | {-1}
        """Its stop tokens, and what the sampler gives for logits that are not finite."""
        self.plain_until = 0
        """Tokens before this position fill no block and end nothing, so they are only appended."""
        self.parked = False
        """It is preempted within its request: it freed its answer's blocks, and will replay."""
        self.ended = False
        self.hits = self.misses = 0.0
        """How many of its drafted tokens were accepted and rejected, with old ones fading."""

    @property
    def is_decoding(self) -> bool:
        return self.length == self.position + 1

    @property
    def needed_length(self) -> int:
        """The length that it needs blocks for."""
        prompt = len(self.request.prompt)
        return prompt if self.parked else max(self.length, prompt + 1)

    @property
    def blocks_wanted(self) -> int:
        if (target := self.needed_length) <= self.table.room:
            return 0
        return self.table.lacking(self.position, target)

    def append(self, token: int) -> None:
        super().append(token)
        self.length += 1

    def end(self) -> None:
        self.ended, self.plain_until = True, 0
        self.table.truncate()

    def finish_blocks(self) -> None:
        """Caches the blocks that have filled up, and releases those that windows have left."""
        if chain := self.chain:
            prompt, first = len(self.request.prompt), chain.depth
            keys = chain.extend(self.generated[chain.length - prompt : self.position - prompt])
            self.table.add_to_cache(first, keys)
        self.table.slide(self.position)

    def pin_draft_states(self, most: int) -> int:
        """Keeps a recurrent state after each of its next tokens, since the next may be wrong.

        Returns for how many there is room.
        """
        if not (states := self.table.states):
            return most
        return len(list(itertools.takewhile(states.pin, range(self.length, self.length + most))))

    def forget_draft_states(self) -> None:
        if self.table.states:
            self.table.states.unpin_after(self.position)

    def replay_chunk(self, budget: int) -> Chunk:
        """Computes tokens that it generated earlier, and samples the next if it catches up."""
        prompt, end = len(self.request.prompt), min(self.position + budget + 1, self.table.room)
        tokens = self.generated[self.position - prompt : end - prompt]
        samples = [self.sample()] if end >= self.length else []
        return Chunk(self.request, self.index, tokens, self.position, self.table, samples)

    def draft_chunk(self, most: int) -> Chunk | None:
        """Its last token and at most so many of its draft, with a sample after each."""
        most = min(most, len(self.masks) - 1) if self.masks else most
        draft = (self.draft or ())[:most]
        if not (
            draft := draft[: max(self.pin_draft_states(len(draft) + 1) - 1, 0)] if draft else ()
        ):
            self.forget_draft_states()
            return None
        samples = [self.sample(draft[:count]) for count in range(len(draft) + 1)]
        tokens = [self.generated[-1], *draft]
        return Chunk(
            self.request, self.index, tokens, self.position, self.table, samples, drafts=len(draft)
        )


class AnswerState(RequestState):
    """Choices share the prompt's full blocks. The first takes over its partial one, and the others
    get a copy. If together they outgrow the pool, some are parked and later replay their tokens.
    Each goes on from the prompt's recurrent state, if there is one, with a state of its own.
    """

    choices: dict[int, Stream]

    def __init__(self, request: EngineRequest, cache: CacheManager) -> None:
        super().__init__(request, cache)
        self._cache, self._size = cache, cache.capacity.block_size
        self.choices = {
            i: Stream(request, i, BlockTable(cache), self._new_chain()) for i in self.choices
        }
        self.may_park = len(self.choices) > 1
        self.active = list(self.choices.values())
        """The choices that are not parked."""
        self.streams: list[Stream] = []
        """Those of them that have their prompt and a first token, so that steps can take them."""
        # Resumed choices may have outgrown the pool together, and so may their recurrent states.
        starts_large = any(request.choices.values()) or cache.capacity.state_blocks
        while starts_large and self.holds_too_much():
            self.park_last()

    @property
    def sequences(self) -> int:
        return len(self.active) or 1

    @property
    def size(self) -> int:
        likely = min(self.request.sampling.max_tokens, LIKELY_ANSWER)
        return self.prompt.length + sum(max(len(each.generated), likely) for each in self.active)

    @property
    def tokens_left(self) -> int:
        answers = (
            min(each.final_position + 1 - each.length, LIKELY_ANSWER) for each in self.active
        )
        return self.prompt.length - self.prompt.computed + sum(answers)

    @property
    def is_answering(self) -> bool:
        return self.has_prompt and any(each.generated for each in self.choices.values())

    def admit(self, hit: int, spare: int) -> bool:
        length, table, streams = self.prompt.length, self.prompt.table, self.choices.values()
        own = sum(sum(map(len, table.next_blocks(length, each.needed_length))) for each in streams)
        taken_over = len(table.groups) if streams and length % self._size else 0
        own += self._cache.capacity.state_blocks * len(self.active) if self.may_park else 0
        if not super().admit(hit, spare - own + taken_over):
            return False
        tail = table.tail(length)
        whole = [range(each.start, length // self._size) for each in tail]
        for order, stream in enumerate(streams):
            stream.table = table.fork(whole if order else tail, takes_over=not self.may_park)
            if states := stream.table.states:
                states.takes_snapshots = bool(stream.chain)
            if stream.parked:
                stream.table.allocate(table.next_blocks(length, length), own)
            else:
                stream.table.grow(length, stream.needed_length, own)
            if self.may_park:  # It would replay from the end of the prompt, so it keeps that.
                stream.table.first_released = [each.stop for each in tail]
        return True

    def proceed(self) -> None:
        super().proceed()
        self.refresh()

    def advance(self, tokens: int) -> None:
        super().advance(tokens)
        if not self.has_prompt:
            return
        last = blocks_for(tokens, self._size) - 1
        for stream in self.choices.values():
            for source, target in zip(self.prompt.table.groups, stream.table.groups, strict=True):
                if source[last] != target[last]:
                    self._cache.copy(source[last], target[last])
            if stream.table.states and self.prompt.table.states:
                stream.table.states.hold_last_snapshot(self.prompt.table.states)
        self.prompt.table.truncate()
        self.refresh()

    def blocks_wanted(self) -> int:
        return super().blocks_wanted() + sum(each.blocks_wanted for each in self.active)

    def awaiting_masks(self) -> dict[int, Choice]:
        return {index: each for index, each in self.choices.items() if each.masks is None}

    def drop_choice(self, index: int) -> None:
        self.choices.pop(index).end()
        self.refresh()

    def release(self) -> None:
        super().release()
        for stream in self.choices.values():
            stream.end()

    def refresh(self) -> None:
        """Call it after a choice has come, gone, been parked or got its first token."""
        self.active = [each for each in self.choices.values() if not each.parked]
        goes_on = self.has_prompt and not self.paused
        self.streams = [each for each in self.active if each.generated] if goes_on else []

    def holds_too_much(self) -> bool:
        """Whether several choices take over half of the pool, beyond the prompt's blocks."""
        if len(self.active) <= 1:
            return False
        capacity, length = self._cache.capacity, self.prompt.length
        answers = sum(capacity.answer_blocks(length, each.needed_length) for each in self.active)
        return 2 * answers > capacity.blocks - capacity.blocks_needed(length, len(self.choices) + 1)

    def park_last(self) -> None:
        stream, kept = self.active[-1], blocks_for(self.prompt.length, self._size)
        stream.parked, stream.draft, stream.masks = True, None, stream.masks and stream.masks[:1]
        stream.table.truncate(kept)
        stream.plain_until = 0
        replays_from = self.prompt.length if stream.table.states else kept * self._size
        stream.position = min(stream.position, replays_from)
        if chain := self._new_chain():
            chain.extend(stream.generated[: stream.position - self.prompt.length])
            stream.chain = chain
        self.refresh()

    def unpark_first(self, spare_blocks: int) -> None:
        """If no other choice is left to go on, or if there is ample room for this one."""
        if stream := next((each for each in self.choices.values() if each.parked), None):
            stream.parked = False
            self.refresh()
            cramped = stream.blocks_wanted > spare_blocks or self.holds_too_much()
            if cramped and len(self.active) > 1:
                stream.parked = True
                self.refresh()

    def _new_chain(self) -> Chain | None:
        caches = self.request.cache_root and self.request.caches_answer
        return self.prompt.chain.fork() if caches else None
