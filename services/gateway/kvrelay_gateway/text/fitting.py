"""Rewrites a chat for a template that would refuse it, or drop parts of it."""

import itertools
import json
from typing import Any

from kvrelay_gateway.text.reply_form import ToolFormat

RESULT_MARKERS = ("<tool_response>", "</tool_response>")

Messages = list[dict[str, Any]]


def with_one_system_text(messages: Messages, takes_system: bool) -> Messages:
    """Joins the opening system messages. A template that takes none gets them from the user."""
    opening = list(itertools.takewhile(lambda each: each["role"] == "system", messages))
    if not opening:
        return messages
    rest = messages[len(opening) :]
    if not takes_system and rest and rest[0]["role"] == "user":
        opening.append(rest.pop(0))
    text = "\n\n".join(filter(None, (each["content"] for each in opening)))
    return [opening[-1] | {"role": "system" if takes_system else "user", "content": text}, *rest]


def with_one_call_a_turn(messages: Messages) -> Messages:
    turns: Messages = []
    for message in messages:
        calls = message.get("tool_calls", [])
        turns.append(message | ({"tool_calls": calls[:1]} if calls else {}))
        turns += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return turns


def without_tool_fields(
    messages: Messages, tools: list[dict[str, Any]], tool_format: ToolFormat
) -> Messages:
    plain: Messages = []
    previous_role = None
    for message in messages:
        role, texts = message["role"], [message["content"]]
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            texts.append(tool_format.spell((call["name"], call["arguments"]) for call in calls))
        if role == "tool":
            texts = [RESULT_MARKERS[0], *texts, RESULT_MARKERS[1]]
        if role == previous_role == "tool":  # Many templates insist that turns alternate.
            plain[-1]["content"] += texts
        else:
            plain.append(message | {"role": "user" if role == "tool" else role, "content": texts})
            plain[-1].pop("tool_calls", None)
        previous_role = role
    if tools:
        if plain[0]["role"] != "system":
            plain.insert(0, {"role": "system", "content": []})
        plain[0]["content"] += [_instructions(tools, tool_format)]
    return [each | {"content": "\n".join(filter(None, each["content"]))} for each in plain]


def _instructions(tools: list[dict[str, Any]], tool_format: ToolFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = tool_format.spell([("function_name", {"parameter_name": "value"})])
    return f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n{example}"
