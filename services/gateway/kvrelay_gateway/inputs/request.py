"""The one request type that every API validates into."""

import re
import reprlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, InstanceOf, Tag, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from kvrelay_gateway.errors import invalid
from kvrelay_gateway.inputs import foreign_fields
from kvrelay_gateway.inputs.cache_control import RETENTION
from kvrelay_gateway.inputs.content import Attachment, MessageText, pieces_of, text_and_media
from kvrelay_gateway.inputs.unknown_fields import FieldError
from kvrelay_gateway.inputs.validation import Integer, JsonObject, RequestModel, as_list

MAX_REQUEST_BYTES = 16 << 20
MAX_MEDIA_REQUEST_BYTES = 64 << 20  # For a model that takes images.
MAX_PROMPTS = 2048
MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_TOOL_CALLS = 10_000  # In a whole chat.

TokenId = Annotated[int, Field(ge=0)]
Phrase = Annotated[str, Field(min_length=1, max_length=1024)]
_Stop = Annotated[str, Field(max_length=1024)]


def _stop_strings(given: object) -> object:
    """An empty string is how some clients say that there is none."""
    stops = as_list(given)
    return [each for each in stops if each != ""] if isinstance(stops, list) else stops


class StructuredOutputs(RequestModel):
    """What an answer must be. Exactly one field is set."""

    unsupported = foreign_fields.OF_STRUCTURES

    json_: JsonObject | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[Phrase] = Field([], max_length=10_000, fail_fast=True)
    grammar: str | None = None

    @model_validator(mode="after")
    def _only_one(self) -> Self:
        given = [each is not None for each in (self.json_, self.regex, self.grammar)]
        if (count := sum([*given, self.json_object, bool(self.choice)])) != 1:
            raise ValueError(
                f"has {count} of json, json_object, regex, choice and grammar, not exactly 1"
            )
        return self


class Options(RequestModel):
    """`GenerateOptions` in inference.proto says what each field means."""

    max_tokens: Integer | None = Field(None, ge=0)
    min_tokens: Integer = Field(0, ge=0)
    n: Integer = Field(1, ge=1, le=1024)
    seed: Integer | None = Field(None, ge=-(2**63), le=2**64 - 1)
    temperature: float = Field(1, ge=0, le=100)
    top_k: Integer = Field(0, ge=-1)
    top_p: float = Field(1, ge=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=4096)
    stop: Annotated[
        list[Phrase],
        Field(max_length=64),
        BeforeValidator(_stop_strings, json_schema_input_type=_Stop | list[_Stop]),
    ] = Field([])
    stop_token_ids: list[TokenId] = Field([], max_length=1024)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    echo: bool = False
    logprobs: Integer | None = Field(None, ge=0, le=20)
    prompt_logprobs: Integer | None = Field(None, ge=0, le=20)
    return_token_ids: bool = False
    return_timing: bool = False
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    return_routed_experts: bool = False
    structured_outputs: StructuredOutputs | None = None
    cache_salt: Phrase | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = Field(None, pattern=RETENTION)
    priority: Integer = Field(0, ge=-1_000_000, le=1_000_000)
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1)
    bad_words: list[Phrase] = Field([], max_length=4096)
    allowed_token_ids: list[TokenId] = Field([], max_length=1 << 18, fail_fast=True)


class FunctionName(RequestModel):
    name: str = Field(pattern=r'^[^\s"\\]+$', max_length=256)


class Function(FunctionName):
    unsupported = foreign_fields.OF_FUNCTIONS

    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class UnlistedFunction(Function):
    """The model may call it, but learns of it from a message and not from the list of tools."""


class Tool(RequestModel):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(RequestModel):
    type: Literal["function"] = "function"
    function: FunctionName


class FunctionCall(RequestModel):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(RequestModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(RequestModel):
    unsupported = foreign_fields.OF_MESSAGES

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: MessageText = ""
    media: SkipJsonSchema[tuple[InstanceOf[Attachment], ...]] = Field((), exclude=True)
    """Taken out of the content as it was given."""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_out_media(cls, fields: object) -> object:
        if not (isinstance(fields, dict) and isinstance(fields.get("content"), list)):
            return fields
        try:
            content = pieces_of(fields["content"])
        except ValueError as error:
            raise FieldError(
                f"content.{getattr(error, 'name', '')}".rstrip("."), str(error)
            ) from None
        if not isinstance(content, list):
            return fields | {"content": content}
        text, media = text_and_media(content, str(fields.get("role")))
        return fields | {"content": text, "media": media}


class Chat(RequestModel):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "required", "none"] | Annotated[NamedTool, Tag("[tool]")] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field({})
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _bound_calls(cls, messages: object) -> object:
        listed = messages if isinstance(messages, list) else []
        calls = (each.get("tool_calls") for each in listed if isinstance(each, dict))
        if (count := sum(len(each) for each in calls if isinstance(each, list))) > MAX_TOOL_CALLS:
            raise ValueError(f"has {count} tool calls, above the limit of {MAX_TOOL_CALLS}")
        return messages


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True)
class Request:
    model: str | None
    prompts: Sequence[Prompt]
    """Each is answered as it would be alone."""
    options: Options
    id: str | None = None
    candidates: Sequence[str] = ()
    """If there are any, these texts are scored as the choices, and nothing is sampled."""
    names: Mapping[str, str] = field(default_factory=dict)
    """What the caller called the request's fields, where that differs."""
    drops_old_turns: bool = False
    """Whether a chat that does not fit loses its oldest messages instead of being refused."""
    lowers_max_tokens: bool = False
    """Whether a `max_tokens` that does not fit is lowered instead of being refused."""

    @property
    def attachments(self) -> dict[Attachment, str]:
        """Each image and video, and the name of its part."""
        return {
            each: f"{each.field or f'messages.{index}.content'}.{each.part}"
            for chat in self.prompts
            if isinstance(chat, Chat)
            for index, message in enumerate(chat.messages)
            for each in message.media
        }


BEYOND_ONE_CHOICE = (
    *("n", "echo", "logprobs", "prompt_logprobs", "return_token_ids", "return_routed_experts"),
)
"""The options for which a reply of one plain choice has no place."""


def refuse_all_but_one_choice(fields: Mapping[str, Any], route: str) -> None:
    for name in BEYOND_ONE_CHOICE:
        if fields.get(name) not in (None, Options.model_fields[name].default):
            raise invalid(name, f"is not supported by {route}")


def read_request_id(text: str) -> str:
    """Returns the hex form of a UUID, which may be given as an HTTP response's id."""
    bare = re.sub("^(chatcmpl-|cmpl-|resp_|msg_)", "", text.strip())
    try:
        parsed = uuid.UUID(bare)
    except ValueError:
        parsed = None
    if parsed is None or parsed.version != 4:
        complaint = "not a random (version 4) UUID, which is what keeps others from guessing it"
        raise invalid("request_id", f"is {reprlib.repr(text)}, {complaint}")
    return parsed.hex
