"""Writes what a reply must be as one grammar, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import orjson
from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from kvrelay_gateway.errors import at_most, invalid
from kvrelay_gateway.request import Function, Structure
from kvrelay_gateway.text.reply_form import END_THINK, THINK, ReplyForm, Thinking
from kvrelay_gateway.text.schemas import Schema, as_arguments, check_regex, enforceable
from kvrelay_gateway.text.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 1 << 20

_ANY_OBJECT = {"type": "object"}
_ANY_TEXT = "/(?s:.*)/"


class Grammar(NamedTuple):
    source: str = ""
    """Empty if anything goes."""
    prefix: Sequence[int] = ()
    """Tokens that the grammar takes before the reply's own."""


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, marker_ids: Mapping[str, int]) -> None:
        self._tokenizer = tokenizer
        self._marker_ids = marker_ids

    def compile(self, structure: Structure | None, form: ReplyForm) -> Grammar:
        return Grammar(grammar_for(structure, form, self._marker_ids))


def grammar_for(structure: Structure | None, form: ReplyForm, token_ids: Mapping[str, int]) -> str:
    """Empty if anything goes. `token_ids` has the markers that are tokens of their own."""
    if not (structure or form.must_call or any(tool.strict for tool in form.tools)):
        return ""
    grammar = _Writer(form, token_ids).write(structure)
    field = "tools" if form.must_call or not structure else "structured_outputs"
    _check_size(field, len(grammar.encode()))
    if error := LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False)):
        reason = re.sub(r"^at \d+\(\d+\): ", "", re.split(r"\n +\d+ \|", error)[0])
        raise invalid(field, f"cannot be enforced: {' '.join(reason.split())[:500]}")
    return grammar


class _Writer:
    def __init__(self, form: ReplyForm, token_ids: Mapping[str, int]) -> None:
        self._form = form
        self._tokens = {m: f"<[{token_ids[m]}]>" for m in form.markers if m in token_ids}
        self._rules: list[str] = []
        self._schema_bytes = 0

    def write(self, structure: Structure | None) -> str:
        form, replies = self._form, []
        if not form.must_call:
            # Where no marker announces calls, a brace does.
            free = _ANY_TEXT if form.tool_format.before else r"/(?s:\s*[^{\s].*)?/"
            replies.append(self._content(structure) if structure else self._rule(free))
        if form.tools:
            replies.append(self._calls(after_prose=not (structure or form.must_call)))
        thought = ""
        if form.thinking is not Thinking.NEVER:
            thought = f'{self._up_to(END_THINK)} "\\n\\n"?'
        if form.thinking is Thinking.MAY_OPEN:
            thought = f"({self._spelt(THINK)} {thought})?"
        return "\n".join([f"start: {thought} ({' | '.join(replies)})", *self._rules])

    def _content(self, structure: Structure) -> str:
        if structure.regex is not None:
            check_regex("structured_outputs", structure.regex)
            return self._rule(f"/{regex_to_lark(structure.regex or '()', 'dw')}/")
        if structure.choice:
            return self._rule(" | ".join(map(_literal, structure.choice)), "CHOICE")
        schema = _ANY_OBJECT if structure.json_ is None else structure.json_
        return self._json("structured_outputs", schema)

    def _calls(self, after_prose: bool) -> str:
        form, tool_format = self._form, self._form.tool_format
        call = self._rule(" | ".join(map(self._call, form.tools)))
        more = "" if form.one_call else f"({self._spelt(tool_format.between)} {call})*"
        opener, before = tool_format.markers[0], self._spelt(tool_format.before)
        if not tool_format.before:
            before = f"{self._tokens[opener]}?" if opener in self._tokens else ""
        elif after_prose:
            before = f"{self._up_to(opener)} {self._spelt(tool_format.before.removeprefix(opener))}"
        return self._rule(f"{before} {call} {more} {self._spelt(tool_format.after)}")

    def _call(self, tool: Function) -> str:
        key, held = self._form.tool_format.arguments_key, self._form.must_call or tool.strict
        head = _literal(f'{{"name": {_literal(tool.name)}, "{key}": ')
        arguments = self._json("tools", as_arguments(tool.parameters) if held else _ANY_OBJECT)
        return f'{head} {arguments} "}}"'

    def _json(self, field: str, schema: Schema) -> str:
        self._schema_bytes += len(orjson.dumps(schema))
        _check_size(field, self._schema_bytes)
        return self._rule(f"%json {json.dumps(enforceable(field, schema), ensure_ascii=False)}")

    def _up_to(self, marker: str) -> str:
        """Any text, and then the marker's first appearance."""
        if marker not in self._tokens:
            return self._rule(f"{_ANY_TEXT} {_literal(marker)}", options="[lazy]")
        without = self._rule(f"{_ANY_TEXT} & ~({_ANY_TEXT} {_literal(marker)} {_ANY_TEXT})", "TEXT")
        return f"{without} {self._tokens[marker]}"

    def _spelt(self, text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})", text)
        return " ".join(self._tokens.get(piece) or _literal(piece) for piece in pieces if piece)

    def _rule(self, body: str, stem: str = "rule", options: str = "") -> str:
        name = f"{stem}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _check_size(field: str, size: int) -> None:
    at_most(field, size, MAX_GRAMMAR_BYTES, "a grammar's size", of="has a size in bytes of")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
