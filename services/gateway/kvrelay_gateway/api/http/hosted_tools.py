"""Leaves out the tools that a vendor runs on its own servers, such as web search."""

from collections.abc import Callable, Collection

from kvrelay_gateway.inputs.request import MAX_TOOLS
from kvrelay_gateway.inputs.unknown_fields import IgnoredNames, near_miss
from kvrelay_gateway.inputs.validation import type_of

_left_out = IgnoredNames("hosted tool")


def leaving_out(
    served: Collection[str], refused: tuple[str, ...] = ()
) -> Callable[[object], object]:
    """Makes a validator for a list of tools. Vendors keep adding hosted ones, so a type counts as
    one unless it is spelt nearly as one that is `served`, or begins as one that is `refused`.
    """

    def is_hosted(tool: object) -> bool:
        if not isinstance(kind := type_of(tool), str) or kind in served:
            return False
        return not (kind.startswith(refused) or near_miss(kind, frozenset(served)))

    def without_hosted(tools: object) -> object:
        if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
            return tools
        for tool in filter(is_hosted, tools):
            _left_out.add(tool["type"])
        return [tool for tool in tools if not is_hosted(tool)]

    return without_hosted
