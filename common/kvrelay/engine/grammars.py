"""Computes the token masks for structured outputs, on threads beside the step loop.

A mask depends only on the grammar and the choice's tokens, so any worker can take over.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLTokenizer

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.runtime.threads import deep_threads
from kvrelay.scheduler.events import Outcome
from kvrelay.scheduler.output import Choice
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.text.grammar_tokenizer import load_tokenizer
from kvrelay.text.matchers import new_matcher

MASK_WAIT_SECONDS = 0.003  # How long a step waits for masks. A choice with none joins a later step.
HELP_AFTER_SECONDS = 0.002
THREADS = 32  # A request uses one at a time, so this many can be slow without delaying another.
_TOKENS_PER_REFILL = 256  # llguidance's lexer has a work budget, which only a new mask resets.

Masks = dict[int, tuple[int, list[bytes]]]
"""For each choice, how many tokens it had, and its `Choice.masks`."""
NewTokens = dict[int, tuple[Sequence[int], Sequence[int]]]
"""For each choice, the tokens that its matcher has not consumed yet, and its draft tokens."""


class GrammarError(Exception):
    pass


class Grammars:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int, wake: Callable[[], None]) -> None:
        self._tokenizer = load_tokenizer(checkpoint, vocabulary)  # At start-up: it holds the GIL.
        self._vocabulary = vocabulary
        self._wake = wake
        self._threads = deep_threads(THREADS, "grammar")
        self._guides = WeakKeyDictionary[EngineRequest, _Guide]()
        self._busy: set[EngineRequest] = set()
        self._jobs, self._done = deque[_Job](), deque[tuple[_Job, Masks | Exception]]()
        self._helper: asyncio.TimerHandle | None = None

    def start(self, scheduler: Scheduler[Any]) -> asyncio.Future[None] | None:
        """Starts computing the masks that the scheduler is waiting for, if there are any."""
        count = len(self._busy)
        for request, choices in scheduler.awaiting_masks():
            if request not in self._busy:
                self._busy.add(request)
                if not (guide := self._guides.get(request)):
                    guide = _Guide(self._tokenizer, self._vocabulary, request.sampling)
                    self._guides[request] = guide
                self._jobs.append(_Job(scheduler, request, guide, guide.new_tokens(choices)))
        return self._add_thread() if len(self._busy) > count else None

    async def catch_up(self, scheduler: Scheduler[Any]) -> None:
        if working := self.start(scheduler):
            await asyncio.wait([working], timeout=MASK_WAIT_SECONDS)
            self._collect()

    def _add_thread(self) -> asyncio.Future[None]:
        """One thread takes job after job, since waking one costs more than most masks do.

        Others join it for as long as jobs are left, so a slow one holds up no other.
        """
        if self._helper:
            self._helper.cancel()
        self._helper = asyncio.get_running_loop().call_later(HELP_AFTER_SECONDS, self._help)
        working = asyncio.wrap_future(self._threads.submit(self._work))
        working.add_done_callback(lambda _: self._collect())
        return working

    def _help(self) -> None:
        if self._jobs:
            self._add_thread()
        self._collect()

    def _work(self) -> None:
        with suppress(IndexError):  # No job is left.
            while job := self._jobs.popleft():
                try:
                    self._done.append((job, job.guide.masks(job.new_tokens)))
                except Exception as error:
                    self._done.append((job, error))

    def _collect(self) -> None:
        if not self._done:
            return
        while self._done:
            (scheduler, request, *_), outcome = self._done.popleft()
            self._busy.remove(request)
            if isinstance(outcome, Exception):
                scheduler.fail(request, Outcome.BAD_GRAMMAR, " ".join(str(outcome).split())[:500])
                continue
            for index, (after_tokens, masks) in outcome.items():
                scheduler.receive_masks(request, index, after_tokens, masks)
        self._wake()


class _Job(NamedTuple):
    scheduler: Scheduler[Any]
    request: EngineRequest
    guide: "_Guide"
    new_tokens: NewTokens


@dataclass
class _Guide:
    """One request's grammar state: a matcher for each choice."""

    tokenizer: LLTokenizer | str
    vocabulary: int
    sampling: SamplingParams
    _unused: LLMatcher | None = None
    _matchers: dict[int, LLMatcher] = field(default_factory=dict)
    _consumed: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))

    def new_tokens(self, choices: Mapping[int, Choice]) -> NewTokens:
        return {
            index: (choice.generated[len(self._consumed[index]) :], choice.draft or ())
            for index, choice in choices.items()
        }

    def masks(self, new_tokens: NewTokens) -> Masks:
        if isinstance(tokenizer := self.tokenizer, str):
            raise GrammarError(tokenizer)
        masks = {}
        for index, (tokens, draft) in new_tokens.items():
            (consumed := self._consumed[index]).extend(tokens)
            try:
                along = self._along(draft, self._advanced(tokenizer, index, tokens))
            except GrammarError:
                # The choices share a lexer, whose cache of states has a limit. A long string with
                # a maxLength can reach that limit, so this retries once with new matchers.
                self._unused, self._matchers = None, {}
                along = self._along(draft, self._advanced(tokenizer, index, tokens))
            masks[index] = (len(consumed), along)
        return masks

    def _advanced(self, tokenizer: LLTokenizer, index: int, latest: Sequence[int]) -> LLMatcher:
        """Returns the choice's matcher, advanced over its latest tokens."""
        if index in self._matchers:
            return _fed(self._matchers[index], latest)
        if self._unused is None:
            matcher = new_matcher(tokenizer, self.sampling.grammar)
            self._unused = _fed(matcher, self.sampling.grammar_prefix)
        self._matchers[index] = _fed(self._unused.deep_copy(), self._consumed[index])
        return self._matchers[index]

    def _along(self, draft: Sequence[int], matcher: LLMatcher) -> list[bytes]:
        """The next token's mask, and one after each draft token that the grammar allows."""
        masks = [self._mask(matcher)]
        ahead = matcher.deep_copy() if draft else matcher
        with suppress(GrammarError):  # An error after a draft token must not fail the request.
            for token in draft:
                if not masks[-1][token // 8] >> token % 8 & 1:
                    break
                ahead.consume_token(token)
                masks.append(self._mask(ahead))
        return masks

    def _mask(self, matcher: LLMatcher) -> bytes:
        """The request's stop tokens stand in for EOS: they are allowed where the text may end."""
        mask = bytearray(matcher.compute_bitmask())
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        whole_bytes, bits = divmod(self.vocabulary, 8)
        mask[whole_bytes:] = [mask[whole_bytes] % (1 << bits)]  # Only the model's tokens remain.
        for token in self.sampling.stop_tokens:
            mask[token // 8] &= ~(1 << token % 8)
        for token in self.sampling.stop_tokens if matcher.is_accepting() else ():
            mask[token // 8] |= 1 << token % 8
        if mask == bytes(len(mask)):
            raise GrammarError("it leaves no token to go on with")
        return bytes(mask)


def _fed(matcher: LLMatcher, tokens: Sequence[int]) -> LLMatcher:
    for count, token in enumerate(tokens, 1):  # One by one, since each call holds the GIL.
        matcher.consume_token(token)
        if count % _TOKENS_PER_REFILL == 0:
            matcher.compute_bitmask()
    return matcher
