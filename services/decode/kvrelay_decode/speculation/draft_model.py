"""Drafts with a smaller model, which has a pool and a prefix cache of its own."""

import time
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.prompt import PromptBlocks
from kvrelay.cache.table import BlockTable
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.runner import Runner
from kvrelay.scheduler.output import Chunk, Decodes, Sample, SchedulerOutput
from kvrelay.scheduler.request import SamplingParams
from kvrelay.scheduler.scheduler import SchedulerContext
from kvrelay.scheduler.step_cost import StepCost
from kvrelay_decode.speculation.speculator import Drafter, Drafts, expected_hits
from kvrelay_decode.state import LIKELY_ANSWER, Stream

LEAST_CATCH_UP = 16  # Tokens in a step, for a stream whose KV the draft model lacks.


class _Sequence:
    """A stream as the draft model sees it. Its vocabulary may be of another size."""

    def __init__(self, stream: Stream, cache: CacheManager, vocabulary: int) -> None:
        self._cache, self._vocabulary, request = cache, vocabulary, stream.request
        sampling = _within_vocabulary(request.sampling, vocabulary)
        prompt = self._clamped(request.prompt)  # It sees an image only as its placeholders.
        self.request = replace(request, prompt=prompt, sampling=sampling, media=(), adapter=None)
        self._generated = self._clamped(stream.generated)
        self._tokens = [*self.request.prompt, *self._generated]
        self.blocks = PromptBlocks(
            cache, self._tokens, request.cache_root, len(self._tokens) - 1, 0
        )
        self._admitted = False
        # Tokens past `blocks.computed` with KV, some of them guesses.
        self._unverified: list[int] = []

    def catch_up(self, stream: Stream) -> int:
        """Takes the stream's new tokens, and returns how many tokens lack KV."""
        blocks, new = self.blocks, self._clamped(stream.generated[len(self._generated) :])
        self._generated += new
        self._tokens += new
        blocks.keys += blocks.chain.extend(new) if self.request.cache_root else []
        if not self._admitted:
            return len(self._tokens) - blocks.find() * self._cache.capacity.block_size
        pairs = zip(self._unverified, self._tokens[blocks.computed : -1], strict=False)
        right = [guess == token for guess, token in pairs]
        verified = blocks.computed + [*right, False].index(False)
        if states := blocks.table.states:
            states.unpin_after(verified := states.latest_pin(verified))
        blocks.advance(verified)
        self._unverified = []
        return len(self._tokens) - blocks.computed

    def next_chunk(self, choice: int, draft: list[int], budget: int) -> Chunk | None:
        """From the first token that lacks KV. It samples only if it reaches the last."""
        blocks, pool, length = self.blocks, self._cache.pool, len(self._tokens) + len(draft)
        self._admitted = self._admitted or blocks.admit(blocks.find(), pool.free)
        if not (self._admitted and length <= self._cache.capacity.max_context):
            return None
        start = blocks.computed + len(self._unverified)
        if not blocks.table.grow(blocks.computed, length, pool.free) or start >= blocks.table.room:
            return None
        end = min(start + budget + 1, length, blocks.table.room)
        if (states := blocks.table.states) and not states.pin(end):  # A guess may be wrong.
            return None
        tokens = draft[-1:] or self._tokens[start:end]
        self._unverified += tokens
        samples = [Sample(choice, self._generated, draft[:])] if end == length else []
        return Chunk(self.request, choice, tokens, start, blocks.table, samples)

    def _clamped(self, tokens: Iterable[int]) -> list[int]:
        """A token that this model lacks is read as token 0, which can only make drafts worse."""
        return [token if token < self._vocabulary else 0 for token in tokens]


class ModelDrafter(Drafter):
    def __init__(self, both: MemoryProfile, target: Runner, context: SchedulerContext) -> None:
        capacity, profile = context.cache.capacity, both.draft
        assert profile
        blocks = int(capacity.blocks * both.draft_blocks_per_block)
        capacity = replace(
            capacity,
            blocks=max(blocks, profile.state_blocks + len(profile.groups)),  # Enough to warm up.
            max_context=min(profile.shape.context, capacity.max_context),
            groups=profile.groups,
            state_blocks=profile.state_blocks,
        )
        model = profile.loader.load(target.kernels, profile.rank)
        self.runner = Runner(model, target.kernels, profile.new_cache(capacity), capacity)
        self._cache, self._cost = CacheManager(capacity), StepCost()
        self._target_vocabulary, self._target_cost = target.vocabulary, context.cost
        self._sequences = weakref.WeakKeyDictionary[Stream, _Sequence]()
        self._ended = deque[BlockTable]()  # A stream may go at any moment, on either thread.

    def estimate(self, stream: Stream, streams: int) -> tuple[float, float]:
        while self._ended:
            self._ended.pop().truncate()
        if stream.length >= self._cache.capacity.longest_request():
            return 0, 0
        if stream not in self._sequences:
            self._sequences[stream] = new = _Sequence(stream, self._cache, self.runner.vocabulary)
            weakref.finalize(stream, self._ended.append, new.blocks.table)
        lacking = self._sequences[stream].catch_up(stream)
        left = min(stream.final_position + 1 - stream.length, LIKELY_ANSWER)
        catching_up = self._cost.per_token * lacking / left  # It is spread over the tokens to come.
        return expected_hits(stream), self._cost.seconds(streams) / streams + catching_up

    def draft(self, wanted: Mapping[Stream, int]) -> Drafts:
        drafts: dict[Stream, list[int]] = {stream: [] for stream in wanted}
        going, budget = list(wanted), self._catch_up_budget(len(wanted))
        while going:
            chunks = {}
            for stream in going:
                if chunk := self._sequences[stream].next_chunk(
                    stream.index, drafts[stream], budget
                ):
                    chunks[stream], budget = chunk, budget - len(chunk.tokens) + 1
            sampling = [stream for stream, chunk in chunks.items() if chunk.samples]
            going = []
            for stream, token in zip(sampling, self._step(list(chunks.values())), strict=True):
                if 0 <= token < self._target_vocabulary:
                    drafts[stream].append(token)
                    going += [stream] * (len(drafts[stream]) < wanted[stream])
        return drafts

    def _step(self, chunks: list[Chunk]) -> list[int]:
        if not chunks:
            return []
        began, output = time.perf_counter(), SchedulerOutput.begin(self._cache, Decodes(), chunks)
        tokens = self.runner.run(output).tokens
        self._cache.end_step()
        self._cost.observe(output.token_count, time.perf_counter() - began)
        return tokens

    def _catch_up_budget(self, streams: int) -> int:
        """About one more step's time, so that no stream waits long for another's prompt."""
        step = self._target_cost.seconds(streams)
        tokens = int(step / self._cost.per_token) if self._cost.steps else 0
        return min(max(tokens, LEAST_CATCH_UP), self._cache.capacity.chunk_tokens)


def _within_vocabulary(sampling: SamplingParams, vocabulary: int) -> SamplingParams:
    """Without the tokens that the draft model lacks."""

    def known(tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if token < vocabulary]

    return replace(
        sampling,
        stop_tokens=frozenset(known(sampling.stop_tokens)),
        logit_bias={token: sampling.logit_bias[token] for token in known(sampling.logit_bias)},
        banned_after={
            length: {ending: known(banned) for ending, banned in endings.items()}
            for length, endings in sampling.banned_after.items()
        },
        allowed=sampling.allowed and sampling.allowed.ljust(vocabulary // 8 + 1, b"\0"),
        top_logprobs=None,
    )
