"""Writes a prepared JSON schema as the body of a Lark rule.

llguidance's `%json` does all of that for nearly every schema. Where one has a number that it would
get wrong, the objects, arrays and alternatives on the way to that number are written out here,
and `%json` does the parts beside the way.
"""

import json
from typing import Any

from llguidance import regex_to_lark

from kvrelay_gateway.text import numbers
from kvrelay_gateway.text.lark import (
    MAX_GRAMMAR_BYTES,
    check_size,
    complaint_about,
    derivable,
    literal,
    unenforceable,
)
from kvrelay_gateway.text.schema_tree import (
    Schema,
    items_of,
    nodes_in,
    target_of,
    targets_in,
    transformed,
    types_of,
)

_MOST_BYTES_READ = 16 * MAX_GRAMMAR_BYTES  # Combining subschemas can multiply them.
NOTHING = r"/[^\s\S]/"
_OTHER_NAME = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'
MORE_PATTERNS = "x-more-patterns"  # Those beyond the first, where subschemas have been merged.
_STRING_KEYWORDS = ("type", "minLength", "maxLength", "pattern", MORE_PATTERNS, "format")
_OBJECT_KEYWORDS = ("properties", "additionalProperties")
_ARRAY_KEYWORDS = ("prefixItems", "items", "additionalItems")
_NOT_WRITTEN = ("patternProperties", "minProperties", "maxProperties")


def json_rule(schema: Schema) -> str:
    if not any(numbers.needs_exactness(node) for node, _ in nodes_in(schema)):
        return numbers.as_json_rule(schema)
    try:
        return JsonRuleWriter(schema).write()
    except UnwritableError as where:
        reason = f"a number beyond 2^53, or of over 15 digits, cannot be exact in {where}"
        raise unenforceable(reason) from None


class UnwritableError(Exception):
    """Its message names the part of a schema that only llguidance's own `%json` can enforce."""


