"""What the readers of tool calls share: passing calls on in pieces, as their text arrives."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_gateway.inputs.request import Function
from kvrelay_gateway.text.calls.formats import ToolFormat
from kvrelay_gateway.text.scanner import Reading, Scanner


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
        enforced: bool,
    ) -> None:
        self.pieces: list[CallPiece] = []
        """Those that are new. Their reader replaces the list."""
        self.count = 0
        self.called = False
        """Whether there is a call, and the latest one is complete."""
        self.done = False
        """Whether the only call allowed is complete, so that the rest is ignored."""
        self._scanner, self._format, self._tools = scanner, tool_format, tools
        self._must_call, self._one_call, self._enforced = must_call, one_call, enforced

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
