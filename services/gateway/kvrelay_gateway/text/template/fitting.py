"""Rewrites a chat for a template that would refuse it, or drop parts of it.

Each rewrite changes only the turns that need it, and looks no further than the next turn. So a
chat that grows keeps the start of its prompt, which the prefix cache needs.
"""

import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping
from enum import Flag, auto
from string import Template
from typing import Any, NamedTuple

from kvrelay_gateway.text.calls.formats import JsonArguments, ToolFormat
from kvrelay_gateway.text.reasoning_formats import THINK

RESULT_MARKERS = ("<tool_response>", "</tool_response>")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates read any of them.

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]]


class Parts(Flag):
    NONE = 0
    TOOLS = auto()
    CALLS = auto()
    RESULTS = auto()
    ALL = TOOLS | CALLS | RESULTS


class Recipe(NamedTuple):
    """How a chat becomes a prompt. It is plain data, since it goes to another process."""

    source: str
    """The template."""
    tool_format: str
    as_text: int
    """The `Parts` that kvrelay writes into the messages itself, since the template would not."""
    rewrites: list[str]
    """The names of functions in this module, in the order in which they are applied."""
    roles_with_parts: set[str]
    """Those whose content the template takes as a list of parts, and not as a string."""
    medium: str
    """The pattern of an image's or a video's numbered marker."""
    media_parts: dict[tuple[str, str], str]
    """For a role and a marker, the type of the part from which the template writes that marker."""


def with_object_arguments(messages: Messages) -> Messages:
    """Wraps arguments that are not a JSON object, as in a truncated call, in an object."""
    return _with_arguments(
        messages, lambda given: given if isinstance(given, dict) else {"arguments": given}
    )


def with_text_apart_from_calls(messages: Messages) -> Messages:
    turns: Messages = []
    for message in messages:
        content, calls = message["content"], message.get("tool_calls")
        if calls and content.removeprefix(thought_in(content)).strip():
            turns.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "content": "", "tool_calls": calls}
        turns.append(message)
    return turns


def with_one_call_a_turn(messages: Messages) -> Messages:
    turns: Messages = []
    for message in messages:
        calls = message.get("tool_calls", [])
        turns.append(message | ({"tool_calls": calls[:1]} if calls else {}))
        turns += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return turns


def with_later_systems_in_results(messages: Messages) -> Messages:
    """A system message that follows a tool's result is added to that result."""
    turns: Messages = []
    for message in messages:
        if message["role"] == "system" and turns and turns[-1]["role"] == "tool":
            turns[-1] = turns[-1] | {"content": _joined([turns[-1], message])}
        else:
            turns.append(message)
    return turns


def with_later_systems_as_user(messages: Messages) -> Messages:
    opening, rest = _split_opening(messages)
    return opening + [
        each | {"role": "user"} if each["role"] == "system" else each for each in rest
    ]


def with_one_system_text(messages: Messages) -> Messages:
    opening, rest = _split_opening(messages)
    return [opening[-1] | {"content": _joined(opening)}, *rest] if opening else messages


def with_system_text_from_user(messages: Messages) -> Messages:
    opening, rest = _split_opening(messages)
    if not opening:
        return messages
    if rest and rest[0]["role"] == "user":
        opening.append(rest.pop(0))
    return [opening[-1] | {"role": "user", "content": _joined(opening)}, *rest]


def with_user_first(messages: Messages) -> Messages:
    opening, rest = _split_opening(messages)
    if rest and rest[0]["role"] == "user":
        return messages
    return [*opening, {"role": "user", "content": ""}, *rest]


def with_neighbours_joined(messages: Messages) -> Messages:
    """Two user turns in a row become one, and so do two assistant turns."""
    turns: Messages = []
    for speaker, group in itertools.groupby(messages, _speaker):
        run = list(group)
        if not speaker or len(run) == 1:
            turns += run
            continue
        names = {each.get("name") for each in run}
        if len(names) > 1:  # One turn has one name, so they go into the text.
            run = list(map(_with_name_in_text, run))
        texts = {key: text for key in REASONING_KEYS if (text := _joined(run, key))}
        turns.append(run[0] | texts | {"content": _joined(run)})
    return turns


def with_alternation_around_calls(messages: Messages) -> Messages:
    """Inserts an empty turn where only tool calls and results separate two of one role."""
    turns: Messages = []
    previous = None
    for message in messages:
        if speaker := _speaker(message):
            if speaker == previous and not _speaker(turns[-1]):
                other = "assistant" if speaker == "user" else "user"
                # Some templates find the last user turn by equality, so no two are made equal.
                turns.append({"role": other, "content": "", "position": len(turns)})
            previous = speaker
        turns.append(message)
    return turns


def with_no_empty_turns(messages: Messages) -> Messages:
    return [
        each | {"content": "..."}
        if _speaker(each) and not (each["content"].strip() or each.get("continued"))
        else each
        for each in messages
    ]


