"""Turns a chat into a prompt's tokens, and says what form the reply may take."""

import hashlib
import inspect
import logging
import re
import reprlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from kvrelay.media.format import TEXT_ONLY, MediaFormat
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import read_text
from kvrelay_gateway.errors import invalid
from kvrelay_gateway.inputs.content import Attachment
from kvrelay_gateway.inputs.json_input import read_json_object
from kvrelay_gateway.inputs.request import (
    Chat,
    Function,
    Message,
    NamedTool,
    ToolCall,
    UnlistedFunction,
)
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.text.calls.recognition import format_parsed_by, format_with_token
from kvrelay_gateway.text.efforts import Efforts
from kvrelay_gateway.text.markers import Escape, Markers
from kvrelay_gateway.text.media import MediaMarkers, PlannedMedium, Plans, place
from kvrelay_gateway.text.placed_medium import PlacedMedium
from kvrelay_gateway.text.reasoning_formats import REASONING_FORMATS, THINK, ReasoningFormat
from kvrelay_gateway.text.reply_form import ReplyForm, Thinking
from kvrelay_gateway.text.template.fitted_template import FittedTemplate
from kvrelay_gateway.text.template.fitting import REASONING_KEYS, RESULT_MARKERS
from kvrelay_gateway.text.template.renderer import TemplateBrokenError
from kvrelay_gateway.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_BILLING_HEADER = "x-anthropic-billing-header:"


