"""Writes a tool's schema as a Lark rule for arguments in a syntax other than JSON.

The schema is walked as for JSON. Two private keywords mark where the syntax differs, and stay with
a node as references and alternatives are merged into it.
"""

import re
from typing import Any

from llguidance import regex_to_lark

from kvrelay_gateway.text import numbers
from kvrelay_gateway.text.calls.argument_types import TYPE_NAMES
from kvrelay_gateway.text.calls.formats import (
    PYTHON_CONSTANTS,
    LiteralArguments,
    TaggedArguments,
    ToolFormat,
)
from kvrelay_gateway.text.calls.string_formats import STRING_FORMATS
from kvrelay_gateway.text.json_rules import (
    MORE_PATTERNS,
    NOTHING,
    JsonRuleWriter,
    UnwritableError,
    but,
    either,
)
from kvrelay_gateway.text.lark import complaint_about, literal, unenforceable
from kvrelay_gateway.text.marker_rules import ANY_TEXT, MarkerRules
from kvrelay_gateway.text.schema_tree import Schema, target_of, types_of

_ALL, _ONE = "x-all-arguments", "x-one-argument"
_MOST_COUNTED = 64  # The longest maxLength that is counted while watching for a closing tag.
_BARE_NAME = r"/[A-Za-z0-9_$@.-]+/"
_PYTHON_SPELLINGS = {json: python for python, json in PYTHON_CONSTANTS.items()}
_CONSTANTS = {"boolean": ("true", "false"), "null": ("null",)}


def arguments_rule(schema: Schema, tool_format: ToolFormat, markers: MarkerRules) -> str:
    """`schema` has been prepared by `enforceable`. If lenient and unwritable, it allows all."""
    syntax, marked = tool_format.arguments, schema | {_ALL: True}
    try:
        if isinstance(syntax, TaggedArguments):
            return _TagWriter(marked, markers, syntax).write()
        assert isinstance(syntax, LiteralArguments)
        return (_QuotedWriter if syntax.quote else _PythonWriter)(marked, markers, syntax).write()
    except UnwritableError as what:
        if not schema["x-guidance"].get("lenient"):
            raise unenforceable(f"this model's format for calls cannot hold {what}") from None
    return arguments_rule(
        {"type": "object", "x-guidance": schema["x-guidance"]}, tool_format, markers
    )


class _Writer(JsonRuleWriter):
    def __init__(self, schema: Schema, markers: MarkerRules) -> None:
        super().__init__(schema)
        self._markers = markers

    def _needs_writing(self, node: Schema) -> bool:
        return _ALL in node or _ONE in node or super()._needs_writing(node)

    def _as_json(self, node: Schema) -> str | None:
        """With Python's spellings of the constants, which is how many templates write them."""
        plain = but(node, _ONE)
        if not (rule := self._value(plain)):
            return None
        names = (
            () if "enum" in plain else [n for t in types_of(plain) for n in _CONSTANTS.get(t, ())]
        )
        return f"({' | '.join([rule, *(literal(_PYTHON_SPELLINGS[name]) for name in names)])})"

    def _other_name(self, names: list[str]) -> str:
        return self._define(
            "NAME", f"{_BARE_NAME} & ~({' | '.join(map(literal, names)) or NOTHING})"
        )

    def _bare_text(self, node: Schema, closer: str, unlike: str = "") -> str:
        """A string with no quotes or escapes, and then the closer. `unlike` is a terminal."""
        least, most = node.get("minLength", 0), node.get("maxLength", "")
        parts = [f"/(?s:.{{{least},{most}}})/" if least or most != "" else ANY_TEXT]
        if "enum" in node:
            parts.append(f"({' | '.join(map(literal, node['enum']))})")
        for pattern in [node["pattern"], *node.get(MORE_PATTERNS, ())] if "pattern" in node else ():
            parts += self._searching(pattern)
        if regex := STRING_FORMATS.get(node.get("format", "")):
            parts.append(f"/{regex}/")
        elif "format" in node and not self._options.get("lenient"):
            raise UnwritableError(f"a string of the format {node['format']!r}")
        parts += [f"~({unlike})"] if unlike else []
        if most != "" and most > _MOST_COUNTED and self._markers.is_plain(closer):
            # Counting so far while watching for the closer is too much for llguidance's lexer. A
            # lazy terminal stops at the first closer instead, which only must not come too soon.
            soon = f"/(?s:.{{0,{min(least, _MOST_COUNTED)}}})/ {literal(closer.strip())} {ANY_TEXT}"
            text = self._define("TEXT", " & ".join([*parts, f"~({soon})"] if least else parts))
            self._rules.append(
                f"{(name := f'text_{len(self._rules)}')}[lazy]: {text} {literal(closer)}"
            )
            return name
        terminal, rest = self._markers.ending_with(closer, " & ".join(parts))
        return f"{self._define('TEXT', terminal)} {rest}"

    def _searching(self, pattern: str) -> list[str]:
        """A schema's pattern may match anywhere in the text, unless it is anchored."""
        spelt = regex_to_lark(pattern, "dw")
        if not complaint_about(terminal := f"({' | '.join(map(_searched, _branches(spelt)))})"):
            return [terminal]
        if self._options.get("lenient"):
            return []
        raise UnwritableError("a pattern with an anchor in its middle")