def with_arguments_as_json(messages: Messages) -> Messages:
    """For a template that joins them to other text as they are, as DeepSeek's do."""
    return _with_arguments(
        messages, lambda given: given if isinstance(given, str) else JsonArguments().spell(given)
    )


def with_content_as_parts(messages: Messages, roles: Collection[str]) -> Messages:
    return [
        each | {"content": [_text_part(each["content"])]} if each["role"] in roles else each
        for each in messages
    ]


def with_media_as_parts(
    messages: Messages, numbered: re.Pattern[str], kinds: Mapping[tuple[str, str], str]
) -> Messages:
    """Lets the template write a medium's marker itself, with its own habits around it.

    `kinds` has the type of part for each role and marker for which the template does that.
    """

    def split(message: dict[str, Any]) -> dict[str, Any]:
        content = message["content"]
        text, parts, end = content if isinstance(content, str) else content[0]["text"], [], 0
        for found in numbered.finditer(text):
            if kind := kinds.get((message["role"], found[1])):
                parts += [
                    _text_part(text[end : found.start()]),
                    {"type": kind},
                    _text_part(found[3]),
                ]
                end = found.end()
        parts = [each for each in (*parts, _text_part(text[end:])) if each.get("text") != ""]
        return message | {"content": parts} if end else message

    return list(map(split, messages)) if kinds else messages


def with_ids_of_pattern(messages: Messages, pattern: str) -> Messages:
    """Numbers the calls through the chat, and gives each result its call's new id."""
    numbers, ids, turns = itertools.count(), dict[str | None, str](), []
    for message in messages:
        if calls := [dict(call) for call in message.get("tool_calls", ())]:
            for call in calls:
                new = Template(pattern).substitute(call["function"], number=next(numbers))
                ids[call["id"]], call["id"] = new, new
            message = message | {"tool_calls": calls}
        if answered := ids.get(message.get("tool_call_id")):
            message = message | {"tool_call_id": answered}
        turns.append(message)
    return turns


def with_calls_as_text(messages: Messages, tool_format: ToolFormat) -> Messages:
    turns: Messages = []
    for message in map(dict, messages):
        if calls := [call["function"] for call in message.pop("tool_calls", ())]:
            spelt = tool_format.spell((call["name"], call["arguments"]) for call in calls)
            message["content"] = "\n".join(filter(None, (message["content"], spelt)))
        turns.append(message)
    return turns


def with_results_from_user(messages: Messages) -> Messages:
    """Results in a row become one turn, since many templates insist that turns alternate."""
    turns: Messages = []
    for role, group in itertools.groupby(messages, lambda each: each["role"]):
        run = list(group)
        if role == "tool":
            texts = [t for e in run for t in (RESULT_MARKERS[0], e["content"], RESULT_MARKERS[1])]
            run = [run[0] | {"role": "user", "content": "\n".join(filter(None, texts))}]
        turns += run
    return turns


def with_tools_described(messages: Messages, tools: Tools, tool_format: ToolFormat) -> Messages:
    if not tools:
        return messages
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = tool_format.spell([("function_name", {"parameter_name": "value"})])
    text = f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n{example}"
    has_system = messages[0]["role"] == "system"
    system = messages[0] if has_system else {"role": "system", "content": ""}
    content = "\n".join(filter(None, (system["content"], text)))
    return [system | {"content": content}, *messages[has_system:]]


def thought_in(content: str) -> str:
    """The thinking that an assistant's content starts with, which a template may leave out."""
    if THINK.closer in content:
        return content[: content.rindex(THINK.closer) + len(THINK.closer)]
    return content if content.lstrip().startswith(THINK.opener) else ""


def _with_arguments(messages: Messages, change: Callable[[Any], Any]) -> Messages:
    def changed(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return call | {"function": function | {"arguments": change(function["arguments"])}}

    return [
        each | {"tool_calls": list(map(changed, each["tool_calls"]))}
        if "tool_calls" in each
        else each
        for each in messages
    ]


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _split_opening(messages: Messages) -> tuple[Messages, Messages]:
    opening = list(itertools.takewhile(lambda each: each["role"] == "system", messages))
    return opening, messages[len(opening) :]


def _joined(messages: Messages, key: str = "content") -> str:
    return "\n\n".join(filter(None, (each.get(key) for each in messages)))


def _speaker(message: dict[str, Any]) -> str | None:
    """The role of a turn that counts where the user and the assistant must alternate."""
    counts = message["role"] in ("user", "assistant") and "tool_calls" not in message
    return message["role"] if counts else None


def _with_name_in_text(message: dict[str, Any]) -> dict[str, Any]:
    unnamed = dict(message)
    if name := unnamed.pop("name", None):
        unnamed["content"] = f"{name}: {message['content']}"
    return unnamed
