"""Writes what a reply must be as one grammar, in llguidance's Lark syntax."""

import reprlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from llguidance import LLMatcher
from pydantic_core import to_json

from kvrelay.text.matchers import new_matcher, with_room_for
from kvrelay_gateway.errors import invalid
from kvrelay_gateway.inputs.request import Function, StructuredOutputs
from kvrelay_gateway.text import begun_json
from kvrelay_gateway.text.calls.formats import JsonArguments
from kvrelay_gateway.text.calls.rules import arguments_rule
from kvrelay_gateway.text.grammar_sandbox import byte_tokenizer
from kvrelay_gateway.text.json_rules import json_rule
from kvrelay_gateway.text.lark import FormatError, check_size, error_in, literal, unenforceable
from kvrelay_gateway.text.marker_rules import ANY_TEXT, MarkerRules
from kvrelay_gateway.text.regexes import as_terminal, certain_length
from kvrelay_gateway.text.reply_form import AFTER_THINKING, ReplyForm, Thinking
from kvrelay_gateway.text.schema_tree import Schema
from kvrelay_gateway.text.schemas import as_arguments, certain_length_of, enforceable, width_of
from kvrelay_gateway.text.tokenizer import Tokenizer
from kvrelay_gateway.text.user_grammars import grammar_rule

MAX_BEGUN_CPU_SECONDS = 2  # An ambiguous grammar takes time cubic in the text's length.

_ANY_OBJECT = {"type": "object"}
# llguidance spells out all the text that is certain, to give it the tokenizer's usual tokens. A
# count can make that gigabytes, so beyond this length the model chooses the tokens instead.
_MOST_FORCED = 4096
_NO_FORCING = '%llguidance {"no_forcing": true}'
_MOST_ALTERNATIVES = 2000  # The most for which a caller's grammar enlarges the parser's rows.


class Grammar(NamedTuple):
    source: str = ""
    """Empty if the output is unconstrained."""
    prefix: Sequence[int] = ()
    """Tokens that the grammar takes before the reply's own."""


