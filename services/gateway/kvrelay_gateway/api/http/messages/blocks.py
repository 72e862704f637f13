"""Reads Anthropic's messages, which are lists of blocks, as the messages of a chat."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.inputs.request import Content
from kvrelay_gateway.inputs.validation import RequestModel, by_type

Describe = Callable[[str], str]
"""Gives the text that stands for a reference to a tool."""


class _Text(RequestModel):
    type: Literal["text"]
    text: str
    citations: list[Any] = Field([])


class _PlainSource(RequestModel):
    type: Literal["text"]
    data: str
    media_type: str = "text/plain"


class _BlocksSource(RequestModel):
    type: Literal["content"]
    content: Content

    @property
    def data(self) -> str:
        return self.content


class _SearchResult(RequestModel):
    type: Literal["search_result"]
    source: str
    title: str
    content: Content

    @property
    def text(self) -> str:
        return "\n".join((self.title, self.source, self.content))


class _Document(RequestModel):
    type: Literal["document"]
    source: Annotated[_PlainSource | _BlocksSource, by_type(_PlainSource | _BlocksSource)]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class _ToolReference(RequestModel):
    """The result of a client's search among its own tools."""

    type: Literal["tool_reference"]
    tool_name: str


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Textual = _Text | _Document | _SearchResult | _ToolReference
Texts = Annotated[
    list[Annotated[_Textual, by_type(_Textual)]],
    Field(fail_fast=True),
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[_Textual]),
]


class _Thinking(RequestModel):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class _RedactedThinking(RequestModel):
    """Only Anthropic can read it."""

    type: Literal["redacted_thinking"]
    data: str


class _ToolUse(RequestModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: dict[str, Any] | None = None


class _ToolResult(RequestModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = Field([])
    is_error: bool = False


_Block = _Textual | _Thinking | _RedactedThinking | _ToolUse | _ToolResult


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[_Block, by_type(_Block)]],
        Field(fail_fast=True),
        BeforeValidator(_as_blocks, json_schema_input_type=str | list[_Block]),
    ]
    output_config: dict[str, Any] | None = None

    def as_messages(self, describe: Describe) -> Iterator[Json]:
        """Each result is a message of its own in a chat."""
        if not self.content:
            yield {"role": self.role}
        for kind, group in itertools.groupby(self.content, self._role_of):
            if kind != "tool":
                yield _message(kind, list(group), describe)
                continue
            for result in group:
                assert result.type == "tool_result"
                # Templates have no place for `is_error`, so the text says it.
                text = "Error: " * result.is_error + joined(result.content, describe)
                yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}

    def _role_of(self, block: _Block) -> str:
        if block.type == "tool_result":
            return "tool"
        return "assistant" if block.type == "tool_use" else self.role


def joined(blocks: Sequence[_Textual], describe: Describe, between: str = "\n") -> str:
    texts = [describe(b.tool_name) if b.type == "tool_reference" else b.text for b in blocks]
    return between.join(texts)


def _message(role: str, blocks: Sequence[_Block], describe: Describe) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        if block.type == "tool_use":
            function = {"name": block.name, "arguments": block.input}
            calls.append({"id": block.id, "function": function})
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type != "redacted_thinking" and block.type != "tool_result":
            texts.append(block)
    # An assistant's blocks are parts of one text, which citations have cut up.
    text = joined(texts, describe, between="" if role == "assistant" else "\n")
    reasoning = "\n".join(thoughts)
    return {"role": role, "content": text, "reasoning": reasoning, "tool_calls": calls}
