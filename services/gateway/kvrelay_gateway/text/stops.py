"""Turns one choice's tokens into text and watches for stop strings, in time linear in the text."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str], after: bytes = b"", keep_stop: bool = False) -> None:
        """`after` is the prompt's end: if that is half a character, the answer completes it."""
        self.stopped_by: str | None = None
        self._keep_stop = keep_stop
        self._matchers = list(map(_StopMatcher, stops))
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(after)
        self._held = ""

    def push(self, data: bytes, *, may_stop: bool = True, skipped: str = "") -> str:
        """Returns the text that is safe to send: whole characters that cannot begin a stop.

        `skipped` is given in place of `data` for a special token that is left out of the text.
        Only the stop strings that spell the whole token see it.
        """
        if not self._matchers:
            return self._decoder.decode(data)
        new = self._decoder.decode(data)
        text, matches = self._held + new, []
        for matcher in self._matchers:
            if skipped and skipped not in matcher.stop:
                continue
            if matcher.push(skipped or new, shown=not skipped, may_stop=may_stop):
                matches.append((len(text) - matcher.claimed, matcher.stop))
        if matches:
            start, self.stopped_by = min(matches)
            self._held = ""
            return text[:start] + self.stopped_by * self._keep_stop
        certain = len(text) - max(matcher.claimed for matcher in self._matchers)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """A half-matched stop string is text after all. Half a character is not, and is dropped."""
        held, self._held = self._held, ""
        return held


class _StopMatcher:
    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.claimed = 0
        """How many characters of the shown text follow the start of the match or partial match."""
        self._shown = b""  # For each character matched so far, 1 if it is in the shown text.

    def push(self, new: str, *, shown: bool, may_stop: bool) -> bool:
        """Returns whether the stop string is now complete."""
        if not self._shown and self.stop[0] not in new:
            return False
        text = self.stop[: len(self._shown)] + new
        start = text.find(self.stop) if may_stop else -1
        found = start >= 0
        flags = self._shown + bytes([shown]) * len(new)
        self._shown = flags[start if found else _partial_match_start(text, self.stop) :]
        self.claimed = self._shown.count(1)
        return found


def _partial_match_start(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that begins `stop` without being all of it."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