class GrammarCompiler:
    """Builds each grammar as a worker will, so that a bad one is refused before its answer."""

    def __init__(self, tokenizer: Tokenizer, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._first_byte_id = max(marker_ids.values(), default=0) + 1
        self._byte_tokenizer = byte_tokenizer(self._first_byte_id)
        self._smallest_tokens = {
            tokenizer.bytes_of(id_): id_
            for token, id_ in tokenizer.backend.get_vocab(with_added_tokens=False).items()
            if len(token) == 1 or token.startswith("<0x")
        }

    def form_under(self, structure: StructuredOutputs | None, form: ReplyForm) -> ReplyForm:
        """A format that spells an opening <think> has it as content, so the reply cannot think."""
        if not structure or form.must_call or form.thinking is not Thinking.MAY_OPEN:
            return form
        if structure.json_object or structure.json_ is not None:
            return form
        matcher = new_matcher(self._byte_tokenizer, self.compile(structure, ReplyForm()).source)
        takes_think = not self._feed(matcher.deep_copy(), form.reasoning.opener.encode())
        takes_any_tag = not self._feed(matcher, b"<qzqzq>")  # As a regex such as `.+` does.
        return replace(form, thinking=Thinking.NEVER) if takes_think and not takes_any_tag else form

    def compile(self, structure: StructuredOutputs | None, form: ReplyForm) -> Grammar:
        if not (structure or form.calls_are_enforced):
            return Grammar()
        try:
            if structure and form.begun and not form.must_call:
                return self._continuation(structure, form)
            source = _Writer(form, self._marker_ids).write(structure)
            self._check(source)
        except FormatError as error:
            field = "tools" if form.must_call or not structure else "structured_outputs"
            raise invalid(field, str(error)) from None
        return Grammar(source)

    def _continuation(self, structure: StructuredOutputs, form: ReplyForm) -> Grammar:
        """Content that has begun can no longer turn into thinking or a call."""
        is_json = structure.json_object or structure.json_ is not None
        text = begun_json.normalized(form.begun) if is_json else form.begun
        for fitted_to in (None, text) if is_json else (None,):
            source = _Writer(ReplyForm(), {}, fitted_to).write(structure)
            self._check(source)
            if not (rest := self._feed(new_matcher(self._byte_tokenizer, source), text.encode())):
                return Grammar(source, self._spell(text))
        shown = reprlib.repr(rest.decode(errors="ignore"))
        raise invalid("messages", f"end in a text that leaves the format at {shown}")

    def _feed(self, matcher: LLMatcher, text: bytes) -> bytes:
        """Returns the part of the text that the matcher did not take."""
        deadline = time.thread_time() + MAX_BEGUN_CPU_SECONDS
        for index, byte in enumerate(text):  # One by one, since each call holds the GIL.
            if not matcher.consume_token(self._first_byte_id + byte):
                return text[index:]
            if index % 16 == 0 and time.thread_time() > deadline:
                limit = f"the limit of {MAX_BEGUN_CPU_SECONDS} CPU-seconds"
                raise unenforceable(f"checking the message to continue takes more than {limit}")
        return b""

    def _check(self, source: str) -> None:
        check_size(len(source.encode()))
        if error := error_in(source, self._first_byte_id):
            raise unenforceable(error)

    def _spell(self, text: str) -> list[int]:
        """Character by character, since a tokenizer may normalize a text or add a space to it."""
        tokens, spellings = self._smallest_tokens, {}
        for character in set(text):
            whole = character.encode()
            parts = [whole] if whole in tokens else [bytes([byte]) for byte in whole]
            if not all(part in tokens for part in parts):
                raise invalid(
                    "messages", f"end in a text with {character!r}, which no token spells"
                )
            spellings[character] = [tokens[part] for part in parts]
        return [id_ for character in text for id_ in spellings[character]]


class _Writer:
    def __init__(
        self, form: ReplyForm, token_ids: Mapping[str, int], begun: str | None = None
    ) -> None:
        """`begun` is JSON whose spacing and order of properties a schema must allow."""
        self._form = form
        self._begun = begun
        self._markers = MarkerRules(token_ids, form.markers)
        self._rules: list[str] = []
        self._schema_bytes = 0
        self._width = len(form.tools)
        self._forces = True

    def write(self, structure: StructuredOutputs | None) -> str:
        form, replies = self._form, []
        if not form.must_call:
            header = form.reasoning.before_answer if form.thinking is not Thinking.NEVER else ""
            content = self._content(structure) if structure else self._free_text()
            replies.append(f"{self._markers.spelt(header)} {content}")
        if form.tools:
            after_prose = not (structure or form.must_call or form.reasoning.before_answer)
            replies.append(self._calls(after_prose))
        thought = ""
        if form.thinking is not Thinking.NEVER:
            # The parser would take a call that begins there, and it would not be enforced.
            spelt = form.tool_format
            calls = spelt.markers[: bool(form.tools) and not spelt.is_json_object]
            thought = f"{self._up_to(form.reasoning.closer, *calls)} {literal(AFTER_THINKING)}?"
        if form.thinking is Thinking.MAY_OPEN:
            thought = f"({self._markers.spelt(form.reasoning.opener)} {thought})?"
        lines = [f"start: {thought} ({' | '.join(replies)})", *self._rules]
        lines += [] if self._forces else [_NO_FORCING]
        return with_room_for(self._width, "\n".join(lines))

    def _content(self, structure: StructuredOutputs) -> str:
        if structure.regex is not None:
            terminal = as_terminal(structure.regex)
            self._forces &= certain_length(structure.regex) <= _MOST_FORCED
            return self._rule(terminal)
        if structure.choice:
            return self._rule(" | ".join(map(literal, structure.choice)), "CHOICE")
        if structure.grammar is not None:
            self._forces = False
            self._width += min(sum(map(structure.grammar.count, "|?*")), _MOST_ALTERNATIVES)
            return self._rule(grammar_rule(structure.grammar, self._json))
        return self._rule(self._json(_ANY_OBJECT if structure.json_ is None else structure.json_))

    def _free_text(self) -> str:
        """Any text that does not begin a call, so that every call is held to its schema."""
        spelt = self._form.tool_format
        if not spelt.opener:  # A bracket begins a call there, but only at the reply's start.
            return self._rule(rf"/(?s:\s*[^\{(spelt.before + spelt.head)[0]}\s].*)?/")
        starts = " | ".join(map(literal, (spelt.opener, *spelt.other_heads)))
        return self._rule(f"{ANY_TEXT} & ~({ANY_TEXT} ({starts}) {ANY_TEXT})", "TEXT")

    def _calls(self, after_prose: bool) -> str:
        form, spelt, markers = self._form, self._form.tool_format, self._markers
        call = self._rule(" | ".join(map(self._call, form.tools)))
        # A marker may run from one part of the pattern into the next, so they are spelt together.
        first, later = spelt.before + spelt.head, markers.spelt(spelt.between + spelt.head)
        more = "" if form.one_call or spelt.one_call else f"({later} {call})*"
        if not spelt.opener:
            optional = markers.token(spelt.markers[0])
            before = f"{optional and optional + '?'} {markers.spelt(first)}"
        elif after_prose:
            rest = markers.spelt(first.removeprefix(spelt.opener))
            before = f"{self._up_to(spelt.opener, *spelt.other_heads)} {rest}"
        else:
            before = markers.spelt(first)
        return self._rule(f"{before} {call} {more} {markers.spelt(spelt.after)}")

    def _call(self, tool: Function) -> str:
        """From its name on."""
        spelt, held = self._form.tool_format, self._form.must_call or tool.strict
        schema = as_arguments(tool.parameters) if held else _ANY_OBJECT
        try:
            prepared = self._prepared(schema, strict=bool(tool.strict))
            is_json = isinstance(spelt.arguments, JsonArguments)
            rule = (
                json_rule(prepared) if is_json else arguments_rule(prepared, spelt, self._markers)
            )
        except FormatError as error:
            raise invalid("tools", f"has the function {tool.name!r}, which {error}") from None
        middle = " /[0-9]{1,6}/ ".join(map(self._markers.spelt, spelt.middle.split("$number")))
        name, tail = literal(spelt.spell_name(tool.name)), self._markers.spelt(spelt.tail)
        return f"{name} {middle} {self._rule(rule)} {tail}"

    def _json(self, schema: Schema) -> str:
        prepared = self._prepared(schema)
        if self._begun is not None:
            prepared = begun_json.fitted(prepared, self._begun)
        return json_rule(prepared)

    def _prepared(self, schema: Schema, strict: bool = True) -> Schema:
        self._schema_bytes += len(to_json(schema))
        check_size(self._schema_bytes)
        prepared = enforceable(schema, strict=strict)
        self._width += width_of(prepared)
        self._forces &= certain_length_of(prepared) <= _MOST_FORCED
        return prepared

    def _up_to(self, marker: str, *banned: str) -> str:
        """Any text, and then the marker's first appearance."""
        terminal, rest = self._markers.ending_with(marker, ANY_TEXT, *banned)
        return f"{self._rule(terminal, 'TEXT')} {rest}"

    def _rule(self, body: str, stem: str = "rule") -> str:
        name = f"{stem}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name
