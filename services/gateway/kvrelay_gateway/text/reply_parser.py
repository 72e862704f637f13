"""Sorts a reply into reasoning, content and tool calls, as its text arrives.

The parser is a generator that reads a character at a time and yields when it needs more, so its
result cannot depend on where the text was split, and its time is linear.
"""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import orjson

from kvrelay_gateway.text.reply_form import AFTER_THINKING, END_THINK, THINK, ReplyForm, Thinking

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
        """Whether there is a tool call, and the latest one is complete."""
        self.done = False
        """Whether the only call allowed is complete, so that the rest is ignored."""
        self._form = form
        self._markers = form.markers
        self._text, self._at, self._ended = "", 0, False
        self._cut = False
        self._space: list[str] = []  # Held back, since space next to a marker is not text.
        self._raw: list[str] = []  # What may be a call: it is content if it turns out not to be.
        self._new = Parsed()
        self._calls = 0
        self._has_content = False
        self._steps = self._parse()

    def push(self, text: str, *, last: bool, cut: bool = False) -> Parsed:
        """Returns what has become certain. `cut` says that a limit on length ended the reply."""
        self._cut = cut
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last
        next(self._steps, None)
        new, self._new = self._new, Parsed()
        return new

    def _parse(self) -> Reading[None]:
        form = self._form
        if not form.structured:  # A format's own text may begin with a space.
            yield from self._skip_space()
        opened = THINK in self._markers and (yield from self._accept([THINK]))
        if opened or form.thinking is Thinking.OPEN:
            yield from self._skip_space()
            self._space.clear()
            yield from self._prose(self._add_reasoning, END_THINK, self._markers, due=True)
            yield from self._accept([AFTER_THINKING]) if form.structured else self._skip_space()
            self._space.clear()
        elif form.thinking is Thinking.NEVER:
            self._markers = form.tool_format.markers if form.tools else ()
        elif self._cut and self._skip_cut_marker([THINK]):
            self._space.clear()
        while not self._markers:  # The rest is all content, so none of it is held back.
            self._add_content(self._text[self._at :])
            self._at = len(self._text)
            yield

        opener = form.tool_format.markers[0] if form.tools else None
        if opener and (yield from self._accept([opener])):
            yield from self._parse_calls(announced=True)
        elif opener and not form.tool_format.before and (yield from self._peek()) == "{":
            yield from self._parse_calls(announced=form.must_call)
        elif opener and form.must_call and self._skip_cut_marker([opener]):
            self._space.clear()
        markers = () if form.structured else self._markers
        while not self.done and (yield from self._prose(self._add_content, opener, markers)):
            yield from self._parse_calls(announced=True)
        if not self._calls:
            self._add_content("")

    def _prose(
        self,
        add: Callable[[str], None],
        until: str | None,
        markers: Iterable[str],
        due: bool = False,
    ) -> Reading[bool]:
        """Returns whether it met `until`. Any other marker is out of place, and is dropped.

        If the reply is cut, any start of a marker that is `due` is dropped too. Of another marker
        more than half must be there, since ordinary text can end with "<" or "[".
        """
        while True:
            if marker := (yield from self._accept(markers)):
                if marker == until:
                    return True
            elif self._cut and (
                (due and until and self._skip_cut_marker([until]))
                or self._skip_cut_marker(m for m in markers if len(m) < 2 * self._unread)
            ):
                self._space.clear()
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
            if (
                (yield from self._accept(self._markers))
                or self._skip_cut_marker(self._markers)
                or (yield from self._accept(tool_format.punctuation))
            ):
                self._space.clear()
                continue
            if (yield from self._peek()) != "{":
                break
            self._raw, calls = [], self._calls
            yield from self._parse_call(announced)
            if self._calls == calls:
                if announced and self._ended and not (yield from self._peek()):
                    self._space.clear()  # The call was cut short, and is no content.
                else:
                    self._space[:0] = space
                    self._add_content("".join(self._raw))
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

    def _skip_cut_marker(self, markers: Iterable[str]) -> bool:
        """Skips the rest of an ended reply, if that is the start of one of the markers."""
        if not (self._ended and self._unread):
            return False
        longer = (marker for marker in markers if len(marker) > self._unread)
        if found := any(marker.startswith(self._text[self._at :]) for marker in longer):
            self._at = len(self._text)
        return found

    @property
    def _unread(self) -> int:
        return len(self._text) - self._at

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
