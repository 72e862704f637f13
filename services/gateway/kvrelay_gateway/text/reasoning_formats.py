"""The formats in which models write reasoning."""

from dataclasses import dataclass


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
