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
        certain = min(_half_match(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """A half-matched stop string is text after all. Half a character is not, and is dropped."""
        held, self._held = self._held, ""
        return held


def _half_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts, or the text's length."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
