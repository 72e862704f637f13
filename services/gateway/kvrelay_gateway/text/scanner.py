"""Reads a text that is still arriving.

Its readers are generators, which yield when they need more of the text. So what they find cannot
depend on where the text was split.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Add = Callable[[str], None]

MOST_SPACE = 64  # Before a word. It bounds how far a reader looks ahead.

Words = Sequence[str]
"""Literal texts that follow each other, with some space or none before each."""


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.cut = False
        """A limit on length ended the text."""
        self.position = 0
        """How many characters have been taken."""
        self._text, self._at = "", 0
        self._taken: list[str] | None = None  # While it is looking ahead.

    def feed(self, text: str, *, last: bool, cut: bool = False) -> None:
        self._text, self._at, self.ended, self.cut = self._text[self._at :] + text, 0, last, cut

    @property
    def unread(self) -> int:
        return len(self._text) - self._at

    def peek(self, offset: int = 0) -> Reading[str]:
        """Empty at the end of the text."""
        while offset >= self.unread and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def ahead(self, start: int, stop: int) -> str:
        """A part of the unread text that has been peeked at."""
        return self._text[self._at + start : self._at + stop]

    def skip(self, count: int) -> str:
        skipped = self.ahead(0, count)
        self._at, self.position = self._at + len(skipped), self.position + len(skipped)
        if self._taken is not None:
            self._taken.append(skipped)
        return skipped

    @contextlib.contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """What the block takes is put back at its end."""
        outer, self._taken = self._taken, []
        yield
        text, self._taken = "".join(self._taken), outer
        self._text, self._at = text + self._text[self._at :], 0
        self.position -= len(text)

    def take_run(self, stops: str) -> Reading[str]:
        """The next character, and what has arrived after it up to any of these characters."""
        yield from self.peek()
        stop = _any_character(stops).search(self._text, self._at + 1)
        return self.skip(stop.start() - self._at if stop else self.unread)

    def take_space(self) -> Reading[str]:
        space = []
        while (yield from self.peek()).isspace():
            space.append(self.skip(1))
        return "".join(space)

    def sees(self, literals: Iterable[str], offset: int = 0) -> Reading[str]:
        """The first of them that comes next, or ""."""
        for literal in literals:
            while literal.startswith(seen := self.ahead(offset, offset + len(literal))):
                if seen == literal:
                    return literal
                if self.ended:
                    break
                yield
        return ""

    def accept(self, literals: Iterable[str]) -> Reading[str]:
        """The same, and takes it."""
        return self.skip(len((yield from self.sees(literals))))

    def match(self, words: Words, offset: int = 0, *, or_end: bool = False) -> Reading[int | None]:
        """The offset after the words, if they come next. With `or_end`, it may end in them."""
        for word in words:
            offset = yield from self._after_space(offset)
            if not (yield from self.sees([word], offset)):
                return self.unread if or_end and self.ends_in(word, offset) else None
            offset += len(word)
        return offset

    def accept_words(self, words: Words, *, or_end: bool = False) -> Reading[bool]:
        end = yield from self.match(words, or_end=or_end)
        self.skip(end or 0)
        return end is not None

    def ends_at(self, offset: int) -> Reading[bool]:
        """Whether the text ends there, but for some space."""
        return not (yield from self.peek((yield from self._after_space(offset))))

    def skip_cut_marker(self, markers: Iterable[str]) -> bool:
        """Skips the rest of an ended text, if that is the start of one of the markers."""
        if found := bool(self.unread) and any(self.ends_in(marker, 0) for marker in markers):
            self.skip(self.unread)
        return found

    def ends_in(self, word: str, offset: int) -> bool:
        """Whether the text has ended in the middle of a word that would begin at the offset."""
        short = self.ended and self.unread - offset < len(word)
        return short and word.startswith(self.ahead(offset, self.unread))

    def _after_space(self, offset: int) -> Reading[int]:
        furthest = offset + MOST_SPACE
        while offset < furthest and (yield from self.peek(offset)).isspace():
            offset += 1
        return offset


@functools.cache
def words_of(text: str, markers: tuple[str, ...]) -> tuple[str, ...]:
    """Splits a part of a pattern at its spaces and around its markers."""
    atoms = "|".join(re.escape(marker) for marker in markers if " " not in marker)
    return tuple(filter(None, re.split(rf"({atoms})|\s+", text)))


@functools.cache
def _any_character(characters: str) -> re.Pattern[str]:
    return re.compile(f"[{re.escape(characters)}]" if characters else "(?!)")
