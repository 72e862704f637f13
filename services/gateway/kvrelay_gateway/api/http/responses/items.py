"""Reads the input items of /v1/responses as the messages of a chat."""

import base64
import contextlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from kvrelay_gateway.api.http.responses.client_tools import CLIENT_TOOLS
from kvrelay_gateway.api.http.responses.tools import CUSTOM_ARGUMENT, OfferedTools, Tool, Tools
from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.inputs import foreign_fields
from kvrelay_gateway.inputs.content import Content, MixedContent, Pieces, in_field, joined_pieces
from kvrelay_gateway.inputs.request import MAX_MESSAGES
from kvrelay_gateway.inputs.validation import RequestModel, by_type

_OUR_REASONING = "kvrelay:"


def packed_reasoning(text: str) -> str:
    """For `encrypted_content`, which some clients send back in place of the text. Not encrypted."""
    return _OUR_REASONING + base64.b64encode(text.encode()).decode()


class _Message(RequestModel):
    unsupported = foreign_fields.OF_MESSAGES

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: MixedContent = ""
    phase: str | None = None


class _Call(RequestModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""


class _CustomCall(RequestModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str

    @property
    def arguments(self) -> Json:
        return {CUSTOM_ARGUMENT: self.input}


class _ClientToolCall(RequestModel):
    type: Literal["shell_call", "local_shell_call", "apply_patch_call"]
    call_id: str
    namespace: str = ""
    action: dict[str, Any] = Field({})
    operation: dict[str, Any] = Field({})

    @property
    def name(self) -> str:
        return self.type.removesuffix("_call")

    @property
    def arguments(self) -> Json:
        """As the model wrote them."""
        given, added = self.action | self.operation, CLIENT_TOOLS[self.name].constants or {}
        return {k: v for k, v in given.items() if v is not None and v != added.get(k)}


class _Result(RequestModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: MixedContent


class _ClientToolResult(RequestModel):
    type: Literal["shell_call_output", "local_shell_call_output", "apply_patch_call_output"]
    call_id: str = ""
    id: str = ""
    """In OpenAI's types, a local shell's result has its call's id here."""
    output: str | list[dict[str, Any]] = ""
    status: str = ""

    @property
    def text(self) -> str:
        output = self.output if isinstance(self.output, str) else to_json(self.output).decode()
        return "Error: " * (self.status == "failed") + (output or self.status)


class _Summary(RequestModel):
    type: str = "summary_text"
    text: str


class _Thought(RequestModel):
    type: Literal["reasoning"]
    content: Content = ""
    encrypted_content: str = ""
    summary: list[_Summary] = Field([], fail_fast=True)

    @property
    def text(self) -> str:
        if not self.content and self.encrypted_content.startswith(_OUR_REASONING):
            with contextlib.suppress(ValueError):
                return base64.b64decode(self.encrypted_content[len(_OUR_REASONING) :]).decode()
        return self.content or "\n".join(part.text for part in self.summary)


class _MoreTools(RequestModel):
    type: Literal["additional_tools"]
    role: str = "developer"
    tools: Tools


def as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_AnyCall = _Call | _CustomCall | _ClientToolCall
_Item = _Message | _AnyCall | _Result | _ClientToolResult | _Thought | _MoreTools
Items = Annotated[
    list[Annotated[_Item, by_type(_Item, unless_given="message")]],
    Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
    BeforeValidator(as_items, json_schema_input_type=str | list[_Item]),
]


def tools_in(items: Sequence[_Item]) -> list[Tool]:
    return [tool for item in items if item.type == "additional_tools" for tool in item.tools]


def as_messages(items: Sequence[_Item], tools: OfferedTools) -> list[Json]:
    """A turn's reasoning, text and calls are separate items here, and one message in a chat."""
    messages: list[Json] = []

    def turn(unless_it_has: Sequence[str]) -> Json:
        """One that has a call goes on until the result, since nothing may come between those."""
        last = messages[-1] if messages else {}
        has_ended = "tool_calls" not in last and last.keys() & set(unless_it_has)
        if has_ended or last.get("role") != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        match item:
            case _Message(role="assistant"):
                own, more = turn(["content"]), in_field(f"input.{index}.content", item.content)
                own["content"] = _joined(own["content"], more) if "content" in own else more
            case _Message():
                messages.append(
                    {"role": item.role, "content": in_field(f"input.{index}.content", item.content)}
                )
            case _Thought():
                own = turn(["reasoning", "content"])
                own["reasoning"] = "\n".join(filter(None, [own.get("reasoning"), item.text]))
            case _Call() | _CustomCall() | _ClientToolCall():
                name = tools.joined_name(item.namespace, item.name)
                call = {"id": item.call_id, "function": {"name": name, "arguments": item.arguments}}
                turn([]).setdefault("tool_calls", []).append(call)
            case _Result() | _ClientToolResult():
                if isinstance(item, _Result):
                    output, call_id = item.output, item.call_id
                else:
                    output, call_id = item.text, item.call_id or item.id
                content = in_field(f"input.{index}.output", output)
                messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
    return messages


def _joined(*contents: str | Pieces) -> str | Pieces:
    lists = ([each] if isinstance(each, str) else each for each in contents)
    return joined_pieces((piece for each in lists for piece in each), between="")