class _TagWriter(_Writer):
    def __init__(self, schema: Schema, markers: MarkerRules, syntax: TaggedArguments) -> None:
        super().__init__(schema, markers)
        self._lead, self._inner, self._closer = re.split(r"\$key|\$value", syntax.pattern)

    def _punctuation(self, node: Schema) -> tuple[str, str, str]:
        return ("", "", "") if _ALL in node else super()._punctuation(node)

    def _member(self, node: Schema, name: str, schema: Any) -> str | None:
        if _ALL not in node:
            return super()._member(node, name, schema)
        if name != name.strip() or self._inner.partition("$")[0].strip() in name:
            raise UnwritableError(f"an argument named {name!r:.60}")  # It would be read as another.
        value = self._argument(schema)
        return value and f"{self._markers.spelt(self._lead)} {literal(name)} {value}"

    def _other_member(self, node: Schema, names: list[str], schema: Any) -> str | None:
        if _ALL not in node:
            return super()._other_member(node, names, schema)
        value = self._argument(schema)
        return value and f"{self._markers.spelt(self._lead)} {self._other_name(names)} {value}"

    def _argument(self, schema: Any) -> str | None:
        if schema is False:
            return None
        schema = {} if schema is True else schema
        return self._value(schema | {_ONE: self._read_otherwise(schema)})

    def _read_otherwise(self, schema: Schema) -> str:
        """A terminal for the texts that would be read as a number, list or object that may not fit.

        It is empty unless the argument's schema leaves the choice between a string and those.
        """
        nodes, seen = [schema], set[int]()
        for node in nodes:
            inner = [e for k in ("allOf", "anyOf", "oneOf") for e in node.get(k, ())]
            if "$ref" in node:
                inner.append(target := self._definitions[target_of(node)])
                self._read(target)  # Counts it, since every argument may refer to one large target.
            nodes += [each for each in inner if isinstance(each, dict) and id(each) not in seen]
            seen.update(map(id, inner))
        firsts = set()
        for node in nodes:
            kinds = types_of(node) if "type" in node else []
            firsts |= {
                first for kind, first in (("array", r"\["), ("object", "{")) if kind in kinds
            }
            if node.keys() & {"multipleOf", "enum", "const", *numbers.BOUNDS}:
                firsts |= {r"\-0-9"} if {"integer", "number"} & set(kinds) else set()
        is_told = "$is_string" in self._inner
        return rf"/\s*[{''.join(sorted(firsts))}](?s:.*)/" if firsts and not is_told else ""

    def _of_type(self, name: str, node: Schema) -> str | None:
        if _ONE not in node:
            return super()._of_type(name, node)
        if name != "string":
            value = self._as_json(node | {"type": name})
            return value and f"{self._opening(False)} {value} {self._markers.spelt(self._closer)}"
        text = self._bare_text(node, self._closer, unlike=node[_ONE])
        return f"{self._opening(True)} {text}"

    def _listed(self, values: list[Any], rest: Schema) -> str | None:
        if _ONE not in rest:
            return super()._listed(values, rest)
        bodies = [
            self._of_type(name, rest | {_ONE: "", "enum": own})
            for name, own in _by_type(values, rest).items()
        ]
        return either(bodies)

    def _opening(self, is_string: bool) -> str:
        return self._markers.spelt(self._inner.replace("$is_string", str(is_string).lower()))


