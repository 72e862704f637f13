"""Renders chats with the model's template, in transformers' sandbox."""

import contextlib
import hashlib
import inspect
import re
import reprlib
from typing import Any

import jinja2

from kvrelay.errors import StartupError
from kvrelay.files import read_text
from kvrelay_gateway.errors import invalid
from kvrelay_gateway.json_input import read_json_object
from kvrelay_gateway.request import Chat, Function, Message, NamedTool
from kvrelay_gateway.settings import FrontSettings
from kvrelay_gateway.text import fitting
from kvrelay_gateway.text.fitting import RESULT_MARKERS, Messages
from kvrelay_gateway.text.markers import Markers
from kvrelay_gateway.text.reply_form import END_THINK, THINK, TOOL_FORMATS, ReplyForm, Thinking
from kvrelay_gateway.text.tokenizer import Tokenizer

# Rendered at start, to see what the template does with each kind of message.
_PLAIN: Messages = [{"role": role, "content": role * 2} for role in ("system", "user", "assistant")]
_TOOL = {"name": "probe", "description": "a described tool", "parameters": {"properties": {}}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
_CALLING: Messages = [
    _PLAIN[1],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "a result", "tool_call_id": "a" * 9},
]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: FrontSettings) -> None:
        self._loaded = tokenizer.loaded
        if settings.chat_template:
            self._loaded.chat_template = _read_template(settings.chat_template)
        elif isinstance(saved := self._loaded.chat_template, str):
            self._loaded.chat_template = saved.removeprefix("\ufeff")
        templates = self._loaded.chat_template or ""
        self._source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        plain, calling = self._probe(_PLAIN), self._probe(_CALLING, [{"function": _TOOL}])
        self._takes_system, self._takes_systems = map(self._shows_systems, (1, 2))
        twice = [_CALLING[0], _CALLING[1] | {"tool_calls": [_CALL] * 2}, *_CALLING[2:] * 2]
        self._takes_calls = bool(self._probe(twice, [{"function": _TOOL}]))

        own = _tool_format_in(calling) if "a described tool" in calling else None
        chosen = own if settings.tool_call_parser == "auto" else settings.tool_call_parser
        self._knows_tools = bool(own or (chosen and "a described tool" in calling))
        self._tool_format = TOOL_FORMATS[chosen or "hermes"]
        shows_thinking = settings.reasoning_parser == "auto" and END_THINK in self._source
        self._thinks = shows_thinking or settings.reasoning_parser == "think"
        self._parses_thinking = settings.reasoning_parser != "none"
        # These open no turn, and the model or the developer may well have written them.
        self._reply_markers = {*self._tool_format.markers, *RESULT_MARKERS}
        self._reply_markers |= {THINK, END_THINK} if self._thinks else set()
        self.markers = Markers(tokenizer.backend, self._source + plain, self._reply_markers)
        self.turn_ids = tokenizer.special_ids | {
            id_ for marker, id_ in self.markers.ids.items() if marker not in self._reply_markers
        }
        """The tokens that are never part of a reply's text."""
        self._reserved = {
            *inspect.signature(self._loaded.apply_chat_template).parameters,
            *self._loaded.special_tokens_map,
            *("self", "messages", "conversations"),
        } - {"documents"}

    def encode(self, chat: Chat, structured: bool = False) -> tuple[list[int], ReplyForm]:
        if not self._source:
            raise invalid(
                "messages",
                "need a chat template: the model has none (--chat-template), so send a prompt",
            )
        callable_, hidden = _callable_tools(chat), self.markers.new_disguise()
        messages = [self._message(message, hidden) for message in chat.messages]
        tools = [
            {"type": "function", "function": _described(tool.function)}
            for tool in (chat.tools if callable_ else ())
        ]
        tools = self.markers.disguised(tools, hidden, self._reply_markers)
        if not self._knows_tools:
            messages, tools = fitting.without_tool_fields(messages, tools, self._tool_format), []
        elif not self._takes_calls:
            messages = fitting.with_one_call_a_turn(messages)
        if not self._takes_systems:
            messages = fitting.with_one_system_text(messages, self._takes_system)
        variables = self.markers.disguised(self._variables(chat), hidden)
        try:
            rendered = self._render(messages, tools, **variables)
            ids = self.markers.encode(rendered, hidden)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = str(error).partition("\n")[0][:300]
            raise invalid("messages", f"do not suit the model's chat template: {reason}") from None
        named = isinstance(chat.tool_choice, NamedTool)
        continued = _continued_text(chat)
        # A template may know nothing of thinking, and its model or the caller may still open it.
        thinks = self._thinks or (
            self._parses_thinking
            and (continued.lstrip().startswith(THINK) or rendered.rstrip().endswith(THINK))
        )
        thinking = _thinking(continued, rendered) if thinks else Thinking.NEVER
        if thinks and END_THINK in continued:
            continued = continued.rpartition(END_THINK)[2].lstrip()
        return ids, ReplyForm(
            thinking,
            self._tool_format,
            callable_,
            must_call=named or chat.tool_choice == "required",
            one_call=named or not chat.parallel_tool_calls,
            structured=structured,
            begun="" if thinking is Thinking.OPEN else self._begun(continued, rendered, hidden),
            may_think_unprompted=self._parses_thinking and not (thinks or structured or continued),
        )

    def _message(self, message: Message, disguise: str) -> dict[str, Any]:
        role = "system" if message.role == "developer" else message.role
        fields: dict[str, Any] = {
            "name": message.name,
            "reasoning_content": message.reasoning or message.reasoning_content,
            "tool_call_id": message.tool_call_id and self._call_id(message.tool_call_id),
            "tool_calls": [
                {
                    "id": self._call_id(call.id),
                    "type": "function",
                    "function": {
                        "name": call.function.name,
                        "arguments": _as_object(call.function.arguments),
                    },
                }
                for call in message.tool_calls
            ],
        }
        fields = self.markers.disguised({k: v for k, v in fields.items() if v}, disguise)
        spare = () if role in ("user", "tool") else self._reply_markers
        content = self.markers.disguised(message.content, disguise, spare)
        return {"role": role, "content": content, **fields}

    def _call_id(self, given: str) -> str:
        """A history may have come from another server, with ids that the template refuses."""
        length = self._tool_format.id_length
        fits = not length or (len(given) == length and given.isalnum())
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:length]

    def _variables(self, chat: Chat) -> dict[str, Any]:
        variables = dict(chat.chat_template_kwargs)
        if taken := variables.keys() & self._reserved:
            raise invalid(f"chat_template_kwargs.{min(taken)}", "is the server's to set")
        if effort := chat.reasoning_effort:
            if "reasoning_effort" in self._source:
                variables.setdefault("reasoning_effort", effort)
            elif "enable_thinking" in self._source:
                variables.setdefault("enable_thinking", effort != "none")
        continues = chat.continue_final_message
        if continues and chat.add_generation_prompt:
            raise invalid("continue_final_message", "cannot go with add_generation_prompt")
        opens = not continues and chat.add_generation_prompt is not False
        return variables | {"add_generation_prompt": opens, "continue_final_message": continues}

    def _begun(self, text: str, rendered: str, disguise: str) -> str:
        for form in (text, text.lstrip(), text.rstrip()):  # A template may trim either end.
            if rendered.endswith(self.markers.disguised(form, disguise, self._reply_markers)):
                return form
        return text.strip()

    def _render(self, messages: Messages, tools: Any = None, **variables: Any) -> str:
        render = self._loaded.apply_chat_template
        return str(render(messages, tools=tools or None, tokenize=False, **variables))

    def _shows_systems(self, count: int) -> bool:
        system, user, _ = _PLAIN
        chat = [system] * count + [user]
        rendered = self._probe(chat) or self._probe(chat, [{"function": _TOOL}])
        return rendered.count(system["content"]) >= count

    def _probe(self, messages: Messages, tools: Any = None) -> str:
        try:
            return self._render(messages, tools)
        except jinja2.TemplateSyntaxError as error:
            message = f"the chat template has an error on line {error.lineno}: {error.message}"
            raise StartupError(message) from error
        except Exception:
            return ""


