"""Sorts a reply into reasoning, content and tool calls, as its text arrives.

The parser is a generator that yields when it needs more of the text, so its result cannot depend on
where the text was split, and its time is linear.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from kvrelay_gateway.text.calls.object_reader import ObjectReader
from kvrelay_gateway.text.calls.pattern_reader import PatternReader
from kvrelay_gateway.text.calls.reader import CallPiece
from kvrelay_gateway.text.reply_form import AFTER_THINKING, ReplyForm, Thinking
from kvrelay_gateway.text.scanner import Add, Reading, Scanner

MOST_HEADER_CHARACTERS = 100
_ORDINARY_TAG = re.compile(r"</?[\w:]+>")  # As <think> is, and <|channel|> is not.


@dataclass
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self._form, self._markers = form, form.markers
        self._scanner, spelt = Scanner(), form.tool_format
        self._new_reader = partial(
            ObjectReader if spelt.is_json_object else PatternReader,
            self._scanner,
            spelt,
            form.tools,
            must_call=form.must_call,
            one_call=form.one_call or spelt.one_call,
            enforced=form.calls_are_enforced,
        )
        self._calls = self._new_reader()
        self._call_starts = (spelt.markers[0], *spelt.other_heads) if form.tools else ()
        self._space: list[str] = []  # Held back, since space next to a marker is not text.
        self._new = Parsed()
        self._has_content = False
        self._steps = self._parse()

    @property
    def called(self) -> bool:
        """Whether there is a tool call, and the latest one is complete."""
        return self._calls.called

    @property
    def done(self) -> bool:
        """Whether the only call allowed is complete, so that the rest is ignored."""
        return self._calls.done

    def push(self, text: str, *, last: bool, cut: bool = False) -> Parsed:
        """Returns what has become certain. `cut` says that a limit on length ended the reply."""
        self._scanner.feed(text, last=last, cut=cut)
        next(self._steps, None)
        new, self._new = self._new, Parsed()
        new.calls, self._calls.pieces = self._calls.pieces, []
        return new

    def _parse(self) -> Reading[None]:
        form, scanner, reasoning = self._form, self._scanner, self._form.reasoning
        if not form.structured:  # A format's own text may begin with a space.
            self._space.append((yield from scanner.take_space()))
        opened = reasoning.opener in self._markers and (
            yield from scanner.accept([reasoning.opener])
        )
        if opened or form.thinking is Thinking.OPEN:
            yield from self._parse_reasoning()
        elif form.thinking is Thinking.NEVER:
            self._markers = form.call_markers
        elif scanner.cut and scanner.skip_cut_marker([reasoning.opener]):
            self._space.clear()
        while not self._markers:  # The rest is all content, so none of it is held back.
            self._add_content(scanner.skip(scanner.unread))
            yield

        if form.tools and not self.done:
            yield from self._parse_opening_calls()
        if form.structured and reasoning.before_answer in self._markers:
            yield from scanner.accept([reasoning.before_answer])
            scanner.skip_cut_marker([reasoning.before_answer])
        reopens = reasoning.reopens and reasoning.opener in self._markers
        ends, markers = [*self._call_starts, *[reasoning.opener] * reopens], self._markers
        if form.structured:
            ends, markers = [], ()
        while not self.done and (end := (yield from self._prose(self._add_content, ends, markers))):
            if end == reasoning.opener:
                scanner.skip(len(end))
                yield from self._parse_reasoning()
            else:
                yield from self._parse_calls(self._add_content, end == form.tool_format.markers[0])
        if not self._calls.count:
            self._add_content("")

    def _parse_reasoning(self) -> Reading[None]:
        """Some models begin a call without ending their thinking, which then ends with it."""
        form, scanner, closer = self._form, self._scanner, self._form.reasoning.closer
        yield from scanner.take_space()
        self._space.clear()
        starts = self._call_starts[: not form.tool_format.is_json_object]
        count, ends = self._calls.count, [closer, *starts]
        while end := (yield from self._prose(self._add_reasoning, ends, self._markers, due=closer)):
            if end == closer:
                scanner.skip(len(end))
                break
            if (yield from self._only_thinks_of_a_call()):
                ends = [closer]
                continue
            yield from self._parse_calls(self._add_reasoning, announced=False)
            if self._calls.count > count:
                yield from scanner.accept_words([closer])
                break
        yield from scanner.accept([AFTER_THINKING]) if form.structured else scanner.take_space()
        self._space.clear()

    def _only_thinks_of_a_call(self) -> Reading[bool]:
        """Whether a call comes next, and then the end of the thinking, and then more text."""
        scanner, reasoning, trial = self._scanner, self._form.reasoning, self._new_reader()
        ends = reasoning.closer, reasoning.opener
        with scanner.looking_ahead():
            yield from trial.read(False, self._markers)
            if not trial.count:
                return False
            while (yield from scanner.peek()) and not (yield from scanner.sees(ends)):
                yield from scanner.take_run("".join(end[0] for end in ends))
            if not (yield from scanner.accept([reasoning.closer])):
                return False
            yield from scanner.take_space()
            return bool((yield from scanner.peek()))

    def _parse_opening_calls(self) -> Reading[None]:
        """Only here can calls come without their marker, or in place of a format's text."""
        form, scanner, spelt = self._form, self._scanner, self._form.tool_format
        if (yield from scanner.sees(spelt.markers[:1])):
            yield from self._parse_calls(self._add_content, announced=True)
        elif not spelt.opener and (yield from scanner.peek()) == (spelt.before + spelt.head)[0]:
            yield from self._parse_calls(self._add_content, announced=form.must_call)
        elif form.must_call and scanner.skip_cut_marker(spelt.markers[:1]):
            self._space.clear()

    def _prose(
        self, add: Add, ends: Sequence[str], markers: Sequence[str], due: str = ""
    ) -> Reading[str]:
        """Returns which of `ends` comes next, if one does. Any other marker is a stray one.

        If the reply is cut, any start of a marker that is `due` is dropped too. Of another marker
        more than half must be there, since ordinary text can end with "<" or "[".
        """
        scanner, firsts = self._scanner, "".join(sorted({each[0] for each in (*ends, *markers)}))
        while character := (yield from scanner.peek()):
            if character in firsts:
                if end := (yield from scanner.sees(ends)):
                    return end
                marker = yield from scanner.sees(markers)
                begun = [m for m in markers if m == due or len(m) < 2 * scanner.unread]
                if scanner.cut and scanner.skip_cut_marker(begun):
                    self._space.clear()
                    continue
                if (yield from self._skip_header()):
                    continue
                if scanner.skip(len(marker)):
                    if text := self._without_framing(marker):
                        add(text)
                    continue
            run = yield from scanner.take_run(firsts)
            if text := run.rstrip():
                add(text)
            self._space.append(run[len(text) :])
        return ""

    def _skip_header(self) -> Reading[bool]:
        """Skips a channel's name and what goes with it, if they come next."""
        scanner, header = self._scanner, self._form.reasoning.header
        if header and header[0] in self._markers and (yield from scanner.sees(header[:1])):
            for at in range(len(header[0]), MOST_HEADER_CHARACTERS):
                if (yield from scanner.sees(header[1:], at)):
                    return bool(scanner.skip(at + len(header[1])))
        return False

    def _parse_calls(self, add: Add, announced: bool) -> Reading[None]:
        """`add` takes what turns out not to be a call."""
        scanner, start = self._scanner, self._scanner.position
        rest = yield from self._calls.read(announced, self._markers)
        if scanner.position == start:  # What looked like their start began no call.
            if (yield from self._skip_header()):
                rest = ""
            else:
                rest = (yield from scanner.accept(self._markers)) or scanner.skip(1)
        if rest and not (self._form.structured and add == self._add_content):
            rest = self._without_framing(rest)
        if rest is None:
            self._space.clear()
        elif rest.strip():
            add(rest)
        elif not self._has_content and add == self._add_content:
            self._space.clear()
        elif rest:
            self._space = [rest]

    def _without_framing(self, text: str) -> str:
        """Drops stray markers, but not an ordinary tag, which an answer about code may mention.

        Once there is a call, or one is due, a call's tags are no longer taken for mentions.
        """
        of_calls = self._form.call_markers if self._calls.count or self._form.must_call else ()
        for marker in self._markers:
            if marker in of_calls or not _ORDINARY_TAG.fullmatch(marker):
                text = text.replace(marker, "")
        return text

    def _add_content(self, text: str) -> None:
        self._new.content += self._release_space() + text
        self._has_content = True

    def _add_reasoning(self, text: str) -> None:
        self._new.reasoning += self._release_space() + text

    def _release_space(self) -> str:
        space, self._space = self._space, []
        return "".join(space)