class JsonRuleWriter:
    """Its methods return None for a schema that no value fits."""

    def __init__(self, schema: Schema) -> None:
        self._root = dict(schema)
        self._definitions = self._root.pop("$defs", {})
        self._settings = {k: self._root.pop(k) for k in ("$schema", "x-guidance") if k in schema}
        self._options = options = schema["x-guidance"]
        self._comma = f"/{regex_to_lark(options['item_separator'], '')}/"
        self._colon = f"/{regex_to_lark(options['key_separator'], '')}/"
        self._rules: list[str] = []
        self._names: dict[str, str | None] = {}
        self._bytes_read = self._bytes_written = 0
        productions: list[tuple[str, list[str]]] = []
        for name, definition in self._definitions.items():
            productions += [(name, [target]) for target in targets_in(definition)]
            if any(numbers.needs_exactness(node) for node, _ in nodes_in(definition)):
                productions.append((name, []))
        self._exact_definitions = derivable(productions)

    def write(self) -> str:
        try:
            start = self._value(self._root)
        except RecursionError:
            raise UnwritableError("references that nest so deeply") from None
        if not start:
            raise unenforceable("no value fits the schema")
        # With the same blanks as the `%json` rules, llguidance reads all of them with one lexer.
        flexible = r"[\x20\x0A\x0D\x09]+" if self._options["whitespace_flexible"] else ""
        blanks = self._options.get("whitespace_pattern") or flexible
        head = ['%llguidance {"ignore_once": true}', f"start: {start}"]
        head += [f"%ignore /{regex_to_lark(blanks, '')}/"] if blanks else []
        return "\n".join(["%lark {", *head, *self._rules, "}"])

    def _value(self, node: Any) -> str | None:
        if node is False:
            return None
        node = {} if node is True else node
        if (key := self._read(node)) not in self._names:
            self._names[key] = name = f"value_{len(self._names)}"  # First, since it may recur.
            body = self._body(node) if self._needs_writing(node) else self._left_to_library(node)
            self._define(name, body or NOTHING)
            self._names[key] = name if body else None
        return self._names[key]

    def _needs_writing(self, node: Schema) -> bool:
        return any(
            numbers.needs_exactness(inner)
            or ("$ref" in inner and target_of(inner) in self._exact_definitions)
            for inner, _ in nodes_in(node)
        )

    def _left_to_library(self, node: Schema) -> str | None:
        used, pending = {}, targets_in(node)
        while pending:
            if (name := pending.pop()) not in used:
                used[name] = self._definitions[name]
                pending += targets_in(used[name])
        node = transformed(node, _with_patterns_in_subschemas)
        rule = numbers.as_json_rule(node | self._settings | {"$defs": used})
        return None if "Unsatisfiable" in complaint_about(rule) else rule

    def _body(self, node: Schema) -> str | None:
        if "$ref" in node:
            return self._value(_merged(but(node, "$ref"), self._definitions[target_of(node)]))
        if "allOf" in node:
            merged = but(node, "allOf")
            for inner in node["allOf"]:
                merged = _merged(merged, inner)
            return self._value(merged)
        for keyword in ("anyOf", "oneOf"):  # A oneOf comes here only if it may be read as anyOf.
            if keyword in node:
                rest = but(node, keyword)
                return either([self._value(_merged(rest, inner)) for inner in node[keyword]])
        if "const" in node or "enum" in node:
            return self._listed(_values_of(node), but(node, "const", "enum"))
        return either([self._of_type(name, node) for name in types_of(node)])

    def _listed(self, values: list[Any], rest: Schema) -> str | None:
        bodies, spellings, others = list[str | None](), list[str | None](), []
        for value in values:
            if numbers.is_number(value):
                spelling = numbers.spelling_of(value, rest)
                spellings.append(spelling and literal(spelling))
            elif isinstance(value, dict | list):
                bodies.append(self._value(_merged(_schema_of(value), rest)))
            else:
                others.append(value)
        if any(spellings):  # As one terminal, they take one place in the parser.
            bodies.append(self._define("NUMBER", str(either(spellings))))
        if others:
            bodies.append(self._value(_only(rest, *_STRING_KEYWORDS) | {"enum": others}))
        return either(bodies)

    def _of_type(self, name: str, node: Schema) -> str | None:
        if name == "object":
            return self._object(node)
        if name == "array":
            return self._array(node)
        if name not in ("integer", "number"):
            return self._value(_only(node, *_STRING_KEYWORDS) | {"type": name})
        if numbers.has_only_huge_numbers(node):
            return numbers.huge_integers(node)
        return self._value(_only(node, "multipleOf", *numbers.BOUNDS) | {"type": name})

    def _object(self, node: Schema) -> str | None:
        if not self._options.get("lenient") and (beside := _only(node, *_NOT_WRITTEN)):
            raise UnwritableError(f"an object with {min(beside)}")
        required = dict.fromkeys(node.get("required", ()))
        names = list(node.get("properties", {}) | required)
        # `first` is what may follow the opening brace, and `later` what may follow a member.
        first = later = '""'
        opening, comma, closing = self._punctuation(node)
        if member := self._other_member(node, names, node.get("additionalProperties", True)):
            later = self._define("later", f"({comma} {member})*")
            first = self._define("first", f"({member} {later})?")
        for name in reversed(names):
            if member := self._member(node, name, _property(node, name)):
                skip, optional = ("", "") if name in required else (f" | {first}", "?")
                first = self._define("first", f"{member} {later}{skip}")
                later = self._define("later", f"({comma} {member}){optional} {later}")
            elif name in required:
                return None
        return f"{opening} {first} {closing}"

    def _punctuation(self, node: Schema) -> tuple[str, str, str]:
        """What comes before, between and after the object's members."""
        return '"{"', self._comma, '"}"'

    def _member(self, node: Schema, name: str, schema: Any) -> str | None:
        value = self._value(schema)
        return value and f"{literal(literal(name))} {self._colon} {value}"

    def _other_member(self, node: Schema, names: list[str], schema: Any) -> str | None:
        """One with any name but those."""
        if not (value := self._value(schema)):
            return None
        taken = " | ".join(literal(literal(name)) for name in names) or NOTHING
        return f"{self._define('NAME', f'{_OTHER_NAME} & ~({taken})')} {self._colon} {value}"

    def _array(self, node: Schema) -> str | None:
        first, rest = items_of(node)
        least, most = node.get("minItems", 0), node.get("maxItems")
        items = [self._value(item) for item in (first or [rest])[:most]]
        repeated = self._value(rest)
        if None in items:
            items, repeated = items[: items.index(None)], None
        if not repeated:
            most = len(items)
        if most is not None and least > most:
            return None
        tail = ""
        if most != len(items):
            counts = f"{max(least - len(items), 0)},{'' if most is None else most - len(items)}"
            tail = f"({self._comma} {repeated}){{{counts}}}"
        for index, item in reversed(list(enumerate(items))):
            optional = "?" * (index >= least)
            tail = self._define("items", f"({self._comma * bool(index)} {item} {tail}){optional}")
        return f'"[" {tail} "]"'

    def _define(self, name: str, body: str) -> str:
        """Adds a rule, and returns its name, which gets a unique number if it has none."""
        name = name if name[-1].isdigit() else f"{name}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        self._bytes_written += len(self._rules[-1])
        check_size(self._bytes_written)
        return name

    def _read(self, node: Schema) -> str:
        self._bytes_read += len(text := json.dumps(node))
        if self._bytes_read > _MOST_BYTES_READ:
            raise UnwritableError("so many combinations of subschemas")
        return text


