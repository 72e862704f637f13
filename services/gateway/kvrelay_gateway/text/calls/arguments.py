"""Reads a call's arguments in any syntax, and passes them on as JSON while they arrive.

Each reader returns whether the arguments were complete.
"""

import itertools
import re
import sys

import orjson

from kvrelay_gateway.inputs.json_input import MAX_DEPTH
from kvrelay_gateway.text.calls.argument_types import (
    MOST_NODES_READ,
    NOT_STRING,
    STRING,
    ArgumentType,
)
from kvrelay_gateway.text.calls.formats import (
    LiteralArguments,
    TaggedArguments,
    ToolFormat,
)
from kvrelay_gateway.text.scanner import Add, Reading, Scanner, Words, words_of
from kvrelay_gateway.text.schema_tree import Schema

MAX_NAME_CHARACTERS = 320  # Of a function or an argument, with what may follow it in a header.

_QUOTES = ('"""', "'''", '"', "'")
_ESCAPED = dict(zip("ntrbfva0\\'\"", "\n\t\r\b\f\v\a\0\\'\"", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


def read_json(scanner: Scanner, add: Add) -> Reading[bool]:
    """Passes on one JSON value, by its quotes and brackets alone."""
    depth, quoted, escaped = 0, False, False
    while character := (yield from scanner.peek()):
        if not quoted and (character == "<" or (not depth and character in ",}]")):
            break
        add(scanner.skip(1))
        if quoted:
            quoted, escaped = escaped or character != '"', not escaped and character == "\\"
        else:
            quoted = character == '"'
            depth += (character in "{[") - (character in "}]")
        if not depth and not quoted and character in '"}]':
            return True
    return False


class TaggedReader:
    def __init__(self, scanner: Scanner, tool_format: ToolFormat, tags: TaggedArguments) -> None:
        self._scanner = scanner
        lead, *self._inner, closing = re.split(r"\$(?:key|is_string|value)", tags.pattern)
        self._markers = tool_format.markers
        self._lead, self._tail = self._words(lead), self._words(tool_format.tail)
        self._closer = closing.strip()
        self._padding = closing[: closing.index(self._closer)]
        """A newline that belongs to the tag, at each end of a value. Any other space is its own."""
        # A call's tail may be two tags. The first ends the arguments, but may be left out.
        self._last = self._words(tool_format.tail.split()[-1])
        self._end = self._words(tool_format.tail.split()[0])
        self.first_words = [self._lead, self._end]
        self._unseen: list[str] = []
        """How a line begins that has one of the listed arguments which have not come yet."""
        self._around_key = self._padding + lead, self._inner[0].strip()

    def read(self, add: Add, parameters: Schema) -> Reading[bool]:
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
            add(f'{before}"{_escaped(key)}": ')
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
        if (yield from self._at_end()) is None:  # An empty value may have its padding only once.
            yield from scanner.accept([self._padding])
        while (end := (yield from self._at_end())) is None:
            if scanner.cut:
                scanner.skip_cut_marker([self._padding + self._closer])
            if not (run := (yield from scanner.take_run(self._padding + self._closer[0]))):
                return False
            held.append(run)
            if not decided and (decided := not run.isspace()):
                streams = kind.is_string(run.lstrip()[0])
                add('"' * streams)
            if streams:
                add(_escaped("".join(held)))
                held.clear()
        scanner.skip(end)
        add('"' if streams else kind.as_json("".join(held)))
        return True

    def _at_end(self) -> Reading[int | None]:
        """The length of the closing tag, if the value ends here.

        Code may mention that tag, so it counts only before another argument or the call's end.
        Models also leave it out, before the call's end or a line with another listed argument.
        """
        scanner, padded = self._scanner, self._padding + self._closer
        if closer := (yield from scanner.sees([padded, self._closer])):
            for words in (*self.first_words, self._last):
                if (yield from scanner.match(words, len(closer), or_end=True)) is not None:
                    return len(closer)
        if (yield from scanner.sees([self._padding + self._lead[0]])) and (
            yield from scanner.sees(self._unseen)
        ):
            return 0
        padding = yield from scanner.sees([self._padding])
        if (yield from scanner.sees(self._tail[:1], len(padding))) and (
            yield from scanner.match(self._tail)
        ):
            return 0
        return None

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


class LiteralReader:
    """It takes JSON's spellings too, and commas where they are not needed."""

    def __init__(self, scanner: Scanner, syntax: LiteralArguments) -> None:
        self._scanner, self._syntax = scanner, syntax
        self._quotes = (syntax.quote, *_QUOTES) if syntax.quote else _QUOTES
        self.first_words: list[Words] = [[syntax.brackets[0]]]

    def read(self, add: Add, parameters: Schema) -> Reading[bool]:
        yield from self._scanner.accept_words(self.first_words[0])
        return (yield from self._members(add, self._syntax.brackets[1], self._syntax.assign, 1))

    def _members(self, add: Add, closer: str, assign: str, depth: int) -> Reading[bool]:
        """Of an object, or with no `assign` of a list."""
        scanner, separator = self._scanner, ""
        add("{" if assign else "[")
        while not (yield from scanner.accept_words([closer])):
            yield from scanner.take_space()
            if (yield from scanner.accept(",")):
                continue
            key = (yield from self._key(assign)) if assign else ""
            if key is None or not (yield from scanner.peek()):
                return False
            add(separator + key)
            separator = ", "
            if not (yield from self._value(add, depth)):
                return False
        add("}" if assign else "]")
        return True

    def _key(self, assign: str) -> Reading[str | None]:
        parts: list[str] = []
        if quote := (yield from self._scanner.accept(self._quotes)):
            yield from self._string(parts.append, quote)
        else:
            parts.append(_escaped((yield from self._bare(assign))))
        assigned = yield from self._scanner.accept_words([assign])
        return f'"{"".join(parts)}": ' if assigned else None

    def _value(self, add: Add, depth: int) -> Reading[bool]:
        scanner = self._scanner
        yield from scanner.take_space()
        raw = scanner.skip(bool((yield from scanner.sees(('r"', "r'")))))
        if quote := (yield from scanner.accept(self._quotes)):
            add('"')
            add('"' * (closed := (yield from self._string(add, quote, raw=bool(raw)))))
            return closed
        if opener := (yield from scanner.accept(_CLOSERS)):
            assign = ":" if opener == "{" else ""
            members = self._members(add, _CLOSERS[opener], assign, depth + 1)
            return depth < MAX_DEPTH and (yield from members)
        if scanner.cut:
            scanner.skip_cut_marker(self._quotes[:1])
        word = yield from self._bare("")
        if whole := bool(word and (yield from scanner.peek())):
            add(NOT_STRING.as_json(word))
        return whole

    def _bare(self, stop: str) -> Reading[str]:
        characters = []
        while (yield from self._scanner.peek()) not in f",)]}}<{stop}":
            characters.append(self._scanner.skip(1))
        return "".join(characters).strip()

    def _string(self, add: Add, quote: str, raw: bool = False) -> Reading[bool]:
        """Passes on what is between the quotes."""
        scanner, has_escapes = self._scanner, quote in _QUOTES and not raw
        while not (yield from self._closes(quote)):
            if has_escapes and (yield from scanner.accept("\\")):
                add((yield from self._escape()))
            elif scanner.cut and scanner.skip_cut_marker([quote]):
                return False
            elif run := (yield from scanner.take_run(quote[0] + "\\")):
                add(_escaped(run))
            else:
                return False
        return True

    def _closes(self, quote: str) -> Reading[bool]:
        """Models leave an apostrophe unescaped, so a quote counts only before punctuation."""
        scanner = self._scanner
        if not (yield from scanner.sees([quote])):
            return False
        for mark in ",)]}:=" if quote in _QUOTES else [""]:
            if (yield from scanner.match([mark] if mark else [], len(quote), or_end=True)):
                return bool(scanner.skip(len(quote)))
        return False

    def _escape(self) -> Reading[str]:
        """Python's escape, whose backslash has been taken, as JSON's."""
        scanner = self._scanner
        if (letter := (yield from scanner.peek())) in _ESCAPED:
            return _escaped(_ESCAPED[scanner.skip(1)])
        if count := _HEX_DIGITS.get(letter):
            yield from scanner.peek(count)
            digits = scanner.ahead(1, count + 1)
            if (
                re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits)
                and int(digits, 16) <= sys.maxunicode
            ):
                scanner.skip(count + 1)
                code = int(digits, 16)
                return _escaped(chr(code)) if code > 0xFFFF else f"\\u{code:04x}"
        return _escaped("\\")  # As in Python, an unknown escape keeps its backslash.


def _escaped(text: str) -> str:
    return orjson.dumps(text).decode()[1:-1]