class EncodedPrompt(NamedTuple):
    ids: Sequence[int]
    form: ReplyForm
    media: Sequence[PlacedMedium] = ()


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, settings: GatewaySettings, media: MediaFormat | None = None
    ) -> None:
        loaded = tokenizer.loaded
        given = settings.chat_template
        saved = _read_template(given) if given else loaded.chat_template or ""
        sources = saved if isinstance(saved, dict) else {"default": saved.removeprefix("\ufeff")}
        self._source = "\n".join(sources.values())
        hinted = format_parsed_by(loaded) or format_with_token(loaded.get_added_vocab())
        self._media = MediaMarkers(media)
        try:
            self._template = FittedTemplate(
                sources, loaded.special_tokens_map, settings.tool_call_parser, hinted, self._media
            )
            self._efforts = Efforts(self._source, self._template.takes)
        except TemplateBrokenError as error:
            message = f"the chat template {error}; --chat-template can replace it"
            raise StartupError(message) from error
        self._tool_format = self._template.tool_format
        self.own_tool_format = self._template.own_tool_format
        if self._template.unknown_call and settings.tool_call_parser == "auto":
            log.warning(
                "the chat template writes tool calls in an unknown format, as %r. The model will "
                "be asked for the hermes format instead; --tool-call-parser names another",
                self._template.unknown_call,
            )
        own = _reasoning_format(settings.reasoning_parser, self._source)
        self._thinks, self._reasoning = bool(own), own or THINK
        self._parses_thinking = settings.reasoning_parser != "none"
        parsed = {*self._tool_format.markers, *RESULT_MARKERS, *(own.markers if own else ())}
        # Assistant and system messages may contain these, unless some could start a turn.
        starts_turns = parsed & set(REASONING_FORMATS["harmony"].markers)
        self._reply_markers = set() if starts_turns else parsed
        written = self._source + self._template.sample
        self.markers = Markers(tokenizer.backend, written, parsed | self._media.tokens)
        if lacking := set(self._media.placeholders) - self.markers.ids.keys():
            raise StartupError(f"the tokenizer lacks the image token {min(lacking)}; {TEXT_ONLY}")
        in_replies = self.markers.ids_in(self._reply_markers)
        self.turn_ids = tokenizer.special_ids | (set(self.markers.ids.values()) - in_replies)
        """The tokens that are never part of a reply's text."""
        self._reserved = {
            *inspect.signature(loaded.apply_chat_template).parameters,
            *loaded.special_tokens_map,
            *("self", "messages", "conversations"),
        } - {"documents"}

    def encode(
        self, chat: Chat, structured: bool = False, plans: Plans | None = None
    ) -> EncodedPrompt:
        if not self._source:
            raise invalid(
                "messages",
                "need a chat template: the model has none (--chat-template), so send a prompt",
            )
        callable_, hidden = _callable_tools(chat), self.markers.new_placeholder()
        numbers = {each: n for n, each in enumerate(a for m in chat.messages for a in m.media)}
        escape = self.markers.escaper(hidden)
        escape_reply = self.markers.escaper(hidden, self._reply_markers)
        by_role = {"user": escape, "tool": escape}
        if self._parses_thinking and self._reasoning is THINK:
            escape_answer = self.markers.escaper(hidden, self._reply_markers - set(THINK.markers))
            by_role["assistant"] = partial(_escaped_turn, escape_reply, escape_answer)
        messages = [
            self._message(each, escape, by_role.get(each.role, escape_reply), numbers)
            for each in _without_billing_header(chat.messages)
        ]
        if continued := _continued_text(chat):  # It may end the thinking that the prompt opens.
            messages[-1] = self._message(chat.messages[-1], escape, escape_reply, numbers)
        tools = [
            {"type": "function", "function": _described(tool.function)}
            for tool in (chat.tools if callable_ else ())
            if not isinstance(tool.function, UnlistedFunction)
        ]
        tools, variables = escape_reply(tools), escape(self._variables(chat))
        tokenize = partial(self._tokenized, hidden, [(plans or {})[each] for each in numbers])
        rendered, ids, placed = self._template.render(messages, tools, variables, tokenize)
        named = isinstance(chat.tool_choice, NamedTool)
        end = rendered.rstrip()
        # A template may know nothing of thinking, and its model or the caller may still open it.
        thinks = self._thinks or (
            self._parses_thinking
            and (continued.lstrip().startswith(THINK.opener) or end.endswith(THINK.opener))
        )
        thinking = _thinking(self._reasoning, continued, end) if thinks else Thinking.NEVER
        if thinks and self._reasoning.closer in continued:
            continued = continued.rpartition(self._reasoning.closer)[2].lstrip()
        form = ReplyForm(
            thinking,
            self._tool_format,
            callable_,
            must_call=named or chat.tool_choice == "required",
            one_call=named or not chat.parallel_tool_calls,
            structured=structured,
            begun="" if thinking is Thinking.OPEN else _begun(continued, rendered, escape_reply),
            may_think_unprompted=self._parses_thinking and not (thinks or structured or continued),
            reasoning=self._reasoning,
        )
        return EncodedPrompt(ids, form, placed)

    def _tokenized(
        self, placeholder: str, plans: list[PlannedMedium], rendered: str
    ) -> tuple[str, Sequence[int], list[PlacedMedium]]:
        if plans:
            rendered, plans = self._media.expanded(rendered, plans)
        try:
            ids = self.markers.encode(rendered, placeholder)
        except (ValueError, IndexError, TypeError):
            complaint = "do not suit the model's chat template, which garbles their text"
            raise invalid("messages", complaint) from None
        placeholders = [self.markers.ids[each] for each in self._media.placeholders]
        return (rendered, *place(ids, placeholders, plans)) if plans else (rendered, ids, [])

    def _message(
        self,
        message: Message,
        escape: Escape,
        escape_content: Escape,
        numbers: Mapping[Attachment, int],
    ) -> dict[str, Any]:
        role = "system" if message.role == "developer" else message.role
        text, start = message.content, 0
        pieces: list[str] = []
        for each in message.media:
            end = max(len(text) - each.characters_after, 0)  # Truncation may have cut its start.
            pieces += escape(text[start:end]), self._media.marker(each.kind, numbers[each])
            start = end
        pieces.append(escape_content(text[start:]))
        fields: dict[str, Any] = {"role": role, "content": "".join(pieces)}
        if message.name:
            fields["name"] = escape(message.name)
        if message.tool_call_id:
            fields["tool_call_id"] = escape(self._call_id(message.tool_call_id))
        if message.tool_calls:
            fields["tool_calls"] = [self._call(each, escape) for each in message.tool_calls]
        if reasoning := message.reasoning or message.reasoning_content:
            fields |= dict.fromkeys(REASONING_KEYS, escape(reasoning))
        return fields

    def _call(self, call: ToolCall, escape: Escape) -> dict[str, Any]:
        name, arguments = call.function.name, _as_object(call.function.arguments)
        function = {"name": escape(name), "arguments": escape(arguments)}
        return {"id": escape(self._call_id(call.id)), "type": "function", "function": function}

    def _call_id(self, given: str) -> str:
        """A history may have come from another server, with ids that the template refuses."""
        length = self._tool_format.id_length
        fits = not length or (len(given) == length and given.isalnum())
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:length]

    def _variables(self, chat: Chat) -> dict[str, Any]:
        variables = dict(chat.chat_template_kwargs)
        if taken := variables.keys() & self._reserved:
            raise invalid(f"chat_template_kwargs.{min(taken)}", "is the server's to set")
        if chat.reasoning_effort:
            variables = self._efforts.variables(chat.reasoning_effort) | variables
        continues = chat.continue_final_message
        if continues and chat.add_generation_prompt:
            raise invalid("continue_final_message", "cannot go with add_generation_prompt")
        opens = not continues and chat.add_generation_prompt is not False
        return variables | {"add_generation_prompt": opens, "continue_final_message": continues}


