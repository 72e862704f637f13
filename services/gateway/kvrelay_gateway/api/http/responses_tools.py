"""The tools of /v1/responses, as the plain functions that a chat offers to the model."""

import reprlib
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.inputs.request import MAX_TOOLS, Function, FunctionName
from kvrelay_gateway.inputs.unknown_fields import IgnoredNames, near_miss

_SERVED = frozenset(("function", "namespace"))
# The client runs these and counts on their calls, so they are refused instead of being left out.
_RUN_BY_CLIENT = ("custom", "local_shell", "shell", "apply_patch")
_left_out = IgnoredNames("hosted tool")


class _Function(Function):
    type: Literal["function"]


class _Namespace(FunctionName):
    type: Literal["namespace"]
    description: str = ""
    tools: list[_Function] = Field(max_length=MAX_TOOLS, fail_fast=True)


class _NamedFunction(FunctionName):
    type: Literal["function"]
    namespace: str = ""


def _type_of(tool: object) -> object:
    return tool.get("type") if isinstance(tool, dict) else None


def _tag_of(tool: object) -> str:
    """Returns a tag in brackets, which `validate` omits from a field's path in errors."""
    kind = tool.type if isinstance(tool, _Function | _Namespace) else _type_of(tool)
    return "[namespace]" if kind == "namespace" else "[function]"


def _is_hosted(tool: object) -> bool:
    """OpenAI keeps adding tools that run on its own servers, so any unknown type counts as one."""
    kind = _type_of(tool)
    return isinstance(kind, str) and not (kind in _RUN_BY_CLIENT or near_miss(kind, _SERVED))


def _without_hosted(tools: object) -> object:
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        return tools
    for tool in filter(_is_hosted, tools):
        _left_out.add(tool["type"])
    return [tool for tool in tools if not _is_hosted(tool)]


def _only_functions(choice: object) -> object:
    if (kind := _type_of(choice)) not in (None, "function"):
        raise ValueError(f"has the type {reprlib.repr(kind)}, but only a function can be chosen")
    return choice


_Tool = Annotated[
    Annotated[_Function, Tag("[function]")] | Annotated[_Namespace, Tag("[namespace]")],
    Discriminator(_tag_of),
]
Tools = Annotated[
    list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True), BeforeValidator(_without_hosted)
]
ToolChoice = Annotated[
    Literal["auto", "required", "none"] | _NamedFunction, BeforeValidator(_only_functions)
]


class OfferedTools:
    """Chat templates know no namespaces, so the model sees `namespace__function`."""

    def __init__(self, tools: Sequence[_Function | _Namespace]) -> None:
        self.for_chat: list[Json] = []
        self.namespaced: dict[str, Json] = {}
        """The namespace and the name for which each joined name stands."""
        self._plain = {tool.name for tool in tools if isinstance(tool, _Function)}
        for tool in tools:
            if isinstance(tool, _Function):
                self._offer(tool)
                continue
            for index, function in enumerate(tool.tools):
                name = self.joined_name(tool.name, function.name)
                self.namespaced[name] = {"namespace": tool.name, "name": function.name}
                # The namespace's own description is given once, with its first function.
                texts = ("" if index else tool.description, function.description)
                self._offer(function, name=name, description="\n\n".join(filter(None, texts)))

    def joined_name(self, namespace: str, name: str) -> str:
        if not namespace:
            return name
        joined, own = (
            f"{namespace.removesuffix('__')}__{name}",
            {"namespace": namespace, "name": name},
        )
        while joined in self._plain or self.namespaced.get(joined, own) != own:
            joined += "_"
        return joined

    def choice_for_chat(self, choice: str | _NamedFunction) -> str | Json:
        """A function's namespace may be left out where no other function has its name."""
        if isinstance(choice, str):
            return choice
        name = self.joined_name(choice.namespace, choice.name)
        alike = [joined for joined, own in self.namespaced.items() if own["name"] == name]
        if name not in self._plain and not choice.namespace and len(alike) == 1:
            [name] = alike
        return {"function": {"name": name}}

    def _offer(self, function: _Function, **changes: str) -> None:
        self.for_chat.append({"function": function.model_dump(exclude={"type"}) | changes})
