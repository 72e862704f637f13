"""Tokenizes a long text piece by piece, with the same result as in one call.

The tokenizer takes about 200 bytes of memory for each token of a call, and cannot be interrupted.
In pieces its memory is constant, and it can stop as soon as there are enough tokens. Where a text
is cut depends only on what comes before, so a chat's next turn finds its history's pieces cached.
"""

import contextlib
import functools
import itertools
import math
import re
import sys
import threading
from array import array
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from kvrelay.runtime.expiring import ExpiringCache
from kvrelay_gateway.errors import at_most

PIECE_CHARACTERS = 10 << 10
CONTEXT_CHARACTERS = 192  # On each side of a cut. It is longer than any token.
MAX_UNBROKEN_BYTES = 1 << 20
CACHE_BYTES, CACHE_SECONDS = 128 << 20, 3600  # About 100 conversations of 128,000 tokens.

_CUTS_TRIED = 8
_MOST_KINDS_IN_A_RUN = 4  # Of characters.
_TOKENS_PER_FORCED_CUT = 16  # Far more than a cut in the middle of a word can add.
_END_OF_WORD = re.compile(r"(?<=\w)\W|(?<=\S)\s")
_one_unbroken_run = threading.Lock()  # Each may take 200 MB.

Encode = Callable[[str], "array[int]"]


@dataclass
class TokenLimit:
    most: float = math.inf
    from_end: bool = False
    reached: bool = False
    """Whether the last text had over `most` tokens, so only its start or end was tokenized."""


_limit = ContextVar[TokenLimit | None]("limit", default=None)
_owner = ContextVar[str | None]("owner", default=None)
_cache: ExpiringCache[tuple[str, str, "array[int]"]] = ExpiringCache(
    CACHE_BYTES, CACHE_SECONDS, lambda entry: sum(map(sys.getsizeof, entry))
)


@contextlib.contextmanager
def stopping_after(most: int, *, from_end: bool = False) -> Iterator[TokenLimit]:
    """Within this block, and on this thread, tokenizing may stop once it has more than `most`."""
    token = _limit.set(limit := TokenLimit(most, from_end))
    try:
        yield limit
    finally:
        _limit.reset(token)


@contextlib.contextmanager
def caching_for(owner: str) -> Iterator[None]:
    """Within this block, pieces are cached. Owners share none, since a hit shows in the timing."""
    token = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(token)


def encode_in_pieces(encode: Encode, text: str) -> "array[int]":
    """Cached pieces are found only by an `encode` that is equal to the one that made them."""
    limit = _limit.get() or TokenLimit()
    limit.reached = False
    if len(text) <= PIECE_CHARACTERS:
        return encode(text)
    encode = functools.lru_cache(32)(functools.partial(_cached, encode))  # Contexts come twice.
    pieces: list[array[int]] = []
    room = limit.most
    for start, end in _spans(encode, text, limit.from_end):
        if room < 0:
            limit.reached = True
            break
        if end - start > 2 * PIECE_CHARACTERS:
            pieces.append(_encode_unbroken(encode, text, start, end, room, limit))
        else:
            pieces.append(_encode_span(encode, text, start, end))
        room -= len(pieces[-1])
    return array("I", b"".join(reversed(pieces) if limit.from_end else pieces))


def _spans(encode: Encode, text: str, from_end: bool) -> Iterator[list[int]]:
    step = -1 if from_end else 1
    first, last = (0, len(text))[::step]
    places = range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS)[::step]
    cuts = filter(None, (_cut_after(encode, text, place) for place in places))
    return map(sorted, itertools.pairwise(itertools.chain([first], cuts, [last])))


def _cached(encode: Encode, text: str) -> "array[int]":
    if (owner := _owner.get()) is None:
        return encode(text)
    if not (found := _cache.get(key := (encode, owner, text))):
        _cache.put(key, found := (owner, text, encode(text)))
    return found[-1]


def _cut_after(encode: Encode, text: str, place: int) -> int | None:
    """The end of a word, where what follows does not change the tokens that come before."""
    ends = _END_OF_WORD.finditer(text, place, place + PIECE_CHARACTERS)
    cuts = (end.start() for end in ends)
    clear = (cut for cut in cuts if not _is_in_a_run(text[cut - CONTEXT_CHARACTERS : cut]))
    for cut in itertools.islice(clear, _CUTS_TRIED):
        before = encode(text[cut - CONTEXT_CHARACTERS : cut])
        around = encode(text[cut - CONTEXT_CHARACTERS : cut + CONTEXT_CHARACTERS])
        if around[: len(before)] == before:
            return cut
    return None


def _is_in_a_run(context: str) -> bool:
    """The tokens of a long run, such as of spaces, depend on its start, which is out of sight."""
    half = context[: len(context) // 2]
    return not _END_OF_WORD.search(half) and len(set(half)) <= _MOST_KINDS_IN_A_RUN


def _encode_span(encode: Encode, text: str, start: int, end: int) -> "array[int]":
    """Some tokenizers treat the start of a text specially, so the span goes after its context."""
    context = text[max(start - CONTEXT_CHARACTERS, 0) : start]
    return encode(context + text[start:end])[len(encode(context)) :]


def _encode_unbroken(
    encode: Encode, text: str, start: int, end: int, room: float, limit: TokenLimit
) -> "array[int]":
    """A span with no place for a cut. Forced cuts first tell how much of it is needed."""
    rough = array("I")
    for size in range(PIECE_CHARACTERS, end - start, PIECE_CHARACTERS) if room < math.inf else ():
        at = end - size if limit.from_end else start + size - PIECE_CHARACTERS
        rough += encode(text[at : at + PIECE_CHARACTERS])[_TOKENS_PER_FORCED_CUT:]
        if len(rough) > room:
            limit.reached = True
            if not limit.from_end:
                return rough  # Only their number matters, since the text will be refused.
            start = at
            break
    size, counted = len(text[start:end].encode()), "has a single word whose length in bytes is"
    at_most("prompt", size, MAX_UNBROKEN_BYTES, "it cannot be tokenized in pieces", of=counted)
    with _one_unbroken_run:
        return _encode_span(encode, text, start, end)
