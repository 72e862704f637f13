"""Reads arguments that are written as in Python, or in Gemma's likeness of JSON."""

import re
import string
import sys

from kvrelay_gateway.inputs.json_input import MAX_DEPTH
from kvrelay_gateway.text.calls.argument_types import (
    NOT_STRING,
)
from kvrelay_gateway.text.calls.formats import (
    LiteralArguments,
)
from kvrelay_gateway.text.calls.json_values import escaped
from kvrelay_gateway.text.scanner import Add, Reading, Scanner, Words
from kvrelay_gateway.text.schema_tree import Schema

_QUOTES = ('"""', "'''", '"', "'")
_ESCAPED = dict(zip("ntrbfva\\'\"", "\n\t\r\b\f\v\a\\'\"", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


class LiteralReader:
    """It takes JSON's spellings too, and commas where they are not needed."""

    def __init__(self, scanner: Scanner, syntax: LiteralArguments) -> None:
        self._scanner, self._syntax = scanner, syntax
        self._quotes = (syntax.quote, *_QUOTES) if syntax.quote else _QUOTES
        self.first_words: list[Words] = [[syntax.brackets[0]]]

    def read(self, add: Add, parameters: Schema) -> Reading[bool]:
        """Passes them on as JSON, and returns whether they were complete."""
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
            parts.append(escaped((yield from self._bare(assign))))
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
        scanner = self._scanner
        while not (yield from self._closes(quote)):
            if quote in _QUOTES and (yield from scanner.accept("\\")):
                if raw:  # It keeps its backslashes, but the quote after one still ends nothing.
                    add(escaped("\\" + (yield from scanner.accept(["\\", quote[0]]))))
                else:
                    add((yield from self._escape()))
            elif scanner.cut and scanner.skip_cut_marker([quote]):
                return False
            elif run := (yield from scanner.take_run(quote[0] + "\\")):
                add(escaped(run))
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
            return escaped(_ESCAPED[scanner.skip(1)])
        octal = ""
        while len(octal) < 3 and (digit := (yield from scanner.accept(string.octdigits))):
            octal += digit
        if octal:
            return escaped(chr(int(octal, 8)))
        if count := _HEX_DIGITS.get(letter):
            yield from scanner.peek(count)
            digits = scanner.ahead(1, count + 1)
            if (
                re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits)
                and int(digits, 16) <= sys.maxunicode
            ):
                scanner.skip(count + 1)
                code = int(digits, 16)
                return escaped(chr(code)) if code > 0xFFFF else f"\\u{code:04x}"
        return escaped("\\")  # As in Python, an unknown escape keeps its backslash.
