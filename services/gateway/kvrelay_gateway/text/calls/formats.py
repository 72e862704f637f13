"""The formats in which models write tool calls.

A format is only a description. From it, `spell` writes calls, the readers parse them, and
rules.py makes the grammar that enforces them. In its patterns, $name and the like stand for
what varies.
"""

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from string import Template
from typing import Any

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class JsonArguments:
    """One JSON object."""

    def spell(self, arguments: Any) -> str:
        return _json(arguments)


@dataclass(frozen=True)
class TaggedArguments:
    """A tag for each argument. A string stands in it as it is, and any other value as JSON."""

    pattern: str
    """Of one argument. Without $is_string, only the tool's schema tells the string "1" from 1."""

    def spell(self, arguments: dict[str, Any]) -> str:
        return "".join(
            Template(self.pattern).substitute(
                key=key,
                value=value if isinstance(value, str) else _json(value),
                is_string=_json(isinstance(value, str)),
            )
            for key, value in arguments.items()
        )


@dataclass(frozen=True)
class LiteralArguments:
    """Bare names, with values that are written as in a programming language."""

    brackets: str
    assign: str
    comma: str
    quote: str = ""
    """A marker around strings, which then have no escapes. Without one, values are Python's."""

    def spell(self, arguments: dict[str, Any]) -> str:
        members = (f"{self.key(k)}{self.assign}{self.value(v)}" for k, v in arguments.items())
        return self.comma.join(members).join(self.brackets)

    def key(self, key: str) -> str:
        return key if re.fullmatch(r"[\w$@.-]+", key) else self.value(key)

    def value(self, value: Any) -> str:
        if not self.quote:
            return repr(value) if value is None or isinstance(value, bool) else _json(value)
        if isinstance(value, dict):
            return self.spell(value)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.value, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else _json(value)


