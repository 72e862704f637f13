"""Drafts what followed the last time that a request's own text ended as it does now."""

import itertools
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from kvrelay.engine.job import Job
from kvrelay.engine.speculation.speculator import Stream

MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)


class NgramDrafter:
    def __init__(self) -> None:
        # A character for each token, so that `str.rfind` does the searching.
        self._texts = WeakKeyDictionary[Stream, str]()

    def prospect(self, job: Job, stream: Stream, streams: int) -> tuple[float, float]:
        text = self._texts.get(stream) or "".join(map(chr, job.prompt))
        unseen = stream.choice.generated[len(text) - len(job.prompt) :]
        text = self._texts[stream] = text + "".join(map(chr, unseen))
        length, _ = _longest_match(text)
        return length + min(stream.hits, length), 0  # A good record is no help to a short match.

    def draft(self, wanted: Mapping[Stream, tuple[Job, int]]) -> dict[Stream, Sequence[int]]:
        drafts: dict[Stream, Sequence[int]] = {}
        for stream, (_, count) in wanted.items():
            _, end = _longest_match(text := self._texts[stream])
            following = itertools.cycle(text[end : end + count])  # A loop goes on looping.
            drafts[stream] = list(map(ord, itertools.islice(following, count)))
        return drafts


def _longest_match(text: str) -> tuple[int, int]:
    """Its length, and where it ends. Of equals, the latest."""
    found, end = 0, len(text) - 1
    for length in MATCH_LENGTHS:
        if (start := text.rfind(text[-length:], 0, end)) < 0:
            break
        found, end = length, start + length
    return found, end