def _escaped_turn(escape_thought: Escape, escape_answer: Escape, text: str) -> Any:
    """Templates drop all that comes before a </think>, so a mere mention of it must be escaped.

    A thought has no opener if the prompt had it. Its closer then starts a line.
    """
    before, closer, answer = text.partition(THINK.closer)
    ends_thought = closer and THINK.opener not in before and before[-1:] in ("", "\n")
    if ends_thought or before.lstrip().startswith(THINK.opener):
        return escape_thought(before + closer) + escape_answer(answer)
    return escape_answer(text)


def _begun(text: str, rendered: str, escape: Escape) -> str:
    for form in (text, text.lstrip(), text.rstrip()):  # A template may trim either end.
        if rendered.endswith(escape(form)):
            return form
    return text.strip()


def _without_billing_header(messages: list[Message]) -> list[Message]:
    """Claude Code's first system line changes with each request, so no prefix would be cached."""
    first, *rest = messages
    if first.role != "system" or not first.content.startswith(_BILLING_HEADER):
        return messages
    text = first.content.partition("\n")[2]
    return [first.model_copy(update={"content": text}), *rest] if text or not rest else rest


def _continued_text(chat: Chat) -> str:
    final = chat.messages[-1]
    return final.content if chat.continue_final_message and final.role == "assistant" else ""


def _reasoning_format(asked: str, template: str) -> ReasoningFormat | None:
    if asked != "auto":
        return REASONING_FORMATS.get(asked)
    signs = (f for f in REASONING_FORMATS.values() if (f.before_answer or f.closer) in template)
    return next(signs, None)


def _thinking(reasoning: ReasoningFormat, continued: str, prompt: str) -> Thinking:
    opener, closer = reasoning.opener, reasoning.closer
    if continued.rfind(opener) > continued.rfind(closer) or (
        not continued and prompt.endswith(opener)
    ):
        return Thinking.OPEN
    closed = prompt.endswith(closer) and not reasoning.reopens
    return Thinking.NEVER if continued or closed else Thinking.MAY_OPEN


def _read_template(given: str) -> str:
    """As in vLLM, the flag is a file or the template itself."""
    template = given if "{{" in given or "{%" in given else read_text(given, "--chat-template")
    if re.search(r'"chat_template"\s*:', template):  # The hub's chat_template.json.
        try:
            template = str(read_json_object(template.encode()).get("chat_template"))
        except ValueError as error:
            raise StartupError(f"--chat-template {reprlib.repr(given)} {error}") from error
    if "messages" not in template:
        raise StartupError(f"--chat-template {reprlib.repr(given)} does not use `messages`")
    return template


def _callable_tools(chat: Chat) -> list[Function]:
    tools = {tool.function.name: tool.function for tool in chat.tools}
    if len(tools) < len(chat.tools):
        raise invalid("tools", "has two functions with one name")
    if isinstance(choice := chat.tool_choice, NamedTool):
        if (name := choice.function.name) not in tools:
            raise invalid("tool_choice", f"names {name!r}, which is not among the tools")
        return [tools[name]]
    if choice == "required" and not tools:
        raise invalid("tool_choice", "is 'required', but there are no tools")
    return [] if choice == "none" else list(tools.values())


def _described(tool: Function) -> dict[str, Any]:
    """Describes a tool, filling in optional fields that some templates require."""
    fields = {"name": tool.name, "description": tool.description or ""}
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {**fields, "parameters": parameters, **({"strict": True} if tool.strict else {})}


def _as_object(arguments: str | dict[str, Any]) -> object:
    """Templates expect an object. Arguments that a model garbled stay as they are."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return read_json_object(arguments.encode() or b"{}")
    except ValueError:
        return arguments
