"""What a reply may hold besides its content, and the formats in which models write reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from kvrelay_gateway.inputs.request import Function
from kvrelay_gateway.text.calls.formats import TOOL_FORMATS, ToolFormat

AFTER_THINKING = "\n\n"  # What may come between thinking and the text of a format.


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    reopens: bool = False
    """Thinking is a channel, to which a reply may turn at any point."""
    before_answer: str = ""
    """What begins the content, in a format whose markers also begin and end a chat's turns."""
    header: tuple[str, ...] = ()
    """The markers around any other channel's name, such as that of a remark before a call."""
    others: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(
            filter(None, (self.opener, self.closer, self.before_answer, *self.header, *self.others))
        )


THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = {
    "think": THINK,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", reopens=True),
    "harmony": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        reopens=True,
        before_answer="<|channel|>final<|message|>",
        header=("<|channel|>", "<|message|>"),
        others=("<|start|>", "<|constrain|>", "<|end|>"),
    ),
}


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