class _PythonWriter(_Writer):
    """Inside an argument's value it enforces JSON, which Python reads alike."""

    def __init__(self, schema: Schema, markers: MarkerRules, syntax: LiteralArguments) -> None:
        super().__init__(schema, markers)
        self._syntax = syntax

    def _is_own(self, node: Schema) -> bool:
        """Whether the object is in this syntax, and not in JSON's."""
        return _ALL in node

    def _punctuation(self, node: Schema) -> tuple[str, str, str]:
        if not self._is_own(node):
            return super()._punctuation(node)
        opening, closing = map(literal, self._syntax.brackets)
        return opening, literal(self._syntax.comma), closing

    def _member(self, node: Schema, name: str, schema: Any) -> str | None:
        if not self._is_own(node):
            return super()._member(node, name, schema)
        return self._assigned(self._markers.spelt(self._syntax.key(name)), schema)

    def _other_member(self, node: Schema, names: list[str], schema: Any) -> str | None:
        if not self._is_own(node):
            return super()._other_member(node, names, schema)
        return None if schema is False else self._assigned(self._other_name(names), schema)

    def _assigned(self, key: str, schema: Any) -> str | None:
        value = self._argument({} if schema is True else schema) if schema is not False else None
        return value and f"{key} {literal(self._syntax.assign)} {value}"

    def _argument(self, schema: Schema) -> str | None:
        return self._value(schema | {_ONE: ""})

    def _of_type(self, name: str, node: Schema) -> str | None:
        return (
            self._as_json(node | {"type": name}) if _ONE in node else super()._of_type(name, node)
        )

    def _listed(self, values: list[Any], rest: Schema) -> str | None:
        return (
            self._as_json(rest | {"enum": values})
            if _ONE in rest
            else super()._listed(values, rest)
        )


class _QuotedWriter(_PythonWriter):
    """Its syntax holds at every depth, so only numbers and constants are left to JSON's rules."""

    def __init__(self, schema: Schema, markers: MarkerRules, syntax: LiteralArguments) -> None:
        super().__init__(schema, markers, syntax)
        self._comma = literal(syntax.comma)

    def _is_own(self, node: Schema) -> bool:
        return True

    def _needs_writing(self, node: Schema) -> bool:
        is_scalar = not {"string", "array", "object"} & set(types_of(node))
        return not is_scalar or super()._needs_writing(node)

    def _argument(self, schema: Schema) -> str | None:
        return self._value(schema)

    def _of_type(self, name: str, node: Schema) -> str | None:
        if name != "string":
            return super()._of_type(name, node)
        quote = self._syntax.quote
        return f"{self._markers.spelt(quote)} {self._bare_text(node, quote)}"

    def _listed(self, values: list[Any], rest: Schema) -> str | None:
        bodies = [
            self._of_type(name, rest | {"enum": own})
            if name == "string"
            else JsonRuleWriter._listed(self, own, rest | {"type": name})
            for name, own in _by_type(values, rest).items()
        ]
        return either(bodies)


def _by_type(values: list[Any], node: Schema) -> dict[str, list[Any]]:
    """Those of the values that have a type which the node allows."""
    allowed, groups = types_of(node), dict[str, list[Any]]()
    for value in values:
        name = TYPE_NAMES[type(value)]
        if name in allowed or (name == "integer" and "number" in allowed):
            groups.setdefault(name, []).append(value)
    return groups


def _branches(pattern: str) -> list[str]:
    """Splits a regex at each bar that is outside its groups and classes."""
    branches, depth = [""], 0
    for piece in re.findall(r"\\.|\[(?:\\.|\[[^\]]*\]|[^\]\\])*+\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append("")
        else:
            branches[-1] += piece
    return branches


def _searched(branch: str) -> str:
    before = "" if branch.startswith("^") else ANY_TEXT
    after = "" if re.search(r"(?<!\\)(\\\\)*\$$", branch) else ANY_TEXT
    return f"{before} /{branch or '()'}/ {after}"
