"""Reads the body of /v1/responses as a chat. store.py has put the whole history into it."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field, SkipValidation
from pydantic_core import to_json

from kvrelay_gateway.api.http.bodies import (
    NamedSchema,
    ResponseFormat,
    ResponseOptions,
    structure_in,
)
from kvrelay_gateway.api.http.responses.items import Items, as_items, as_messages, tools_in
from kvrelay_gateway.api.http.responses.store import HOW_TO_DO_WITHOUT
from kvrelay_gateway.api.http.responses.tools import Callee, OfferedTools, ToolChoice, Tools
from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.errors import invalid
from kvrelay_gateway.inputs import foreign_fields
from kvrelay_gateway.inputs.request import Chat, Options, Request, refuse_all_but_one_choice
from kvrelay_gateway.inputs.validation import (
    Integer,
    JsonObject,
    RequestModel,
    known_to,
    take,
    validate,
)


class _Format(NamedSchema):
    unsupported = foreign_fields.OF_TEXT_FORMATS

    type: Literal["text", "json_object", "json_schema"] = "text"


class _TextOptions(RequestModel):
    format: _Format = _Format()
    verbosity: str | None = None
    """Codex always sends it. Only OpenAI's models heed it."""


class _Reasoning(RequestModel):
    unsupported = foreign_fields.OF_REASONING

    effort: str | None = None
    context: str | None = None
    """Which earlier reasoning the model sees. Here its template decides."""


class ResponsesFields(RequestModel):
    input: Items
    previous_response_id: str | None = None
    store: bool = True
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
_NOT_REPEATED = ("input", "chat_template_kwargs", "include")
_NAMES = {
    "messages": "input",
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
}


class ResponseContext(ResponseOptions):
    """What a response needs of its request."""

    repeated: SkipValidation[Json]
    callees: SkipValidation[Mapping[str, Callee]]
    packs_reasoning: bool
    input_json: bytes
    """What is to be stored with the response. It is empty if nothing is."""


def read_responses(fields: Json) -> tuple[Request, ResponseContext]:
    if fields.get("conversation"):
        raise invalid("conversation", f"is not supported: none is stored. {HOW_TO_DO_WITHOUT}")
    if fields.get("max_tokens") is not None:
        raise invalid("max_tokens", "is not supported by /v1/responses: use max_output_tokens")
    refuse_all_but_one_choice(fields, "/v1/responses")
    given = fields.get("input")
    fields = known_to(RESPONSES_MODELS, fields, foreign_fields.OF_RESPONSES)
    own, envelope = take(ResponsesFields, fields), take(ResponseOptions, fields)
    if "message.output_text.logprobs" in own.include:
        raise invalid("include", "asks for logprobs, which /v1/responses does not support")
    tools = OfferedTools([*own.tools, *tools_in(own.input)])
    opening = [{"role": "system", "content": own.instructions}] if own.instructions else []
    chat = {
        "messages": opening + as_messages(own.input, tools),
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
    repeated = {name: value for name, value in own if name not in _NOT_REPEATED}
    if wanted.type != "json_schema":
        repeated["text"] = {"format": {"type": wanted.type}}
    return request, ResponseContext(
        **dict(envelope),
        repeated=repeated,
        callees=tools.callees,
        packs_reasoning="reasoning.encrypted_content" in own.include,
        input_json=to_json(as_items(given)) if own.store else b"",
    )
