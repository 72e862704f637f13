"""Renders a chat so that all of it reaches the prompt, or refuses it.

Small chats are rendered at start, to learn which rewrites the template needs. No such probe can
find every habit, so each chat is checked too, and rewritten further until nothing of it is lost.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from kvrelay_gateway.errors import invalid
from kvrelay_gateway.text.calls.formats import TOOL_FORMATS, ToolFormat
from kvrelay_gateway.text.calls.recognition import PROBE_ARGUMENTS, PROBE_NAME, format_written
from kvrelay_gateway.text.media import MediaMarkers
from kvrelay_gateway.text.template import fitting
from kvrelay_gateway.text.template.fitting import Messages, Parts, Recipe, Tools
from kvrelay_gateway.text.template.renderer import (
    Renderer,
    TemplateBrokenError,
    TemplateRefusedError,
)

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
# Those with no chats are found in other ways.
_REWRITES: dict[Rewrite, list[Messages]] = {
    fitting.with_object_arguments: [[_USER, _calling('{"x'), _RESULT]],
    fitting.with_text_apart_from_calls: [
        [_USER, _CALL_WITH_TEXT, _RESULT],
        [_USER, _CALL_WITH_TEXT, _RESULT, _ASSISTANT, _USER],
    ],
    fitting.with_one_call_a_turn: [[_USER, _calling({"x": 1}, {"x": 1}), _RESULT, _RESULT]],
    fitting.with_later_systems_in_results: [],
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
    fitting.with_arguments_as_json: [],
}


class _Fit(NamedTuple):
    """One way to give a chat to the template."""

    rewrites: frozenset[Rewrite] = frozenset()
    as_text: Parts = Parts.NONE

    def plus(self, *rewrites: Rewrite) -> "_Fit":
        return self._replace(rewrites=self.rewrites.union(rewrites))


_AS_IT_IS = _Fit()


class _Probe(NamedTuple):
    text: str
    """Empty if the template refused to write any."""
    is_whole: bool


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
        self._renderer, self._format_name = Renderer(), "hermes"
        self._roles_with_parts: set[str] = set()
        self._media, self._media_parts = media, dict[tuple[str, str], str]()
        self._find_roles_with_parts()
        self._find_media_parts()
        self.sample = self._probe([_SYSTEM, _USER, _ASSISTANT], []).text
        """What the template writes for a plain chat."""
        least, calling = self._find_fit_for_calls()
        shows_tools, writes_calls = "a described tool" in calling, PROBE_NAME in calling
        written = self._written_format(calling)
        opener = TOOL_FORMATS[unless_written].markers[0] if unless_written else None
        knows_calls = shows_tools or (opener and opener in "".join(sources.values()))
        own = written or (unless_written if knows_calls and not writes_calls else None)
        self.own_tool_format = own
        self.unknown_call = "" if own else _excerpt_around(PROBE_NAME, calling)
        """How the template writes a call, if that is in no known format."""
        # As in vLLM, "mistral" stands for whichever of its formats the model has.
        is_own = tool_call_parser == "auto" or (tool_call_parser, own) == ("mistral", "mistral_v11")
        chosen = own if is_own else tool_call_parser
        self._format_name = chosen or "hermes"
        self.tool_format = TOOL_FORMATS[self._format_name]
        if chosen and shows_tools:
            as_text = Parts.NONE if written or writes_calls else Parts.CALLS
        else:
            as_text = Parts.TOOLS if written and written == chosen else Parts.ALL
        self._fits = self._find_fits(least._replace(as_text=as_text))

    def render(
        self, messages: Messages, tools: Tools, variables: dict[str, Any], then: Callable[[str], T]
    ) -> T:
        """Returns what `then` makes of the text. It runs while the text is being checked, so it may
        be called again for another text.
        """
        if variables.get("continue_final_message") and not messages[-1]["content"].strip():
            messages = [*messages[:-1], messages[-1] | {"continued": True}]  # It must stay empty.
        complaint = ""
        for fit in self._fits:
            try:
                with self._rendered(fit, messages, tools, variables) as text:
                    return then(text)
            except TemplateRefusedError as error:
                complaint = str(error)
            except TemplateBrokenError as error:
                complaint = f"it {error}"
                break
        raise invalid("messages", f"do not suit the model's chat template: {complaint}")

    def takes(self, variables: dict[str, Any]) -> bool:
        """Whether it renders a plain chat with them."""
        return self._probe([_USER], [], **variables, add_generation_prompt=True).is_whole

    def _find_fit_for_calls(self) -> tuple[_Fit, str]:
        """The form in which it takes a call, and what it writes for a chat that has one."""
        chat, as_json = [_USER, _CALL, _RESULT], _AS_IT_IS.plus(fitting.with_arguments_as_json)
        if PROBE_NAME in (text := self._probe(chat, _TOOLS).text):
            return _AS_IT_IS, text
        other = self._probe(chat, _TOOLS, as_json).text
        return (as_json, other) if PROBE_NAME in other else (_AS_IT_IS, text)

    def _written_format(self, calling: str) -> str | None:
        def render(spelt: ToolFormat) -> str:
            if not spelt.id_pattern:
                return calling
            chat = fitting.with_ids_of_pattern([_USER, _CALL, _RESULT], spelt.id_pattern)
            return self._probe(chat, _TOOLS).text

        return format_written(render)

    def _find_roles_with_parts(self) -> None:
        """A template that reads strings may print a list as it is, so strings are tried first."""
        for roles in ((), ("user",), ("assistant",), ("user", "assistant")):
            self._roles_with_parts = set(roles)
            if self._keeps(_AS_IT_IS, [_USER, _ASSISTANT, _USER]):
                break
        else:
            self._roles_with_parts = set()
        others = {"system": [_SYSTEM, _USER], "tool": [_USER, _CALL, _RESULT]}
        for role, chat in others.items() if self._roles_with_parts else ():
            if not self._keeps(_AS_IT_IS, chat):
                self._roles_with_parts.add(role)

    def _find_media_parts(self) -> None:
        """Where a template would drop or move an image, its marker stays in the message's text."""
        for kind, marker in self._media.of_kind.items():
            content = f"before{self._media.marker(kind, 0)}after"
            for chat in ([_USER], [_USER, _CALL, _RESULT]):
                self._media_parts[place := (chat[-1]["role"], marker)] = kind
                written = self._probe(
                    [*chat[:-1], chat[-1] | {"content": content}], _TOOLS if chat[1:] else []
                ).text
                if content not in "".join(written.split()):
                    del self._media_parts[place]

    def _find_fits(self, least: _Fit) -> list[_Fit]:
        """Lists the fits, least invasive first. A chat uses the first that loses nothing."""
        if not self._keeps(_AS_IT_IS, [_SYSTEM, _SYSTEM, _USER]):
            takes_one = self._keeps(_AS_IT_IS, [_SYSTEM, _USER])
            least = least.plus(
                fitting.with_one_system_text if takes_one else fitting.with_system_text_from_user
            )
        if not self._keeps(least, *_REWRITES[fitting.with_one_call_a_turn]):
            least = least.plus(fitting.with_one_call_a_turn)
        # Nearly every agent's chat has text beside a call, and would otherwise be rendered twice.
        chat, apart = [_USER, _CALL_WITH_TEXT, _RESULT], fitting.with_text_apart_from_calls
        if not self._keeps(least, chat) and self._keeps(least.plus(apart), chat):
            least = least.plus(apart)
        needed = least
        # From the last, since a rewrite may rely on those that are applied after it.
        for rewrite, chats in reversed(_REWRITES.items()):
            more = needed.plus(rewrite)
            if any(not self._keeps(needed, chat) and self._keeps(more, chat) for chat in chats):
                needed = more
        adds_user_turns = fitting.with_later_systems_as_user in needed.rewrites
        if adds_user_turns and self._user_changes_past(needed):
            needed = needed.plus(fitting.with_later_systems_in_results)
        most = _Fit(frozenset(_REWRITES), Parts.ALL)
        system_kept = most.rewrites - ({fitting.with_system_text_from_user} - needed.rewrites)
        return list(dict.fromkeys([least, needed, most._replace(rewrites=system_kept), most]))

    def _user_changes_past(self, fit: _Fit) -> bool:
        """Whether a user's turn makes it drop the reasoning of the calls before, as Qwen's does."""
        thought = dict.fromkeys(fitting.REASONING_KEYS, "a thought")
        chat = [_USER, _CALL | thought, _RESULT]
        before, after = (self._probe(each, _TOOLS, fit).text for each in (chat, [*chat, _USER]))
        return "a thought" in before and "a thought" not in after

    def _keeps(self, fit: _Fit, messages: Messages) -> bool:
        """Some templates raise an error unless there are tools."""
        for tools in [_TOOLS] if _RESULT in messages else [[], _TOOLS]:
            if (probe := self._probe(messages, tools, fit)).text:
                return probe.is_whole
        return False

    def _probe(
        self, messages: Messages, tools: Tools, fit: _Fit = _AS_IT_IS, **variables: Any
    ) -> _Probe:
        text, variables = "", {"add_generation_prompt": False} | variables
        try:
            with self._rendered(fit, messages, tools, variables) as text:
                return _Probe(text, is_whole=True)
        except TemplateRefusedError:  # Either at once, or after the text, by its check.
            return _Probe(text, is_whole=False)

    def _rendered(
        self, fit: _Fit, messages: Messages, tools: Tools, variables: dict[str, Any]
    ) -> AbstractContextManager[str]:
        takes_tools = tools and Parts.TOOLS not in fit.as_text and "tool_use" in self._sources
        if not (source := self._sources.get("tool_use" if takes_tools else "default")):
            named = sorted(name for name, text in self._sources.items() if text)
            raise TemplateRefusedError(f"it has no default among {named}")
        recipe = Recipe(
            source,
            self._format_name,
            fit.as_text.value,
            [rewrite.__name__ for rewrite in _REWRITES if rewrite in fit.rewrites],
            self._roles_with_parts,
            self._media.numbered.pattern,
            self._media_parts,
        )
        given = {**self._special_tokens, "documents": None, **variables}
        return self._renderer.rendered(recipe, messages, tools, given)


def _excerpt_around(word: str, text: str) -> str:
    at = text.find(word)
    return text[max(at - 50, 0) : at + 70] if at >= 0 else ""
