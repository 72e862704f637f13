"""Turns one choice's tokens into text and watches for stop strings, in time linear in the text."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str], after: bytes = b"", keep_stop: bool = False) -> None:
        """`after` is the prompt's end: if that is half a character, the answer completes it."""
        self.stopped_by: str | None = None
        self._keep_stop = keep_stop
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(after)
        self._held = ""
        self._matched = [0] * len(stops)  # How much of each stop string the held text ends with.

    def push(self, data: bytes, *, may_stop: bool = True) -> str:
        """Returns the text that is now certain: whole characters that no stop string can claim."""
        if not self._stops:
            return self._decoder.decode(data)
        fresh_from = len(self._held)
        text = self._held + self._decoder.decode(data)
        if may_stop:
            # Only a match that ends in the new text counts; earlier ones were allowed to pass.
            found = ((text.find(s, max(fresh_from - len(s) + 1, 0)), s) for s in self._stops)
            if matches := [match for match in found if match[0] >= 0]:
                start, stop = min(matches)
                self.stopped_by, self._held = stop, ""
                return text[: start + len(stop) * self._keep_stop]
        self._matched = [
            _half_match(text, stop, fresh_from - matched)
            for stop, matched in zip(self._stops, self._matched, strict=True)
        ]
        certain = len(text) - max(self._matched)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """A half-matched stop string is text after all. Half a character is not, and is dropped."""
        held, self._held = self._held, ""
        return held


def _half_match(text: str, stop: str, earliest: int) -> int:
    """The length of the longest end of `text` that begins `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, earliest, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) - start if start >= 0 else 0
