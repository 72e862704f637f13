"""What a reply may hold besides its content."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from kvrelay_gateway.inputs.request import Function
from kvrelay_gateway.text.calls.formats import TOOL_FORMATS, ToolFormat
from kvrelay_gateway.text.reasoning_formats import THINK, ReasoningFormat

AFTER_THINKING = "\n\n"  # What may come between thinking and the text of a format.


class Thinking(Enum):
    NEVER = auto()
    MAY_OPEN = auto()
    OPEN = auto()
    """The prompt ends inside a thinking block."""


@dataclass(frozen=True)
class ReplyForm:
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
    reasoning: ReasoningFormat = THINK

    @property
    def markers(self) -> tuple[str, ...]:
        """The longest first, since one may begin with another."""
        may_think = self.thinking is not Thinking.NEVER or self.may_think_unprompted
        found = (self.reasoning.markers if may_think else ()) + self.call_markers
        return tuple(sorted(found, key=len, reverse=True))

    @property
    def calls_are_enforced(self) -> bool:
        return self.must_call or self.structured or any(tool.strict for tool in self.tools)

    @property
    def call_markers(self) -> tuple[str, ...]:
        return self.tool_format.markers if self.tools else ()