@dataclass(frozen=True)
class ToolFormat:
    markers: tuple[str, ...]
    """What the model's tokenizer may have tokens for. The first begins the calls. If the patterns
    do not have it, it is optional, and a reply may simply begin with a call."""
    call: str
    """The pattern of one call. One that is a JSON object may have its members in any order."""
    arguments: JsonArguments | TaggedArguments | LiteralArguments = JsonArguments()
    before: str = ""
    between: str = ""
    after: str = ""
    other_heads: tuple[str, ...] = ()
    """What else models write before a call's name."""
    one_call: bool = False
    """The model's turn ends with its call."""
    id_length: int | None = None
    """The length of call ids that its templates require, if any."""
    id_pattern: str = ""
    """What its templates expect as the id of an earlier call, if they take its name from that."""

    @cached_property
    def head(self) -> str:
        """What comes before a call's name."""
        return self.call.partition("$name")[0]

    @cached_property
    def middle(self) -> str:
        """What lies between its name and its arguments."""
        return self.call.partition("$name")[2].partition("$arguments")[0]

    @cached_property
    def tail(self) -> str:
        return self.call.partition("$arguments")[2]

    @cached_property
    def opener(self) -> str:
        """The marker that must begin the calls, if one must."""
        return self.markers[0] if (self.before + self.head).startswith(self.markers[0]) else ""

    @property
    def is_json_object(self) -> bool:
        return self.call.startswith("{")

    def spell(self, calls: Iterable[tuple[str, Any]]) -> str:
        spelt = (self._spell(number, *call) for number, call in enumerate(calls))
        return self.before + self.between.join(spelt) + self.after

    def spell_name(self, name: str) -> str:
        return _json(name)[1:-1] if self.is_json_object else name

    def new_id(self) -> str:
        digits = secrets.token_hex(12)
        return digits[: self.id_length] if self.id_length else f"call_{digits}"

    def _spell(self, number: int, name: str, arguments: Any) -> str:
        if not isinstance(arguments, dict) and not isinstance(self.arguments, JsonArguments):
            arguments = {"arguments": arguments}
        fields = {"name": self.spell_name(name), "arguments": self.arguments.spell(arguments)}
        return Template(self.call).substitute(fields, number=number)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_bars(text: str) -> str:
    """DeepSeek's markers have a wide bar and a low block, which are hard to tell from | and _."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


def _deepseek_v3(call: str, between: str) -> ToolFormat:
    names = ("calls~begin", "calls~end", "call~begin", "call~end", "sep")
    markers = tuple(_with_bars(f"<|tool~{name}|>") for name in names)
    call = markers[2] + _with_bars(call) + markers[3]
    return ToolFormat(markers, call, before=markers[0], between=between, after=markers[1])


def _dsml(section: str) -> ToolFormat:
    opening, closing, token = map(
        _with_bars, (f"<|DSML|{section}>", f"</|DSML|{section}>", "|DSML|")
    )
    argument = '<|DSML|parameter name="$key" string="$is_string">$value</|DSML|parameter>\n'
    return ToolFormat(
        (opening, closing, token),
        _with_bars('<|DSML|invoke name="$name">\n$arguments</|DSML|invoke>'),
        TaggedArguments(_with_bars(argument)),
        before=f"{opening}\n",
        between="\n",
        after=f"\n{closing}",
    )


def _glm(newline: str) -> ToolFormat:
    argument = f"<arg_key>$key</arg_key>{newline}<arg_value>$value</arg_value>{newline}"
    return ToolFormat(
        (*_TOOL_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        f"<tool_call>$name{newline}$arguments</tool_call>",
        TaggedArguments(argument),
        between=newline,
    )


_TOOL_CALL = ("<tool_call>", "</tool_call>")
_OBJECT = '{"name": "$name", "arguments": $arguments}'
_PYTHON = LiteralArguments("()", "=", ", ")
_QWEN_XML = ToolFormat(
    _TOOL_CALL,
    "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    TaggedArguments("<parameter=$key>\n$value\n</parameter>\n"),
    between="\n",
    other_heads=("<function=",),
)
_KIMI = [f"<|tool_{name}|>" for name in ("calls_section_begin", "calls_section_end")]

TOOL_FORMATS = {
    "hermes": ToolFormat(
        _TOOL_CALL,
        _OBJECT,
        before="<tool_call>\n",
        between="\n</tool_call>\n<tool_call>\n",
        after="\n</tool_call>",
    ),
    "mistral": ToolFormat(
        ("[TOOL_CALLS]",), _OBJECT, before="[TOOL_CALLS][", between=", ", after="]", id_length=9
    ),
    "mistral_v11": ToolFormat(
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"), "[TOOL_CALLS]$name[ARGS]$arguments", id_length=9
    ),
    "llama3_json": ToolFormat(
        ("<|python_tag|>",), '{"name": "$name", "parameters": $arguments}', between="; "
    ),
    "qwen3_coder": _QWEN_XML,
    "mimo": replace(_QWEN_XML, arguments=TaggedArguments("<parameter=$key>$value</parameter>\n")),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "minimax_m2": ToolFormat(
        ("<minimax:tool_call>", "</minimax:tool_call>"),
        '<invoke name="$name">\n$arguments</invoke>',
        TaggedArguments('<parameter name="$key">$value</parameter>\n'),
        before="<minimax:tool_call>\n",
        between="\n",
        after="\n</minimax:tool_call>",
    ),
    "deepseek_v3": _deepseek_v3("function<|tool~sep|>$name\n```json\n$arguments\n```", "\n"),
    "deepseek_v31": _deepseek_v3("$name<|tool~sep|>$arguments", ""),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "kimi_k2": ToolFormat(
        (*_KIMI, "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        "<|tool_call_begin|>functions.$name:$number"
        "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        before=_KIMI[0],
        after=_KIMI[1],
        other_heads=("<|tool_call_begin|>",),
        id_pattern="functions.$name:$number",
    ),
    "gemma4": ToolFormat(
        ("<|tool_call>", "<tool_call|>", '<|"|>'),
        "<|tool_call>call:$name$arguments<tool_call|>",
        LiteralArguments("{}", ":", ",", quote='<|"|>'),
    ),
    "lfm2": ToolFormat(
        ("<|tool_call_start|>", "<|tool_call_end|>"),
        "$name$arguments",
        _PYTHON,
        before="<|tool_call_start|>[",
        between=", ",
        after="]<|tool_call_end|>",
    ),
    "olmo3": ToolFormat(
        ("<function_calls>", "</function_calls>"),
        "$name$arguments",
        _PYTHON,
        before="<function_calls>",
        between="\n",
        after="</function_calls>",
    ),
    "pythonic": ToolFormat(
        ("<|python_start|>", "<|python_end|>"),
        "$name$arguments",
        _PYTHON,
        before="[",
        between=", ",
        after="]",
    ),
    "harmony": ToolFormat(
        ("<|channel|>commentary to=functions.", "<|channel|>", "<|constrain|>", "<|message|>"),
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        other_heads=(
            "<|channel|>analysis to=functions.",
            "to=functions.",
            "<|channel|>commentary to=",
        ),
        one_call=True,
    ),
}