def _merged(one: Any, other: Any) -> Any:
    """A schema for the values that fit both."""
    if one is False or other is False:
        return False
    if one in (True, {}) or other in (True, {}):
        return other if one in (True, {}) else one
    merged = one | other
    for keyword in one.keys() & other.keys():
        mine, theirs = one[keyword], other[keyword]
        if keyword in ("required", "allOf", MORE_PATTERNS):
            merged[keyword] = mine + theirs
        elif keyword == "type":
            merged[keyword] = _common_types(types_of(one), types_of(other))
        elif keyword.lower().endswith(("minimum", "maximum")) or keyword[:3] in ("min", "max"):
            merged[keyword] = (max if "min" in keyword.lower() else min)(mine, theirs)
        elif (
            keyword not in ("const", "enum", "pattern", *_OBJECT_KEYWORDS, *_ARRAY_KEYWORDS)
            and mine != theirs
        ):
            raise UnwritableError(f"subschemas that each have their own {keyword}")
    if one.get("pattern", merged.get("pattern")) != merged.get("pattern"):
        merged[MORE_PATTERNS] = [*merged.get(MORE_PATTERNS, ()), one["pattern"]]
    if _only(one, "const", "enum") and _only(other, "const", "enum"):
        allowed = set(map(json.dumps, _values_of(other)))
        values = [value for value in _values_of(one) if json.dumps(value) in allowed]
        merged = but(merged, "const") | {"enum": values}
    if _only(one, *_OBJECT_KEYWORDS) and _only(other, *_OBJECT_KEYWORDS):
        names = one.get("properties", {}) | other.get("properties", {})
        merged["properties"] = {n: _merged(_property(one, n), _property(other, n)) for n in names}
        merged["additionalProperties"] = _merged(_property(one, None), _property(other, None))
    if _only(one, *_ARRAY_KEYWORDS) and _only(other, *_ARRAY_KEYWORDS):
        (mine, my_rest), (theirs, their_rest) = items_of(one), items_of(other)
        mine, theirs = (
            mine + [my_rest] * len(theirs[len(mine) :]),
            theirs + [their_rest] * len(mine),
        )
        first = [_merged(*pair) for pair in zip(mine, theirs, strict=False)]
        merged = but(merged, *_ARRAY_KEYWORDS)
        merged |= {"items": first, "additionalItems": _merged(my_rest, their_rest)}
    return merged


def _with_patterns_in_subschemas(node: Schema) -> Schema:
    more = [{"pattern": pattern} for pattern in node.get(MORE_PATTERNS, ())]
    return but(node, MORE_PATTERNS) | {"allOf": [*node.get("allOf", ()), *more]} if more else node


def _common_types(mine: list[str], theirs: list[str]) -> list[str]:
    both = [name for name in mine if name in theirs]
    numeric = all({"integer", "number"} & set(names) for names in (mine, theirs))
    return [*both, "integer"] if numeric and not {"integer", "number"} & set(both) else both


def _schema_of(value: dict[str, Any] | list[Any]) -> Schema:
    if isinstance(value, list):
        items = [{"const": inner} for inner in value]
        return {"type": "array", "items": items, "additionalItems": False, "minItems": len(value)}
    listed = {name: {"const": inner} for name, inner in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": listed, **closed}


def _values_of(node: Schema) -> list[Any]:
    if "const" not in node:
        return list(node["enum"])
    return [node["const"]] if node["const"] in node.get("enum", [node["const"]]) else []


def _property(node: Schema, name: str | None) -> Any:
    return node.get("properties", {}).get(name, node.get("additionalProperties", True))


def _only(node: Schema, *keywords: str) -> Schema:
    return {keyword: value for keyword, value in node.items() if keyword in keywords}


def but(node: Schema, *keywords: str) -> Schema:
    return {keyword: value for keyword, value in node.items() if keyword not in keywords}


def either(bodies: list[str | None]) -> str | None:
    return " | ".join(filter(None, bodies)) or None
