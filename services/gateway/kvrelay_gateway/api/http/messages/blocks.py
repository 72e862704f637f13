"""Reads Anthropic's messages, which are lists of blocks, as the messages of a chat."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.inputs.content import (
    SEND_BYTES,
    Attachment,
    Content,
    Pieces,
    attachment,
    joined_pieces,
)
from kvrelay_gateway.inputs.validation import RequestModel, by_type

Describe = Callable[[str], str]
"""Gives the text that stands for a reference to a tool."""


class _Text(RequestModel):
    type: Literal["text"]
    text: str
    citations: list[Any] = Field(default_factory=list)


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


def _picture_in(source: object) -> Attachment:
    match source:
        case {"type": "base64", "data": given} | {"type": "url", "url": given}:
            return attachment("image", given)
    raise ValueError(f"has neither base64 data nor a URL: {SEND_BYTES}")


class _Image(RequestModel):
    type: Literal["image"]
    source: Annotated[
        Attachment, PlainValidator(_picture_in, json_schema_input_type=dict[str, str])
    ]


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Textual = _Text | _Document | _SearchResult | _ToolReference
_Shown = _Textual | _Image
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
    content: Annotated[
        list[Annotated[_Shown, by_type(_Shown)]],
        Field(fail_fast=True),
        BeforeValidator(_as_blocks, json_schema_input_type=str | list[_Shown]),
    ] = Field([])
    is_error: bool = False


_Block = _Shown | _Thinking | _RedactedThinking | _ToolUse | _ToolResult


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[_Block, by_type(_Block)]],
        Field(fail_fast=True),
        BeforeValidator(_as_blocks, json_schema_input_type=str | list[_Block]),
    ]
    output_config: dict[str, Any] | None = None

    def as_messages(self, field: str, describe: Describe) -> Iterator[Json]:
        """Each result is a message of its own in a chat. `field` names the turn's content."""
        if not self.content:
            yield {"role": self.role}
        for kind, group in itertools.groupby(
            enumerate(self.content), lambda each: self._role_of(each[1])
        ):
            if kind != "tool":
                yield _message(kind, field, group, describe)
                continue
            for number, result in group:
                assert result.type == "tool_result"
                inner = f"{field}.{number}.content"
                pieces = [
                    _piece(each, inner, at, describe) for at, each in enumerate(result.content)
                ]
                if result.is_error:  # Templates have no place for this, so the text says it.
                    first = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
                    pieces.insert(0, f"Error: {first}")
                yield {
                    "role": "tool",
                    "tool_call_id": result.tool_use_id,
                    "content": joined_pieces(pieces),
                }

    def _role_of(self, block: _Block) -> str:
        if block.type == "tool_result":
            return "tool"
        return "assistant" if block.type == "tool_use" else self.role


def joined(blocks: Sequence[_Textual], describe: Describe) -> str:
    return "\n".join(_text(block, describe) for block in blocks)


def _text(block: _Textual, describe: Describe) -> str:
    return describe(block.tool_name) if block.type == "tool_reference" else block.text


def _piece(block: _Shown, field: str, part: int, describe: Describe) -> str | Attachment:
    if block.type == "image":
        return replace(block.source, field=field, part=part)
    return _text(block, describe)


def _message(
    role: str, field: str, blocks: Iterable[tuple[int, _Block]], describe: Describe
) -> Json:
    pieces: Pieces = []
    thoughts, calls = [], []
    for number, block in blocks:
        if block.type == "tool_use":
            function = {"name": block.name, "arguments": block.input}
            calls.append({"id": block.id, "function": function})
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type != "redacted_thinking" and block.type != "tool_result":
            pieces.append(_piece(block, field, number, describe))
    # An assistant's blocks are parts of one text, which citations have cut up.
    text = joined_pieces(pieces, between="" if role == "assistant" else "\n")
    reasoning = "\n".join(thoughts)
    return {"role": role, "content": text, "reasoning": reasoning, "tool_calls": calls}
