"""Reads the body of /v1/messages as a chat."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvrelay_gateway.api.http.bodies import ResponseOptions
from kvrelay_gateway.api.http.hosted_tools import leaving_out
from kvrelay_gateway.api.http.messages.blocks import Texts, Turn, joined
from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.errors import ApiError, invalid
from kvrelay_gateway.inputs import foreign_fields
from kvrelay_gateway.inputs.cache_control import with_retention
from kvrelay_gateway.inputs.request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    FunctionName,
    Options,
    Request,
    UnlistedFunction,
    refuse_all_but_one_choice,
)
from kvrelay_gateway.inputs.validation import (
    Integer,
    JsonObject,
    RequestModel,
    known_to,
    take,
    type_of,
    validate,
)

# Only Anthropic's models know these tools' schemas. The client counts on their calls, so they are
# refused instead of being left out.
_RUN_BY_CLIENT = ("bash_", "text_editor_", "computer_", "memory_")
_NAMES = {"prompt": "messages", "stop": "stop_sequences", "structured_outputs": "output_config"}


class _Tool(FunctionName):
    type: Literal["custom"] = "custom"
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field([], fail_fast=True)
    strict: bool | None = None
    defer_loading: bool = False
    eager_input_streaming: bool = True

    def function(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        parameters = self.input_schema | examples
        return {"name": self.name, "description": self.description, "parameters": parameters}


class _Tools:
    """A deferred tool is described where a search finds it, so the prompt's start stays cached."""

    def __init__(self, tools: Sequence[_Tool], chosen: str | None, client_searches: bool) -> None:
        self._tools = tools
        deferred = (tool for tool in tools if tool.defer_loading and tool.name != chosen)
        self._deferred = {tool.name: tool for tool in deferred if client_searches}
        self._found: set[str] = set()

    def describe(self, name: str) -> str:
        if name in self._found or name not in self._deferred:
            return f"The tool {name} is available."
        self._found.add(name)
        function = json.dumps(self._deferred[name].function(), ensure_ascii=False)
        return f"This tool is now available: {function}"

    def for_chat(self) -> list[Json]:
        """Call it once all references have been described."""
        offered: list[Json] = []
        for tool in self._tools:
            function = tool.function() | {"strict": tool.strict}
            if tool.name not in self._deferred:
                offered.append({"function": function})
            elif tool.name in self._found:
                offered.append({"function": validate(UnlistedFunction, function)})
        return offered


class _ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if not self.name:
            raise invalid("tool_choice.name", "is required")
        return {"function": {"name": self.name}}


class _Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Integer | None = None
    """A target that Anthropic's models are trained for. Here only max_tokens bounds thinking."""
    display: str | None = None


class _Format(RequestModel):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class _OutputConfig(RequestModel):
    effort: str | None = None
    format: _Format | None = None


class MessagesFields(RequestModel):
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Texts = Field([])
    tools: Annotated[
        list[_Tool],
        Field(max_length=MAX_TOOLS, fail_fast=True),
        BeforeValidator(leaving_out(served=["custom"], refused=_RUN_BY_CLIENT)),
    ] = Field([])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking = _Thinking(type="disabled")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    """An earlier name of `output_config.format`."""
    stop_sequences: list[str] = Field([], max_length=64, fail_fast=True)
    chat_template_kwargs: JsonObject = Field({})
    context_management: dict[str, Any] | None = None
    """Lets the server clear old results and thinking. This one keeps them all."""


MESSAGES_MODELS = (MessagesFields, ResponseOptions, Options)


class MessageContext(ResponseOptions):
    """What a message needs of its request."""

    shows_thinking: bool


def read_messages(fields: Json) -> tuple[Request, MessageContext]:
    refuse_all_but_one_choice(fields, "/v1/messages")
    fields = known_to(MESSAGES_MODELS, with_retention(fields), foreign_fields.OF_ANTHROPIC)
    given = fields.get("tools", [])
    own, envelope = take(MessagesFields, fields), take(ResponseOptions, fields)
    if wanted := own.output_config.format or own.output_format:
        if "structured_outputs" in fields:
            raise invalid("output_config", "cannot go with structured_outputs: give one format")
        fields["structured_outputs"] = {"json": wanted.schema_}
    if own.stop_sequences:
        if "stop" in fields:
            raise invalid("stop_sequences", "cannot go with stop: give one list")
        fields["stop"] = own.stop_sequences
    try:
        options = validate(Options, fields)
    except ApiError as error:
        raise error.renamed(_NAMES) from None
    thinks = own.thinking.type != "disabled"
    # Only a client's own search finds a deferred tool. Anthropic's is left out, and a search that
    # is itself deferred could not be called.
    hosted_search = any(str(type_of(tool)).startswith("tool_search") for tool in given)
    client_searches = not hosted_search and not all(tool.defer_loading for tool in own.tools)
    chat = _chat(own, _Tools(own.tools, own.tool_choice.name, client_searches), thinks)
    request = Request(envelope.model, [chat], options, names=_NAMES, lowers_max_tokens=True)
    return request, MessageContext(**dict(envelope), shows_thinking=thinks)


def _chat(own: MessagesFields, tools: _Tools, thinks: bool) -> Chat:
    system = joined(own.system, tools.describe)
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for index, turn in enumerate(own.messages):
        messages += turn.as_messages(f"messages.{index}.content", tools.describe)
    final = messages[-1]
    switches = dict.fromkeys(("enable_thinking", "thinking"), thinks)  # Templates read either.
    chat = {
        "messages": messages,
        "tools": tools.for_chat(),
        "tool_choice": own.tool_choice.for_chat(),
        "parallel_tool_calls": not own.tool_choice.disable_parallel_tool_use,
        "reasoning_effort": own.output_config.effort if thinks else None,
        "chat_template_kwargs": switches | own.chat_template_kwargs,
        "continue_final_message": final["role"] == "assistant" and not final.get("tool_calls"),
    }
    return validate(Chat, chat)
