"""Finds out in which format a model writes tool calls, from the files that come with it."""

import contextlib
import re
from collections.abc import Callable, Collection
from typing import Any

from kvrelay_gateway.text.calls.formats import TOOL_FORMATS, ToolFormat
from kvrelay_gateway.text.scanner import words_of

PROBE_NAME, PROBE_ARGUMENTS = "probe", {"x": 1}


def format_written(render: Callable[[ToolFormat], str]) -> str | None:
    """`render` gives the chat template's text for a chat that has the probe's call.

    Some formats differ only in their spaces, so one that matches those too is preferred.
    """
    exact = {}
    for name, spelt in TOOL_FORMATS.items():
        text, arguments = render(spelt), spelt.arguments.spell(PROBE_ARGUMENTS)
        heads = (spelt.before + spelt.head, *spelt.other_heads)
        ending = "".join(
            words_of(spelt.middle, spelt.markers)[-2 if spelt.is_json_object else -1 :]
        )
        closers = [marker for marker in spelt.markers if marker in spelt.tail + spelt.after]
        if (
            any(_bare(head + PROBE_NAME) in _bare(text) for head in heads)
            and _bare((ending or PROBE_NAME) + arguments) in _bare(text)
            and (not spelt.opener or spelt.is_json_object or all(m in text for m in closers))
        ):
            exact[name] = arguments in text, bool(spelt.opener)
    return max(exact, key=exact.__getitem__, default=None)


def format_parsed_by(tokenizer: Any) -> str | None:
    """The one that a tokenizer's `response_template` reads, if it has such a template."""
    if not getattr(tokenizer, "response_template", None):
        return None
    for name, spelt in TOOL_FORMATS.items():
        with contextlib.suppress(Exception):  # It raises any kind for a text in another format.
            reply = tokenizer.parse_response(spelt.spell([(PROBE_NAME, {"x": "v"})]), prefix="")
            if reply["tool_calls"][0]["function"] == {"name": PROBE_NAME, "arguments": {"x": "v"}}:
                return name
    return None


def format_with_token(tokens: Collection[str]) -> str | None:
    """The first whose opening marker is among these tokens."""
    return next((name for name, spelt in TOOL_FORMATS.items() if spelt.opener in tokens), None)


def _bare(text: str) -> str:
    return re.sub(r"[\s\"']", "", text)
