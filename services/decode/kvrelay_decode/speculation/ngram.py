"""Prompt lookup: finds a request's last few tokens earlier in it, and drafts what followed."""

import itertools
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from kvrelay_decode.speculation.speculator import Drafter, Drafts
from kvrelay_decode.state import Stream

MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
CONVINCING_HITS = 8


class NgramDrafter(Drafter):
    def __init__(self, otherwise: Drafter | None = None) -> None:
        """`otherwise` drafts where there is no long match. It is slower, but needs none."""
        self._otherwise = otherwise
        # A character for each token, so that `str.rfind` does the searching.
        self._texts = WeakKeyDictionary[Stream, str]()
        self._match_ends = WeakKeyDictionary[Stream, int | None]()

    def estimate(self, stream: Stream, streams: int) -> tuple[float, float]:
        prompt = stream.request.prompt
        text = self._texts.get(stream) or "".join(map(chr, prompt))
        unseen = stream.generated[len(text) - len(prompt) :]
        text = self._texts[stream] = text + "".join(map(chr, unseen))
        length, self._match_ends[stream] = _longest_match(text)
        hits = length + min(stream.hits, length)  # Earlier hits count up to the match's length.
        if self._otherwise and hits < CONVINCING_HITS:
            other_hits, seconds = self._otherwise.estimate(stream, streams)
            if other_hits:
                self._match_ends[stream] = None
                return other_hits, seconds
        return hits, 0

    def draft(self, wanted: Mapping[Stream, int]) -> Drafts:
        drafts: dict[Stream, Sequence[int]] = {}
        for stream, count in wanted.items():
            if (end := self._match_ends[stream]) is not None:
                text = self._texts[stream]
                following = itertools.cycle(text[end : end + count])  # A repetition is continued.
                drafts[stream] = list(map(ord, itertools.islice(following, count)))
        otherwise = self._otherwise
        return drafts | dict(otherwise.draft(self._unmatched(wanted))) if otherwise else drafts

    def prepare(self, wanted: Mapping[Stream, int]) -> None:
        if self._otherwise:
            self._otherwise.prepare(self._unmatched(wanted))

    def finish(self) -> None:
        if self._otherwise:
            self._otherwise.finish()

    def _unmatched(self, wanted: Mapping[Stream, int]) -> dict[Stream, int]:
        return {each: count for each, count in wanted.items() if self._match_ends[each] is None}


def _longest_match(text: str) -> tuple[int, int]:
    """Its length, and where it ends. Of equals, the latest."""
    found, end = 0, len(text) - 1
    for length in MATCH_LENGTHS:
        if (start := text.rfind(text[-length:], 0, end)) < 0:
            break
        found, end = length, start + length
    return found, end
