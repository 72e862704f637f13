"""Reads the tool calls in a reply, as its text arrives."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay_gateway.inputs.request import Function
from kvrelay_gateway.text.calls.argument_types import json_value
from kvrelay_gateway.text.calls.arguments import (
    MAX_NAME_CHARACTERS,
    LiteralReader,
    TaggedReader,
    read_json,
)
from kvrelay_gateway.text.calls.formats import LiteralArguments, TaggedArguments, ToolFormat
from kvrelay_gateway.text.scanner import Reading, Scanner, Words, words_of

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


@dataclass
class CallPiece:
    """The next part of a call's arguments. The first piece also has its id and name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


class CallReader:
    """Subclasses find the calls, and this passes them on."""

    def __init__(
        self,
        scanner: Scanner,
        tool_format: ToolFormat,
        tools: Sequence[Function],
        *,
        must_call: bool,
        one_call: bool,
    ) -> None:
        self.pieces: list[CallPiece] = []
        """Those that are new. Their reader replaces the list."""
        self.count = 0
        self.called = False
        """Whether there is a call, and the latest one is complete."""
        self.done = False
        """Whether the only call allowed is complete, so that the rest is ignored."""
        self._scanner, self._format, self._tools = scanner, tool_format, tools
        self._must_call, self._one_call = must_call, one_call

    def read(self, announced: bool, markers: Sequence[str]) -> Reading[str | None]:
        """Reads calls until something else comes. Unless `announced`, only known names count.

        Returns the text that it took and that is no call, or None if the reply ended in a call that
        was too short to pass on.
        """
        raise NotImplementedError

    @property
    def _may_stream(self) -> bool:
        """Required calls after the first come whole or not at all, since a small model may go on
        calling until it runs out of tokens.
        """
        return not (self._must_call and self.count)

    def _tool(self, name: object) -> Function | None:
        return next((tool for tool in self._tools if tool.name == name), None)

    def _begin(self, name: str) -> None:
        self.pieces.append(CallPiece(self.count, self._format.new_id(), name))
        self.count += 1

    def _add(self, text: str) -> None:
        if not self.pieces:
            self.pieces.append(CallPiece(self.count - 1))
        self.pieces[-1].arguments += text


class ObjectReader(CallReader):
    """For the formats in which a call is a JSON object with a name and arguments."""

    _raw: list[str]  # What may be a call: it is content if it turns out not to be.

    def read(self, announced: bool, markers: Sequence[str]) -> Reading[str | None]:
        scanner, tool_format = self._scanner, self._format
        frame = tool_format.before + tool_format.between + tool_format.after
        punctuation = "".join(c for c in "[];" if c in re.sub(r"\[\w+\]", "", frame))
        punctuation += "," * bool(punctuation)
        while not self.done:
            self._raw, count = [(yield from scanner.take_space())], self.count
            if (
                (yield from scanner.accept(markers))
                or scanner.skip_cut_marker(markers)
                or (yield from scanner.accept(punctuation))
            ):
                continue
            if (yield from scanner.peek()) != "{":
                return self._raw[0]
            yield from self._read_call(announced)
            if self.count == count:
                cut_short = announced and scanner.ended and not scanner.unread
                return None if cut_short else "".join(self._raw)
            self.done = self._one_call
        return ""

    def _read_call(self, announced: bool) -> Reading[None]:
        """Its arguments stream if they follow its name, as they nearly always do."""
        members: dict[str, str] = {}
        scanner, may_stream, begun = self._scanner, self._may_stream, False
        while (yield from self._expect("," if members else "{")):
            key = json_value((yield from self._value_text()))
            if not isinstance(key, str) or not (begun or key in _CALL_KEYS):
                return
            if not (yield from self._expect(":")):
                return
            opens = key in _ARGUMENT_KEYS and not begun and (yield from scanner.peek()) == "{"
            if opens and may_stream and (begun := self._begin_if_named(members, announced)):
                self.called = yield from read_json(scanner, self._add)
            else:
                members[key] = yield from self._value_text()
        if (yield from self._expect("}", then_space=False)) and not begun:
            arguments = next((members[key] for key in _ARGUMENT_KEYS if key in members), "null")
            if (inner := json_value(arguments)) is None or isinstance(inner, str):
                arguments = inner or "{}"
            if isinstance(json_value(arguments), dict) and self._begin_if_named(members, announced):
                self._add(arguments)
                self.called = True

    def _begin_if_named(self, members: dict[str, str], announced: bool) -> bool:
        name = json_value(members.get("name", ""))
        if named := bool(isinstance(name, str) and name and (announced or self._tool(name))):
            self._begin(str(name))
        return named

    def _value_text(self) -> Reading[str]:
        start = len(self._raw)
        yield from read_json(self._scanner, self._raw.append)
        return "".join(self._raw[start:])

    def _expect(self, mark: str, then_space: bool = True) -> Reading[bool]:
        self._raw.append((yield from self._scanner.take_space()))
        self._raw.append(found := (yield from self._scanner.accept([mark])))
        if found and then_space:
            self._raw.append((yield from self._scanner.take_space()))
        return bool(found)


class PatternReader(CallReader):
    """For every other format. Space around a pattern's words does not matter."""

    def read(self, announced: bool, markers: Sequence[str]) -> Reading[str | None]:
        scanner, spelt = self._scanner, self._format
        heads, first = (
            [spelt.before + head for head in (spelt.head, *spelt.other_heads)],
            self.count,
        )
        heads += spelt.other_heads if spelt.before else ()
        if not spelt.opener:
            yield from scanner.accept(spelt.markers[:1])
        while not self.done and (found := (yield from self._find_name(heads, announced))):
            name, end = found
            if not name:
                scanner.skip(end)
                return None
            header = re.sub("|".join(map(re.escape, markers)), "", scanner.skip(end))
            count = self.count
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
            start = yield from scanner.match(self._words(head), or_end=announced and scanner.cut)
            if start is not None:
                break
        else:
            return None
        while start < MAX_NAME_CHARACTERS and (yield from scanner.peek(start)).isspace():
            start += 1
        if not (announced or (yield from scanner.sees([t.name for t in self._tools], start))):
            return None
        for at in range(start, start + MAX_NAME_CHARACTERS):
            for words in [ending] if ending else self._arguments_reader().first_words:
                if at > start and (end := (yield from scanner.match(words, at))):
                    name = self._name_in(scanner.ahead(start, at), has_extras)
                    known = name and (announced or self._tool(name))
                    return (name, end if ending else at) if known else None
                if announced and scanner.cut and (yield from scanner.match(words, at, or_end=True)):
                    return "", scanner.unread
            character = yield from scanner.peek(at)
            if not character or (character.isspace() and not has_extras):
                return None
            if character in "<[" and not (yield from scanner.sees(self._inside_headers, at)):
                is_cut = scanner.cut and any(scanner.ends_in(m, at) for m in self._inside_headers)
                return ("", scanner.unread) if announced and is_cut else None
            if (yield from scanner.sees(self._format.other_heads, at)):
                return None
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
            return TaggedReader(self._scanner, self._format, syntax)
        assert isinstance(syntax, LiteralArguments)
        return LiteralReader(self._scanner, syntax)

    def _words(self, text: str) -> Words:
        return words_of(text, self._format.markers)
