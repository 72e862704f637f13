"""Works out which tokens each constrained choice may draw next, off the step loop.

A mask depends only on the grammar and the choice's tokens, so any worker can take over.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLTokenizer

from kvrelay.checkpoint import Checkpoint
from kvrelay.engine.grammar_tokenizer import load_tokenizer
from kvrelay.engine.job import Job, Outcome, Sampling
from kvrelay.engine.request import Choice
from kvrelay.engine.scheduler import Scheduler
from kvrelay.matchers import new_matcher
from kvrelay.threads import deep_threads

PATIENCE_SECONDS = 0.003  # How long a step waits for masks. A choice with none joins a later step.
THREADS = 32  # A request uses one at a time, so this many can be slow without delaying another.
_TOKENS_PER_REFILL = 256  # The lexer has a budget of work, and only a mask refills it.

Masks = dict[int, tuple[int, list[bytes]]]
"""For each choice, how many tokens it had, and its `Choice.masks`."""
News = dict[int, tuple[Sequence[int], Sequence[int]]]
"""For each choice, the tokens that the grammar has yet to take, and the draft."""


class GrammarError(Exception):
    pass


class Grammars:
    def __init__(
        self,
        checkpoint: Checkpoint,
        vocabulary: int,
        scheduler: Scheduler,
        wake: Callable[[], None],
    ) -> None:
        self._tokenizer = load_tokenizer(checkpoint, vocabulary)  # Now, since it holds the GIL.
        self._vocabulary = vocabulary
        self._scheduler = scheduler
        self._wake = wake
        self._threads = deep_threads(THREADS, "grammar")
        self._guides = WeakKeyDictionary[Job, _Guide]()
        self._busy: set[Job] = set()

    def start(self) -> list[asyncio.Future[Masks]]:
        """Begins on the masks that the scheduler lacks."""
        started = []
        for job, choices in self._scheduler.unmasked():
            if job not in self._busy:
                self._busy.add(job)
                new = _Guide(self._tokenizer, self._vocabulary, job.sampling)
                guide = self._guides.setdefault(job, new)
                work = partial(guide.masks, guide.news(choices))
                started.append(asyncio.get_running_loop().run_in_executor(self._threads, work))
                started[-1].add_done_callback(partial(self._hand_over, job))
        return started

    async def catch_up(self) -> None:
        if started := self.start():
            await asyncio.wait(started, timeout=PATIENCE_SECONDS)

    def _hand_over(self, job: Job, done: asyncio.Future[Masks]) -> None:
        self._busy.remove(job)
        if error := done.exception():
            self._scheduler.fail(job, Outcome.BAD_GRAMMAR, " ".join(str(error).split())[:500])
        else:
            for index, (after_tokens, masks) in done.result().items():
                self._scheduler.receive_masks(job, index, after_tokens, masks)
        self._wake()


class _Guide:
    """One job's place in its grammar, for each choice."""

    def __init__(self, tokenizer: LLTokenizer | str, vocabulary: int, sampling: Sampling) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._sampling = sampling
        self._unused: LLMatcher | None = None
        self._matchers: dict[int, LLMatcher] = {}
        self._consumed = defaultdict[int, list[int]](list)

    def news(self, choices: Mapping[int, Choice]) -> News:
        return {
            index: (choice.generated[len(self._consumed[index]) :], choice.draft or ())
            for index, choice in choices.items()
        }

    def masks(self, news: News) -> Masks:
        if isinstance(tokenizer := self._tokenizer, str):
            raise GrammarError(tokenizer)
        masks = {}
        for index, (tokens, draft) in news.items():
            (consumed := self._consumed[index]).extend(tokens)
            try:
                along = self._along(draft, self._advanced(tokenizer, index, tokens))
            except GrammarError:
                # The choices share a lexer. It keeps a state for all that masks have tried, up to
                # a limit that a long string with a maxLength reaches, so it is made anew.
                self._unused, self._matchers = None, {}
                along = self._along(draft, self._advanced(tokenizer, index, tokens))
            masks[index] = (len(consumed), along)
        return masks

    def _advanced(self, tokenizer: LLTokenizer, index: int, latest: Sequence[int]) -> LLMatcher:
        """The choice's matcher, once it has taken its latest tokens too."""
        if index in self._matchers:
            return _fed(self._matchers[index], latest)
        if self._unused is None:
            matcher = new_matcher(tokenizer, self._sampling.grammar)
            self._unused = _fed(matcher, self._sampling.grammar_prefix)
        self._matchers[index] = _fed(self._unused.deep_copy(), self._consumed[index])
        return self._matchers[index]

    def _along(self, draft: Sequence[int], matcher: LLMatcher) -> list[bytes]:
        masks = [self._mask(matcher)]
        ahead = matcher.deep_copy() if draft else matcher
        with suppress(GrammarError):  # It is the request's only if its own tokens lead there.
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
        whole_bytes, bits = divmod(self._vocabulary, 8)
        mask[whole_bytes:] = [mask[whole_bytes] % (1 << bits)]  # Only the model's tokens remain.
        for token in self._sampling.stop_tokens:
            mask[token // 8] &= ~(1 << token % 8)
        for token in self._sampling.stop_tokens if matcher.is_accepting() else ():
            mask[token // 8] |= 1 << token % 8
        if mask.count(0) == len(mask):
            raise GrammarError("it leaves no token to go on with")
        return bytes(mask)


def _fed(matcher: LLMatcher, tokens: Sequence[int]) -> LLMatcher:
    for count, token in enumerate(tokens, 1):  # One by one, since each call holds the GIL.
        matcher.consume_token(token)
        if count % _TOKENS_PER_REFILL == 0:
            matcher.compute_bitmask()
    return matcher
