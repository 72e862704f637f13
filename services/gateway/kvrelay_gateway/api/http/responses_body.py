"""Reads the body of /v1/responses as a chat. Nothing is stored, so its input is the history."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, Field, SkipValidation, Tag

from kvrelay_gateway.api.http.bodies import (
    NamedSchema,
    ResponseFormat,
    ResponseOptions,
    structure_in,
)
from kvrelay_gateway.api.http.responses_tools import OfferedTools, ToolChoice, Tools
from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.errors import invalid
from kvrelay_gateway.inputs import foreign_fields
from kvrelay_gateway.inputs.request import MAX_MESSAGES, Chat, Content, Options, Request
from kvrelay_gateway.inputs.validation import (
    Integer,
    JsonObject,
    RequestModel,
    known_to,
    take,
    validate,
)


class _Message(RequestModel):
    unsupported = foreign_fields.OF_MESSAGES

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""
    phase: str | None = None


class _Call(RequestModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""


class _Result(RequestModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class _Summary(RequestModel):
    type: str = "summary_text"
    text: str


class _Thought(RequestModel):
    type: Literal["reasoning"]
    content: Content = ""
    summary: list[_Summary] = Field([], fail_fast=True)


def _kind(item: object) -> object:
    """Returns a tag in brackets, which `validate` omits from a field's path in errors."""
    return f"[{item.get('type') or 'message'}]" if isinstance(item, dict) else None


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_Item = Annotated[
    Annotated[_Message, Tag("[message]")]
    | Annotated[_Call, Tag("[function_call]")]
    | Annotated[_Result, Tag("[function_call_output]")]
    | Annotated[_Thought, Tag("[reasoning]")],
    Discriminator(
        _kind,
        custom_error_type="item_type",
        custom_error_message="It should be a message, function_call, its output, or reasoning",
    ),
]


class _Format(NamedSchema):
    unsupported = foreign_fields.OF_TEXT_FORMATS

    type: Literal["text", "json_object", "json_schema"] = "text"


class _TextOptions(RequestModel):
    unsupported = foreign_fields.OF_TEXT_OPTIONS

    format: _Format = _Format()


class _Reasoning(RequestModel):
    unsupported = foreign_fields.OF_REASONING

    effort: str | None = None


class ResponsesFields(RequestModel):
    input: Annotated[
        list[_Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[_Item]),
    ]
    instructions: str | None = None
    max_output_tokens: Integer | None = Field(None, ge=0)
    tools: Tools = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    chat_template_kwargs: JsonObject = Field({})
    metadata: dict[str, str] = Field({}, max_length=16)
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = Field([], max_length=64, fail_fast=True)


RESPONSES_MODELS = (ResponsesFields, ResponseOptions, Options)
# A response has one choice, and no place for these.
UNOFFERED = ("n", "echo", "logprobs", "prompt_logprobs", "return_token_ids", "max_tokens")
_NAMES = {
    "messages": "input",
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
}


class ResponseContext(ResponseOptions):
    """What a response needs of its request."""

    repeated: SkipValidation[Json]
    namespaced: SkipValidation[Mapping[str, Json]]
    """The `namespace` and `name` of each function that the model knows by a joined name."""


def read_responses(fields: Json) -> tuple[Request, ResponseContext]:
    for name in ("previous_response_id", "conversation", "store"):
        if fields.get(name):
            raise invalid(name, "is not supported: nothing is stored, so send the history as input")
    for name in UNOFFERED:
        if fields.get(name) not in (None, Options.model_fields[name].default):
            raise invalid(name, "is not supported by /v1/responses")
    fields = known_to(RESPONSES_MODELS, fields, foreign_fields.OF_RESPONSES)
    own, envelope = take(ResponsesFields, fields), take(ResponseOptions, fields)
    if "message.output_text.logprobs" in own.include:
        raise invalid("include", "asks for logprobs, which /v1/responses does not support")
    tools = OfferedTools(own.tools)
    chat = {
        "messages": _messages(own.instructions, own.input, tools),
        "tools": tools.for_chat,
        "tool_choice": tools.choice_for_chat(own.tool_choice),
        "parallel_tool_calls": own.parallel_tool_calls,
        "reasoning_effort": own.reasoning.effort,
        "chat_template_kwargs": own.chat_template_kwargs,
    }
    wanted, names = own.text.format, dict(_NAMES)
    as_chat = {"type": wanted.type, "json_schema": {"schema": wanted.schema_}}
    if structure := structure_in(validate(ResponseFormat, as_chat)):
        if fields.get("structured_outputs") is not None:
            raise invalid("text.format", "cannot go with structured_outputs: give one format")
        fields["structured_outputs"] = structure
        names["structured_outputs"] = "text.format"
    options = validate(Options, fields | {"max_tokens": own.max_output_tokens})
    drops = own.truncation == "auto"
    request = Request(
        envelope.model, [validate(Chat, chat)], options, names=names, drops_old_turns=drops
    )
    repeated = own.model_dump(exclude={"input", "chat_template_kwargs", "include"}, by_alias=True)
    if wanted.type != "json_schema":
        repeated["text"] = {"format": {"type": wanted.type}}
    return request, ResponseContext(
        **dict(envelope), repeated=repeated, namespaced=tools.namespaced
    )


def _messages(instructions: str | None, items: Sequence[_Item], tools: OfferedTools) -> list[Json]:
    """A turn's reasoning, text and calls are separate items here, and one message in a chat."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def turn(unless_it_has: Sequence[str]) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or last.keys() & set(unless_it_has):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item:
            case _Thought():
                thought = item.content or "\n".join(part.text for part in item.summary)
                turn(["reasoning", "content", "tool_calls"])["reasoning"] = thought
            case _Message(role="assistant"):
                turn(["content", "tool_calls"])["content"] = item.content
            case _Message():
                messages.append({"role": item.role, "content": item.content})
            case _Call():
                name = tools.joined_name(item.namespace, item.name)
                call = {"id": item.call_id, "function": {"name": name, "arguments": item.arguments}}
                turn([]).setdefault("tool_calls", []).append(call)
            case _Result():
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": item.output}
                )
    return messages
