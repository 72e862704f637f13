"""Sorts a reply into reasoning, content and tool calls, as its text arrives.

The parser is a generator that reads a character at a time and yields when it needs more, so its
result cannot depend on where the text was split, and its time is linear.
"""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import orjson

from kvrelay_gateway.text.reply_form import END_THINK, THINK, ReplyForm, Thinking

T = TypeVar("T")
Reading = Generator[None, None, T]

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


@dataclass
class CallPiece:
    """The next part of a call's arguments. The first piece also has its id and name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self.called = False
        """It has a call, and its latest is whole."""
        self.done = False
        """It has the one call that it may have, and ignores the rest."""
        self._form = form
        self._markers = form.markers
        self._text, self._at, self._ended = "", 0, False
        self._space: list[str] = []  # Held back, since space next to a marker is not text.
        self._raw: list[str] = []  # What may be a call: it is content if it turns out not to be.
        self._new = Parsed()
        self._calls = 0
        self._has_content = False
        self._steps = self._parse()

    def push(self, text: str, *, last: bool) -> Parsed:
        """Returns what has become certain."""
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last
        next(self._steps, None)
        new, self._new = self._new, Parsed()
        return new

    def _parse(self) -> Reading[None]:
        form = self._form
        yield from self._skip_space()
        may_open = form.thinking is not Thinking.NEVER
        if (may_open and (yield from self._accept([THINK]))) or form.thinking is Thinking.OPEN:
            yield from self._skip_space()
            self._space.clear()
            yield from self._prose(self._add_reasoning, END_THINK, self._markers)
            yield from self._skip_space()
            self._space.clear()

        opener = form.tool_format.markers[0] if form.tools else None
        if opener and (yield from self._accept([opener])):
            yield from self._parse_calls(announced=True)
        elif opener and not form.tool_format.before and (yield from self._peek()) == "{":
            yield from self._parse_calls(announced=form.must_call)
        markers = () if form.structured else self._markers
        while not self.done and (yield from self._prose(self._add_content, opener, markers)):
            yield from self._parse_calls(announced=True)
        if not self._calls:
            self._add_content("")

    def _prose(
        self, add: Callable[[str], None], until: str | None, markers: Iterable[str]
    ) -> Reading[bool]:
        """Returns whether it met `until`. Any other marker is out of place, and is dropped."""
        while True:
            if marker := (yield from self._accept(markers)):
                if marker == until:
                    return True
            elif not (character := (yield from self._take())):
                return False
            elif character.isspace():
                self._space.append(character)
            else:
                add(character)

    def _parse_calls(self, announced: bool) -> Reading[None]:
        tool_format = self._form.tool_format
        space, self._space = self._space, []
        while not self.done:
            yield from self._skip_space()
            if (yield from self._accept([*tool_format.markers, *tool_format.punctuation])):
                self._space.clear()
                continue
            if self._ended and any(m.startswith(self._text[self._at :]) for m in self._markers):
                self._at = len(self._text)  # A marker that was cut short.
            if (yield from self._peek()) != "{":
                break
            self._raw, calls = [], self._calls
            yield from self._parse_call(announced)
            if self._calls == calls:
                if not (announced and self._ended and not (yield from self._peek())):
                    self._space[:0] = space
                    self._add_content("".join(self._raw))  # Unless it was merely cut short.
                return
            self._space.clear()
            self.done = self._form.one_call
        self._space = (self._space or space) if self._has_content else []

    def _parse_call(self, announced: bool) -> Reading[None]:
        """Its arguments stream if they follow its name, as they nearly always do.

        Required calls after the first come whole or not at all, since a small model may go on
        calling until it runs out of tokens.
        """
        members: dict[str, str] = {}
        may_stream, begun = not (self._form.must_call and self._calls), False
        while (yield from self._expect("," if members else "{")):
            key = _value((yield from self._value_text()))
            if not isinstance(key, str) or not (begun or key in _CALL_KEYS):
                return
            if not (yield from self._expect(":")):
                return
            opens = key in _ARGUMENT_KEYS and not begun and (yield from self._peek()) == "{"
            if opens and may_stream and (begun := self._begin_call(members, announced)):
                self.called = yield from self._scan(self._add_arguments)
            else:
                members[key] = yield from self._value_text()
        if (yield from self._expect("}", then_space=False)) and not begun:
            arguments = next((members[key] for key in _ARGUMENT_KEYS if key in members), "null")
            if (inner := _value(arguments)) is None or isinstance(inner, str):
                arguments = inner or "{}"
            if isinstance(_value(arguments), dict) and self._begin_call(members, announced):
                self._add_arguments(arguments)
                self.called = True

    def _begin_call(self, members: dict[str, str], announced: bool) -> bool:
        name = _value(members.get("name", ""))
        known = announced or any(name == tool.name for tool in self._form.tools)
        if not (known and isinstance(name, str) and name):
            return False
        self._new.calls.append(CallPiece(self._calls, self._form.tool_format.new_id(), name))
        self._calls += 1
        return True

    def _value_text(self) -> Reading[str]:
        characters: list[str] = []
        yield from self._scan(characters.append)
        return "".join(characters)

    def _scan(self, add: Callable[[str], None]) -> Reading[bool]:
        """Passes on one JSON value, by its quotes and brackets alone. Returns whether it ended."""
        depth, quoted, escaped = 0, False, False
        while character := (yield from self._peek()):
            if not quoted and (character == "<" or (not depth and character in ",}]")):
                break
            self._raw.append((yield from self._take()))
            add(character)
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            else:
                quoted = character == '"'
                depth += (character in "{[") - (character in "}]")
            if not depth and not quoted and character in '"}]':
                return True
        return False

    def _expect(self, mark: str, then_space: bool = True) -> Reading[bool]:
        yield from self._skip_space(self._raw)
        if found := bool((yield from self._accept([mark]))):
            self._raw.append(mark)
            if then_space:
                yield from self._skip_space(self._raw)
        return found

    def _skip_space(self, into: list[str] | None = None) -> Reading[None]:
        while (yield from self._peek()).isspace():
            (self._space if into is None else into).append((yield from self._take()))

    def _accept(self, literals: Iterable[str]) -> Reading[str]:
        """Takes the first of them that comes next, or returns ""."""
        for literal in literals:
            while literal.startswith(seen := self._text[self._at : self._at + len(literal)]):
                if seen == literal:
                    self._at += len(literal)
                    return literal
                if self._ended:
                    break
                yield
        return ""

    def _peek(self) -> Reading[str]:
        """Empty at the end of the reply."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def _take(self) -> Reading[str]:
        character = yield from self._peek()
        self._at += len(character)
        return character

    def _add_content(self, text: str) -> None:
        self._new.content += self._release_space() + text
        self._has_content = True

    def _add_reasoning(self, text: str) -> None:
        self._new.reasoning += self._release_space() + text

    def _release_space(self) -> str:
        space, self._space = self._space, []
        return "".join(space)

    def _add_arguments(self, text: str) -> None:
        if not self._new.calls:
            self._new.calls.append(CallPiece(self._calls - 1))
        self._new.calls[-1].arguments += text


def _value(text: str) -> object:
    """What the JSON stands for, or NotImplemented if it is broken."""
    try:
        return orjson.loads(text)
    except ValueError:
        return NotImplemented
