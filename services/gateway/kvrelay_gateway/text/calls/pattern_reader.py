"""Reads calls by their format's patterns. Space around a pattern's words does not matter."""

import re
from collections.abc import Callable, Iterable, Sequence

from kvrelay_gateway.text.calls.formats import LiteralArguments, TaggedArguments
from kvrelay_gateway.text.calls.json_values import read_json
from kvrelay_gateway.text.calls.literal_arguments import LiteralReader
from kvrelay_gateway.text.calls.reader import CallReader
from kvrelay_gateway.text.calls.tagged_arguments import MAX_NAME_CHARACTERS, TaggedReader
from kvrelay_gateway.text.scanner import Reading, Words, words_of

_ANY_NAME = re.compile(r"[\w.:/@$-]+")  # Of a tool that was not offered.


class PatternReader(CallReader):
    def read(self, announced: bool, markers: Sequence[str]) -> Reading[str | None]:
        scanner, spelt = self._scanner, self._format
        first = self.count
        heads = [spelt.before + head for head in (spelt.head, *spelt.other_heads)]
        heads += spelt.other_heads if spelt.before else ()
        if not spelt.opener:
            yield from scanner.accept(spelt.markers[:1])
        while not self.done and (found := (yield from self._find_name(heads, announced))):
            name, end = found
            if not name:
                scanner.skip(end)
                return None
            header, count = scanner.skip(end), self.count
            if not (yield from self._read_arguments(name)):
                if scanner.cut:
                    yield from self._skip_cut_words()
                if self.count == count:
                    return header if (yield from scanner.peek()) else None
                return ""
            self.done, announced = self._one_call, True
            if not self.done:
                yield from scanner.accept_words(self._words(spelt.tail), or_end=True)
            heads = list(filter(None, [spelt.between + spelt.head, spelt.head, *spelt.other_heads]))
        if self.count > first and not self.done:
            yield from scanner.accept_words(self._words(spelt.after), or_end=True)
        return ""

    def _find_name(self, heads: Sequence[str], announced: bool) -> Reading[tuple[str, int] | None]:
        """Looks ahead for a call's name, and for the offset of its arguments.

        The name is empty if the reply ends before them.
        """
        scanner, (ending, has_extras) = self._scanner, self._header_ending()
        for head in heads:
            if (start := (yield from scanner.match(self._words(head)))) is not None:
                break
        else:
            return (yield from self._if_cut_in(map(self._words, heads), 0, announced))
        while start < MAX_NAME_CHARACTERS and (yield from scanner.peek(start)).isspace():
            start += 1
        if not (announced or (yield from scanner.sees([t.name for t in self._tools], start))):
            return None
        endings = [ending] if ending else self._arguments_reader().first_words
        for at in range(start, start + MAX_NAME_CHARACTERS):
            for words in endings if at > start else ():
                if end := (yield from scanner.match(words, at)):
                    name = self._name_in(scanner.ahead(start, at), has_extras)
                    known = self._tool(name) or (announced and _ANY_NAME.fullmatch(name))
                    return (name, end if ending else at) if known else None
            character = yield from scanner.peek(at)
            is_tag = character in "<[" and not (yield from scanner.sees(self._inside_headers, at))
            if is_tag or not character or (character.isspace() and not has_extras):
                due = [*endings, *([marker] for marker in self._inside_headers)]
                return (yield from self._if_cut_in(due, at, announced))
            if (yield from scanner.sees(self._format.other_heads, at)):
                return None
        return None

    def _if_cut_in(
        self, texts: Iterable[Words], offset: int, announced: bool
    ) -> Reading[tuple[str, int] | None]:
        """No name and the reply's length, if it was cut in one of these parts of a call."""
        scanner = self._scanner
        for words in texts if announced else ():
            whole = yield from scanner.match(words, offset)  # It waits until `cut` is known.
            begun = yield from scanner.match(words, offset, or_end=True)
            if whole is None and begun is not None and scanner.cut:
                return "", scanner.unread
        return None

    @property
    def _inside_headers(self) -> Sequence[str]:
        """Harmony's channel and Mistral's id may follow a name. No other tag does."""
        return self._format.markers[1:]

    def _header_ending(self) -> tuple[Words, bool]:
        """What ends a call's header, and whether more than a name may come before that.

        Before a marker, models also write an id, a number or a channel, which are passed over.
        """
        words = self._words(self._format.middle)
        has_extras = bool(words) and words[-1] in self._format.markers
        return words[-1:] if has_extras else words, has_extras

    def _name_in(self, header: str, has_extras: bool) -> str:
        if not has_extras:
            return header
        known = [
            tool.name
            for tool in self._tools
            if header.startswith(tool.name) and not re.match(r"[\w.-]", header[len(tool.name) :])
        ]
        return max(known, key=len, default=re.split(r"[\s<\[:]", header)[0])

    def _read_arguments(self, name: str) -> Reading[bool]:
        scanner, may_stream, count = self._scanner, self._may_stream, self.count
        held: list[str] = []

        def pass_on(text: str) -> None:
            if text:
                if self.count == count:
                    self._begin(name)
                    self.called = False
                self._add(text)

        add: Callable[[str], None] = pass_on if may_stream else held.append
        if isinstance(self._format.arguments, TaggedArguments | LiteralArguments):
            tool = self._tool(name)
            whole = yield from self._arguments_reader().read(add, (tool and tool.parameters) or {})
        else:
            yield from scanner.take_space()
            if self._format.tail and (yield from scanner.match(self._words(self._format.tail))):
                add("{}")
                whole = True
            else:
                whole = (yield from scanner.peek()) == "{" and (yield from read_json(scanner, add))
        if whole:
            pass_on("".join(held))
            self.called = True
        return whole

    def _skip_cut_words(self) -> Reading[None]:
        if isinstance(self._format.arguments, TaggedArguments):
            for words in self._arguments_reader().first_words:
                yield from self._scanner.accept_words(words, or_end=True)

    def _arguments_reader(self) -> TaggedReader | LiteralReader:
        if isinstance(syntax := self._format.arguments, TaggedArguments):
            return TaggedReader(self._scanner, self._format, syntax, self._enforced)
        assert isinstance(syntax, LiteralArguments)
        return LiteralReader(self._scanner, syntax)

    def _words(self, text: str) -> Words:
        return words_of(text, self._format.markers)
