"""The tools of /v1/responses, as the plain functions that a chat offers to the model."""

import contextlib
import json
import reprlib
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field, Tag

from kvrelay_gateway.api.http.hosted_tools import leaving_out
from kvrelay_gateway.api.http.responses.client_tools import CLIENT_TOOLS, ClientToolType
from kvrelay_gateway.api.http.writer import Json, exact_json
from kvrelay_gateway.inputs.json_input import read_json_object
from kvrelay_gateway.inputs.request import MAX_TOOLS, Function, FunctionName
from kvrelay_gateway.inputs.validation import RequestModel, by_type, type_of

CUSTOM_ARGUMENT = "input"
_CALLABLE = ("function", "custom", *CLIENT_TOOLS)


class _Function(Function):
    type: Literal["function"]

    def function(self) -> Json:
        return {name: value for name, value in self if name != "type"}


class _InputFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: str = "lark"
    definition: str = ""


class _Custom(FunctionName):
    """It takes free text. Models are trained on functions, so that text is one's only argument."""

    type: Literal["custom"]
    description: str = ""
    format: _InputFormat = _InputFormat()

    def function(self) -> Json:
        texts = [self.description]
        if self.format.definition:
            syntax, definition = self.format.syntax, self.format.definition
            texts.append(f"Its {CUSTOM_ARGUMENT} must follow this {syntax} grammar:\n{definition}")
        listed = {"properties": {CUSTOM_ARGUMENT: {"type": "string"}}}
        parameters = {"type": "object", **listed, "required": [CUSTOM_ARGUMENT]}
        return {"name": self.name, "description": _paragraphs(*texts), "parameters": parameters}


class _ClientTool(RequestModel):
    type: ClientToolType

    @property
    def name(self) -> str:
        return self.type

    def function(self) -> Json:
        return CLIENT_TOOLS[self.type].function(self.name)


_Named = _Function | _Custom


class _Namespace(FunctionName):
    type: Literal["namespace"]
    description: str = ""
    tools: list[Annotated[_Named, by_type(_Named)]] = Field(max_length=MAX_TOOLS, fail_fast=True)


class _Chosen(FunctionName):
    type: Literal["function", "custom"] | ClientToolType
    namespace: str = ""


def _with_name(choice: object) -> object:
    if not isinstance(choice, dict):
        return choice
    if (kind := type_of(choice)) not in (None, *_CALLABLE):
        raise ValueError(f"has the type {reprlib.repr(kind)}, but only a function can be chosen")
    return {"name": kind} | choice if kind in CLIENT_TOOLS else choice


Tool = _Named | _ClientTool | _Namespace
Tools = Annotated[
    list[Annotated[Tool, by_type(Tool)]],
    Field(max_length=MAX_TOOLS, fail_fast=True),
    BeforeValidator(leaving_out(served=[*_CALLABLE, "namespace"])),
]
ToolChoice = Annotated[
    Literal["auto", "required", "none"] | Annotated[_Chosen, Tag("[tool]")],
    BeforeValidator(_with_name),
]


class Callee(NamedTuple):
    """What the caller knows a function as."""

    type: str
    name: str
    namespace: str = ""

    @property
    def names(self) -> Json:
        return {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})

    def item(self, arguments: str) -> Json:
        """A call of it. One that lacks what its type needs is given as a function's."""
        given: Json = {}
        with contextlib.suppress(ValueError):
            given = given if self.type == "function" else read_json_object(arguments.encode())
        if self.type == "custom":
            text = given.get(CUSTOM_ARGUMENT)
            text = text if isinstance(text, str) else arguments
            return {"type": "custom_tool_call", **self.names, "input": text}
        if (tool := CLIENT_TOOLS.get(self.type)) and tool.takes(given):
            written = exact_json(given | (tool.constants or {}))
            return {"type": f"{self.type}_call", tool.arguments_field: written}
        return {"type": "function_call", **self.names, "arguments": arguments}


class OfferedTools:
    """Chat templates know no namespaces, so the model sees `namespace__function`."""

    def __init__(self, given: Sequence[Tool]) -> None:
        """A tool that is given again, as by an item of the input, is offered once."""
        tools = given if len({t.name for t in given}) == len(given) else _distinct(given)
        self.for_chat: list[Json] = []
        self.callees = {t.name: Callee(t.type, t.name) for t in tools if t.type != "namespace"}
        """By the name that the model sees."""
        for tool in tools:
            if tool.type != "namespace":
                self.for_chat.append({"function": tool.function()})
                continue
            for index, inner in enumerate(tool.tools):
                name, function = self.joined_name(tool.name, inner.name), inner.function()
                self.callees[name] = Callee(inner.type, inner.name, tool.name)
                # The namespace's own description is given once, with its first function.
                text = _paragraphs("" if index else tool.description, function["description"])
                self.for_chat.append({"function": function | {"name": name, "description": text}})

    def joined_name(self, namespace: str, name: str) -> str:
        if not namespace:
            return name
        joined = f"{namespace.removesuffix('__')}__{name}"
        while (taken := self.callees.get(joined)) and taken[1:] != (name, namespace):
            joined += "_"
        return joined

    def choice_for_chat(self, choice: str | _Chosen) -> str | Json:
        """A function's namespace may be left out where no other function has its name."""
        if isinstance(choice, str):
            return choice
        name = self.joined_name(choice.namespace, choice.name)
        alike = [joined for joined, callee in self.callees.items() if callee.name == name]
        if name not in self.callees and not choice.namespace and len(alike) == 1:
            [name] = alike
        return {"function": {"name": name}}


def _distinct(tools: Sequence[Tool]) -> Sequence[Tool]:
    by_content = {json.dumps(t.model_dump(), sort_keys=True): t for t in tools}
    return list(by_content.values())


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
