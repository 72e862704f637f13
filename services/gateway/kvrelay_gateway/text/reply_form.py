"""The forms in which models write tool calls and reasoning."""

import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from kvrelay_gateway.inputs.request import Function

THINK, END_THINK = "<think>", "</think>"
AFTER_THINKING = "\n\n"  # What may come between thinking and the text of a format.


@dataclass(frozen=True)
class ToolFormat:
    """Each call is a JSON object with a name and arguments. The formats differ around that."""

    markers: tuple[str, ...]
    """The first marker starts the calls."""
    before: str
    between: str
    after: str
    punctuation: str = ""
    """What a model may put between calls, besides markers and spaces."""
    arguments_key: str = "arguments"
    id_length: int | None = None
    """The length of call ids that its templates require, if any."""

    def spell(self, calls: Iterable[tuple[str, Any]]) -> str:
        objects = ({"name": name, self.arguments_key: arguments} for name, arguments in calls)
        spelt = (json.dumps(each, ensure_ascii=False) for each in objects)
        return self.before + self.between.join(spelt) + self.after

    def new_id(self) -> str:
        digits = secrets.token_hex(12)
        return digits[: self.id_length] if self.id_length else f"call_{digits}"


TOOL_FORMATS = {
    "hermes": ToolFormat(
        ("<tool_call>", "</tool_call>"),
        before="<tool_call>\n",
        between="\n</tool_call>\n<tool_call>\n",
        after="\n</tool_call>",
    ),
    "mistral": ToolFormat(("[TOOL_CALLS]",), "[TOOL_CALLS][", ", ", "]", "[],", id_length=9),
    # Its marker is optional, so a reply that begins with a brace may be a call.
    "llama3_json": ToolFormat(("<|python_tag|>",), "", "; ", "", ";,", "parameters"),
}


class Thinking(Enum):
    NEVER = auto()
    MAY_OPEN = auto()
    OPEN = auto()
    """The prompt ends inside a thinking block."""


@dataclass(frozen=True)
class ReplyForm:
    """What one reply may hold besides its content."""

    thinking: Thinking = Thinking.NEVER
    tool_format: ToolFormat = TOOL_FORMATS["hermes"]
    tools: Sequence[Function] = ()
    must_call: bool = False
    one_call: bool = False
    structured: bool = False
    """The content follows a grammar, so nothing in it is a marker."""
    begun: str = ""
    """The content that the reply continues, after any thinking, as it stands in the prompt."""
    may_think_unprompted: bool = False
    """The template knows nothing of thinking, but a reply that opens with it is read as such."""

    @property
    def markers(self) -> tuple[str, ...]:
        may_think = self.thinking is not Thinking.NEVER or self.may_think_unprompted
        thoughts = (THINK, END_THINK) if may_think else ()
        return thoughts + (self.tool_format.markers if self.tools else ())
