"""Renders a chat so that all of it reaches the prompt, or refuses it.

Small chats are rendered at start, to learn which rewrites the template needs. No such probe can
find every habit, so each chat is checked too, and rewritten further until nothing of it is lost.
"""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple, TypeVar

from kvrelay_gateway.errors import invalid
from kvrelay_gateway.text import fitting
from kvrelay_gateway.text.calls.formats import TOOL_FORMATS, ToolFormat
from kvrelay_gateway.text.calls.recognition import PROBE_ARGUMENTS, PROBE_NAME, format_written
from kvrelay_gateway.text.fitting import Messages, Tools
from kvrelay_gateway.text.media import MediaMarkers
from kvrelay_gateway.text.renderer import Renderer, TemplateBrokenError, TemplateRefusedError
from kvrelay_gateway.text.tags import TaggedChat

LONG_CHAT = 32  # Messages. From here on, a chat is checked while it is rendered, and not before.

T = TypeVar("T")
Rewrite = Callable[[Messages], Messages]


def _calling(*arguments: object, content: str = "") -> dict[str, Any]:
    functions = [{"name": PROBE_NAME, "arguments": each} for each in arguments]
    calls = [{"id": "a" * 9, "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": content, "tool_calls": calls}


_SYSTEM, _USER, _ASSISTANT = (
    {"role": r, "content": r * 2} for r in ("system", "user", "assistant")
)
_CALL = _calling(PROBE_ARGUMENTS)
_CALL_WITH_TEXT = _calling(PROBE_ARGUMENTS, content="text")
_RESULT = {"role": "tool", "content": "a result", "tool_call_id": "a" * 9}
_TOOL = {"name": "tool", "description": "a described tool", "parameters": {"properties": {}}}
_TOOLS = [{"type": "function", "function": _TOOL}]

# In the order in which they are applied, each with chats that show whether a template needs it.
_REWRITES: dict[Rewrite, list[Messages]] = {
    fitting.with_object_arguments: [[_USER, _calling('{"x'), _RESULT]],
    fitting.with_text_apart_from_calls: [
        [_USER, _CALL_WITH_TEXT, _RESULT],
        [_USER, _CALL_WITH_TEXT, _RESULT, _ASSISTANT, _USER],
    ],
    fitting.with_one_call_a_turn: [[_USER, _calling({"x": 1}, {"x": 1}), _RESULT, _RESULT]],
    fitting.with_later_systems_as_user: [
        [_USER, _ASSISTANT, _SYSTEM, _USER],
        [_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER],
    ],
    fitting.with_one_system_text: [[_SYSTEM, _SYSTEM, _USER]],
    fitting.with_system_text_from_user: [[_SYSTEM, _USER], [_SYSTEM, _USER, _ASSISTANT]],
    fitting.with_user_first: [[_ASSISTANT, _USER], [_CALL, _RESULT]],
    fitting.with_neighbours_joined: [[_USER, _USER], [_USER, _ASSISTANT, _ASSISTANT, _USER]],
    fitting.with_alternation_around_calls: [[_USER, _CALL, _RESULT, _USER]],
    fitting.with_no_empty_turns: [
        [_USER | {"content": ""}, _ASSISTANT, _USER],
        [_USER, _ASSISTANT | {"content": ""}, _USER],
    ],
}


class _Parts(Flag):
    NONE = 0
    TOOLS = auto()
    CALLS = auto()
    RESULTS = auto()
    ALL = TOOLS | CALLS | RESULTS


class _Fit(NamedTuple):
    """One way to give a chat to the template."""

    rewrites: frozenset[Rewrite] = frozenset()
    as_text: _Parts = _Parts.NONE
    """What kvrelay writes into the messages itself, since the template would not."""

    def plus(self, *rewrites: Rewrite) -> "_Fit":
        return self._replace(rewrites=self.rewrites.union(rewrites))


class FittedTemplate:
    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, Any],
        tool_call_parser: str,
        unless_written: str | None,
        media: MediaMarkers,
    ) -> None:
        """`sources` has the template named "default", and perhaps one named "tool_use".

        `unless_written` names the model's format for calls, if the template writes none.
        """
        self._sources, self._special_tokens = sources, special_tokens
        self._renderer, self._overlapping = Renderer(), threading.Lock()
        self.tool_format = TOOL_FORMATS["hermes"]
        self._roles_with_parts: set[str] = set()
        self._media, self._media_parts = media, dict[tuple[str, str], str]()
        self._find_roles_with_parts()
        self._find_media_parts()
        self.sample = self._probe([_SYSTEM, _USER, _ASSISTANT], [])
        """What the template writes for a plain chat."""
        calling = self._probe([_USER, _CALL, _RESULT], _TOOLS)
        shows_tools, writes_calls = "a described tool" in calling, PROBE_NAME in calling
        written = self._written_format(calling)
        own = written or (unless_written if shows_tools and not writes_calls else None)
        self.own_tool_format = own
        self.unknown_call = "" if own else _excerpt_around(PROBE_NAME, calling)
        """How the template writes a call, if that is in no known format."""
        # As in vLLM, "mistral" stands for whichever of its formats the model has.
        is_own = tool_call_parser == "auto" or (tool_call_parser, own) == ("mistral", "mistral_v11")
        chosen = own if is_own else tool_call_parser
        self.tool_format = TOOL_FORMATS[chosen or "hermes"]
        if chosen and shows_tools:
            as_text = _Parts.NONE if written or writes_calls else _Parts.CALLS
        else:
            as_text = _Parts.TOOLS if written and written == chosen else _Parts.ALL
        self._fits = self._find_fits(_Fit(as_text=as_text))

    def render(
        self, messages: Messages, tools: Tools, variables: dict[str, Any], then: Callable[[str], T]
    ) -> T:
        """Returns what `then` makes of the text. For a long chat it may be called before the text
        is known to be whole, and again for another text.
        """
        if variables.get("continue_final_message") and not messages[-1]["content"].strip():
            messages = [*messages[:-1], messages[-1] | {"continued": True}]  # It must stay empty.
        tried, complaint = None, ""
        for fit in self._fits:
            if (fitted := self._fitted(fit, messages, tools)) == tried:
                continue
            tried, check = fitted, partial(self._check, fit, messages, tools, variables)
            try:
                with self._checking(check, may_overlap=len(messages) >= LONG_CHAT):
                    return then(self._render(*fitted, variables))
            except TemplateRefusedError as error:
                complaint = str(error)
            except TemplateBrokenError as error:
                complaint = f"it {error}"
                break
        raise invalid("messages", f"do not suit the model's chat template: {complaint}")

    @contextlib.contextmanager
    def _checking(self, check: Callable[[], None], may_overlap: bool) -> Iterator[None]:
        """Checks before the block, or during it. Only one at a time may take an extra process."""
        if not (may_overlap and self._overlapping.acquire(blocking=False)):
            check()
            yield
            return
        try:
            with ThreadPoolExecutor(1, "check") as thread:
                checked = thread.submit(check)
                try:
                    yield
                finally:
                    checked.result()
        finally:
            self._overlapping.release()

    def _check(
        self, fit: _Fit, messages: Messages, tools: Tools, variables: dict[str, Any]
    ) -> None:
        """Raises TemplateRefusedError unless all of the chat would be written."""
        tagged = TaggedChat(messages, tools)
        try:
            rendered = self._render(*self._fitted(fit, tagged.messages, tagged.tools), variables)
        except TemplateRefusedError as error:
            raise TemplateRefusedError(tagged.without_tags(str(error))) from None
        if lost := tagged.lost_in(rendered):
            raise TemplateRefusedError(f"it would drop or move text of {lost}")

    def _written_format(self, calling: str) -> str | None:
        def render(spelt: ToolFormat) -> str:
            if not spelt.id_pattern:
                return calling
            chat = fitting.with_ids_of_pattern([_USER, _CALL, _RESULT], spelt.id_pattern)
            return self._probe(chat, _TOOLS)

        return format_written(render)

    def _find_roles_with_parts(self) -> None:
        """A template that reads strings may print a list as it is, so strings are tried first."""
        for roles in ((), ("user",), ("assistant",), ("user", "assistant")):
            self._roles_with_parts = set(roles)
            if self._keeps(_Fit(), [_USER, _ASSISTANT, _USER]):
                break
        else:
            self._roles_with_parts = set()
        others = {"system": [_SYSTEM, _USER], "tool": [_USER, _CALL, _RESULT]}
        for role, chat in others.items() if self._roles_with_parts else ():
            if not self._keeps(_Fit(), chat):
                self._roles_with_parts.add(role)

    def _find_media_parts(self) -> None:
        """Where a template would drop or move an image, its marker stays in the message's text."""
        for kind, marker in self._media.of_kind.items():
            content = f"before{self._media.marker(kind, 0)}after"
            for chat in ([_USER], [_USER, _CALL, _RESULT]):
                self._media_parts[place := (chat[-1]["role"], marker)] = kind
                rendered = self._probe(
                    [*chat[:-1], chat[-1] | {"content": content}], _TOOLS if chat[1:] else []
                )
                if content not in "".join(rendered.split()):
                    del self._media_parts[place]

    def _find_fits(self, least: _Fit) -> list[_Fit]:
        """Lists the fits, least invasive first. A chat uses the first that loses nothing."""
        if not self._keeps(_Fit(), [_SYSTEM, _SYSTEM, _USER]):
            takes_one = self._keeps(_Fit(), [_SYSTEM, _USER])
            least = least.plus(
                fitting.with_one_system_text if takes_one else fitting.with_system_text_from_user
            )
        if not self._keeps(least, *_REWRITES[fitting.with_one_call_a_turn]):
            least = least.plus(fitting.with_one_call_a_turn)
        needed = least
        # From the last, since a rewrite may rely on those that are applied after it.
        for rewrite, chats in reversed(_REWRITES.items()):
            more = needed.plus(rewrite)
            if any(not self._keeps(needed, chat) and self._keeps(more, chat) for chat in chats):
                needed = more
        most = _Fit(frozenset(_REWRITES), _Parts.ALL)
        system_kept = most.rewrites - ({fitting.with_system_text_from_user} - needed.rewrites)
        return [least, needed, most._replace(rewrites=system_kept), most]

    def _keeps(self, fit: _Fit, messages: Messages) -> bool:
        """Some templates raise an error unless there are tools."""
        for tools in [_TOOLS] if _RESULT in messages else [[], _TOOLS]:
            tagged = TaggedChat(messages, tools)
            if rendered := self._probe(*self._fitted(fit, tagged.messages, tagged.tools)):
                return not tagged.lost_in(rendered)
        return False

    def _probe(self, messages: Messages, tools: Tools) -> str:
        try:
            return self._render(messages, tools, {"add_generation_prompt": False})
        except TemplateRefusedError:
            return ""

    def _fitted(self, fit: _Fit, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        if _Parts.CALLS in fit.as_text:
            messages = fitting.with_calls_as_text(messages, self.tool_format)
        if _Parts.RESULTS in fit.as_text:
            messages = fitting.with_results_from_user(messages)
        if _Parts.TOOLS in fit.as_text:
            messages, tools = fitting.with_tools_described(messages, tools, self.tool_format), []
        for rewrite in _REWRITES:
            if rewrite in fit.rewrites:
                messages = rewrite(messages)
        if pattern := self.tool_format.id_pattern:
            messages = fitting.with_ids_of_pattern(messages, pattern)
        return messages, tools

    def _render(self, messages: Messages, tools: Tools, variables: dict[str, Any]) -> str:
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise TemplateRefusedError(f"it has no default among {sorted(self._sources)}")
        if not self._sources[name]:
            return ""
        end = ""
        if variables.get("continue_final_message"):
            # The prompt is cut at this tag. Its space shows whether the template trims the text.
            end, final = f"{10**15 + secrets.randbelow(10**15)} ", messages[-1]
            messages = [*messages[:-1], final | {"content": final["content"] + end}]
        messages = fitting.with_content_as_parts(messages, self._roles_with_parts)
        messages = fitting.with_media_as_parts(messages, self._media.numbered, self._media_parts)
        given = {"documents": None, **variables, "messages": messages, "tools": tools or None}
        rendered = self._renderer.render(self._sources[name], {**self._special_tokens, **given})
        if not end:
            return rendered
        before, found, after = rendered.rpartition(end.rstrip())
        if not found:
            raise TemplateRefusedError("it does not write the final message, which is to continue")
        return before if after.startswith(" ") else before.rstrip()


def _excerpt_around(word: str, text: str) -> str:
    at = text.find(word)
    return text[max(at - 50, 0) : at + 70] if at >= 0 else ""
