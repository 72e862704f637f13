"""Reads arguments that each stand in a tag."""

import itertools
import re

from kvrelay_gateway.text.calls.argument_types import (
    MOST_NODES_READ,
    NOT_STRING,
    STRING,
    ArgumentType,
)
from kvrelay_gateway.text.calls.formats import (
    TaggedArguments,
    ToolFormat,
)
from kvrelay_gateway.text.calls.json_values import escaped
from kvrelay_gateway.text.scanner import Add, Reading, Scanner, Words, words_of
from kvrelay_gateway.text.schema_tree import Schema

MAX_NAME_CHARACTERS = 320  # Of a function or an argument, with what may follow it in a header.


class TaggedReader:
    def __init__(
        self, scanner: Scanner, tool_format: ToolFormat, tags: TaggedArguments, enforced: bool
    ) -> None:
        """If a grammar `enforced` the call, no tag is missing or spaced in another way."""
        self._scanner, self._enforced = scanner, enforced
        lead, *self._inner, closing = re.split(r"\$(?:key|is_string|value)", tags.pattern)
        self._markers = tool_format.markers
        self._lead, self._tail = self._words(lead), self._words(tool_format.tail)
        self._closer = closing.strip()
        self._padding = closing[: closing.index(self._closer)]
        """A newline that belongs to the tag, at each end of a value. Any other space is its own."""
        self._closers = [closing] if enforced else [self._padding + self._closer, self._closer]
        self._next_call = self._words(tool_format.between + tool_format.head)
        self._after_calls = self._words(tool_format.after)
        # A call's tail may be two tags. The first ends the arguments, but may be left out.
        self._last = self._words(tool_format.tail.split()[-1])
        self._end = self._words(tool_format.tail.split()[0])
        self.first_words = [self._lead, self._end]
        self._unseen: list[str] = []
        """How a line begins that has one of the listed arguments which have not come yet."""
        self._around_key = self._padding + lead, self._inner[0].strip()

    def read(self, add: Add, parameters: Schema) -> Reading[bool]:
        """Passes them on as JSON, and returns whether they were complete."""
        scanner, before, listed = self._scanner, "{", parameters.get("properties")
        if self._padding and isinstance(listed, dict):
            self._unseen = [
                k.join(self._around_key) for k in itertools.islice(listed, MOST_NODES_READ)
            ]
        while (yield from scanner.accept_words(self._lead)):
            fields = []
            for inner in self._inner:
                if (field := (yield from self._up_to(self._words(inner)))) is None:
                    return False
                fields.append(field)
            key, *is_string = fields
            self._unseen = [each for each in self._unseen if each != key.join(self._around_key)]
            told = STRING if is_string == ["true"] else NOT_STRING
            kind = told if is_string else ArgumentType.of(parameters, key)
            add(f'{before}"{escaped(key)}": ')
            before = ", "
            if not (yield from self._value(add, kind)):
                return False
        closed = bool(
            (yield from scanner.match(self._end)) or (yield from scanner.match(self._last))
        )
        if not closed and not scanner.cut:  # The model may have stopped before the call's tail.
            closed = (yield from scanner.match(self._end, or_end=True)) is not None
        if closed:
            add("{}" if before == "{" else "}")
        return closed

    def _value(self, add: Add, kind: ArgumentType) -> Reading[bool]:
        """A string streams. What may be something else is held until it is whole."""
        scanner, held, streams, decided = self._scanner, list[str](), False, False
        # Unless it is enforced, an empty value may have its padding only once.
        if self._enforced or (yield from self._at_end()) is None:
            yield from scanner.accept([self._padding])
        while (end := (yield from self._at_end())) is None:
            if scanner.cut:
                scanner.skip_cut_marker(self._closers[:1])
            if not (run := (yield from scanner.take_run(self._padding + self._closer[0]))):
                return False
            held.append(run)
            if not decided and (decided := not run.isspace()):
                streams = kind.is_string(run.lstrip()[0])
                add('"' * streams)
            if streams:
                add(escaped("".join(held)))
                held.clear()
        scanner.skip(end)
        add('"' if streams else kind.as_json("".join(held)))
        return True

    def _at_end(self) -> Reading[int | None]:
        """The length of the closing tag, if the value ends here.

        Code may mention that tag, so it counts only before another argument or the call's end.
        Models also leave it out, before the call's end or a line with another listed argument.
        """
        scanner = self._scanner
        if closer := (yield from scanner.sees(self._closers)):
            for words in (*self.first_words, self._last):
                if (yield from scanner.match(words, len(closer), or_end=True)) is not None:
                    return len(closer)
        if self._enforced:
            return None
        ended = (yield from self._at_next_argument()) or (yield from self._at_tail())
        return 0 if ended else None

    def _at_next_argument(self) -> Reading[bool]:
        """Code may have such a line too. It is text if that argument later follows a closer."""
        scanner = self._scanner
        if not (yield from scanner.sees([self._padding + self._lead[0]])):
            return False
        if not (line := (yield from scanner.sees(self._unseen))):
            return False
        ends = self._closer + line, self._end[0], self._last[0]
        with scanner.looking_ahead():
            while (yield from scanner.peek()) and not (yield from scanner.sees(ends)):
                yield from scanner.take_run("".join(end[0] for end in ends))
            if not (yield from scanner.sees(ends[:1])):
                return True
        self._unseen.remove(line)
        return False

    def _at_tail(self) -> Reading[bool]:
        """Code may mention a call's tail too, so another call or the reply's end must follow."""
        scanner = self._scanner
        padding = yield from scanner.sees([self._padding])
        if not (yield from scanner.sees(self._tail[:1], len(padding))):
            return False
        if (end := (yield from scanner.match(self._tail))) is None:
            return False
        if (yield from scanner.match(self._next_call, end)):
            return True
        end = (yield from scanner.match(self._after_calls, end)) or end
        return (yield from scanner.ends_at(end)) and not scanner.cut

    def _up_to(self, words: Words) -> Reading[str | None]:
        scanner = self._scanner
        for at in range(MAX_NAME_CHARACTERS):
            if not (yield from scanner.peek(at)):
                scanner.skip(at)
                break
            if end := (yield from scanner.match(words, at)):
                return scanner.skip(end)[:at].lstrip()
        return None

    def _words(self, text: str) -> Words:
        return words_of(text, self._markers)
