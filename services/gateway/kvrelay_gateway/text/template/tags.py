"""Finds out whether a template writes every part of a chat, each at its own place.

A copy of the chat gets a tag at both ends of each part, and is rendered. Looking for the parts
themselves would not do: a template may escape a text, and may happen to contain a short one.
"""

import bisect
import re
import secrets
from collections import defaultdict
from typing import Any

from kvrelay_gateway.text.template.fitting import Messages, Tools, thought_in

_INDEX_DIGITS = 6
_ANYWHERE = -1


class TaggedChat:
    def __init__(self, messages: Messages, tools: Tools) -> None:
        self._secret = str(10**15 + secrets.randbelow(10**15))  # No filter changes digits.
        self._parts: dict[str, tuple[int, str]] = {}  # By a tag's index: its place, and its field.
        # Templates differ in where they put the tools and the opening system text.
        place, previous = _ANYWHERE, "system"
        self._part = place, "tools"
        self.tools = [self._tool(tool) for tool in tools]
        self.messages: Messages = []
        for index, message in enumerate(messages):
            role = message["role"]
            opening = role == "system" and place == _ANYWHERE
            if not (opening or role == previous == "tool"):  # It may sort results by their calls.
                place = index
            self._part, previous = (place, f"messages[{index}]"), role
            self.messages.append(self._message(message))

    def lost_in(self, rendered: str) -> str | None:
        """The first field that is missing from the rendered copy, or out of order in it."""
        positions = defaultdict[str, list[int]](list)
        for order, after in enumerate(rendered.split(self._secret)[1:]):
            positions[after[:_INDEX_DIGITS]].append(order)
        start = end = 0
        previous = _ANYWHERE
        for index, (place, field) in self._parts.items():
            if place != previous:
                start, previous = end, place
            if not (own := positions.get(index)) or own[-1] < start:
                return field
            if place != _ANYWHERE and (at := own[bisect.bisect_left(own, start)]) > end:
                end = at
        return None

    def without_tags(self, text: str) -> str:
        return re.sub(rf"{self._secret}\d{{{_INDEX_DIGITS}}}", "", text)

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        description = tool["function"]["description"] + self._tag()
        return tool | {"function": tool["function"] | {"description": description}}

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        content = message["content"]
        thought = thought_in(content) if message["role"] == "assistant" else ""
        tagged = message | {"content": thought + self._text(content[len(thought) :])}
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [call | {"function": self._call(call)} for call in calls]
        return tagged

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if isinstance(arguments, str):
            arguments = self._text(arguments)
        elif arguments:
            arguments = arguments | {self._tag(): self._tag()}
        return {"name": self._text(name), "arguments": arguments}

    def _text(self, text: str) -> str:
        return f"{self._tag()}{text}{self._tag()}" if text and not text.isspace() else text

    def _tag(self) -> str:
        index = str(len(self._parts)).zfill(_INDEX_DIGITS)
        self._parts[index] = self._part
        return self._secret + index
