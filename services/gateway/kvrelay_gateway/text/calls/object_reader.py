"""Reads calls in the formats where each is a JSON object with a name and arguments."""

import re
from collections.abc import Sequence

from kvrelay_gateway.text.calls.json_values import json_value, read_json
from kvrelay_gateway.text.calls.reader import CallReader
from kvrelay_gateway.text.scanner import Reading

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "id", "type", *_ARGUMENT_KEYS)


class ObjectReader(CallReader):
    _raw: list[str]  # What may be a call: it is content if it turns out not to be.

    def read(self, announced: bool, markers: Sequence[str]) -> Reading[str | None]:
        scanner, tool_format = self._scanner, self._format
        frame = tool_format.before + tool_format.between + tool_format.after
        punctuation = "".join(c for c in "[];" if c in re.sub(r"\[\w+\]", "", frame))
        punctuation += "," * bool(punctuation)
        self._raw = []
        while not self.done:
            if count := self.count:  # What stands around a call is no text.
                self._raw = []
            self._raw.append((yield from scanner.take_space()))
            if marker := (yield from scanner.accept(markers)):
                self._raw.append(marker)
                continue
            if scanner.skip_cut_marker(markers) or (yield from scanner.accept(punctuation)):
                continue
            if (following := (yield from scanner.peek())) != "{":
                return None if scanner.cut and not following else "".join(self._raw)
            yield from self._read_call(announced)
            if self.count == count:
                cut_short = announced and not (yield from scanner.peek())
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
        mended: list[str] = []
        yield from read_json(self._scanner, mended.append, as_written=self._raw.append)
        return "".join(mended)

    def _expect(self, mark: str, then_space: bool = True) -> Reading[bool]:
        self._raw.append((yield from self._scanner.take_space()))
        self._raw.append(found := (yield from self._scanner.accept([mark])))
        if found and then_space:
            self._raw.append((yield from self._scanner.take_space()))
        return bool(found)