def _continued_text(chat: Chat) -> str:
    final = chat.messages[-1]
    return final.content if chat.continue_final_message and final.role == "assistant" else ""


def _thinking(continued: str, rendered: str) -> Thinking:
    end = continued or rendered.rstrip()[-len(END_THINK) :]
    if end.rfind(THINK) > end.rfind(END_THINK):
        return Thinking.OPEN
    return Thinking.NEVER if continued or end == END_THINK else Thinking.MAY_OPEN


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


def _tool_format_in(rendered: str) -> str | None:
    for name, tool_format in TOOL_FORMATS.items():
        call = re.sub(r"\s", "", tool_format.spell([("probe", {"x": 1})]))
        if call[: call.index("}")] in re.sub(r"\s", "", rendered):
            return name
    return None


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
    """With the optional fields that some templates cannot do without."""
    fields = {"name": tool.name, "description": tool.description or ""}
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {**fields, "parameters": parameters, **({"strict": True} if tool.strict else {})}


def _as_object(arguments: str | dict[str, Any]) -> object:
    """Templates expect an object. Arguments that a model garbled stay as they are."""
    with contextlib.suppress(ValueError):
        return (
            read_json_object(arguments.encode() or b"{}")
            if isinstance(arguments, str)
            else arguments
        )
    return arguments
