"""Prepares callers' JSON schemas for llguidance, and says where one cannot be enforced."""

import bisect
import functools
import json
import reprlib
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from referencing import Registry, Resource, Specification
from referencing.jsonschema import DRAFT202012, specification_with

from kvrelay_gateway.text import numbers
from kvrelay_gateway.text.lark import (
    FormatError,
    check_limit,
    complaint_about,
    derivable,
    unenforceable,
)
from kvrelay_gateway.text.regexes import (
    MAX_REGEX_CHARACTERS,
    certain_length,
    check_regex,
    from_ecmascript,
)
from kvrelay_gateway.text.schema_tree import (
    DEFINITIONS,
    LISTS,
    MAPS,
    SINGLES,
    Schema,
    items_of,
    look_up,
    mapped,
    nodes_in,
    target_of,
    targets_in,
    transformed,
    types_of,
)

MAX_SUBSCHEMAS = 50_000
MAX_REFERENCE_DEPTH = 10_000
MAX_PROPERTIES = 5000  # Of one object. Compiling takes time quadratic in their number.
MAX_COUNT = 10_000_000  # No answer has as many characters, items or properties.

# With free spacing a small model can write blanks until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_PROPERTY_COUNTS = ("minProperties", "maxProperties")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", *_PROPERTY_COUNTS)
# The keywords that llguidance enforces, and what their values must be.
_ENFORCED: dict[str, Any] = {
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "enum", "required"), list),
    **dict.fromkeys(("additionalProperties", "additionalItems", "items", "const", "type"), object),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys((*numbers.BOUNDS, "multipleOf"), int | float),
    **dict.fromkeys(_COUNTS, int),
}
_NOT_ENFORCED = {
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("contains", "minContains", "maxContains", "uniqueItems", "unevaluatedItems"),
    *("propertyNames", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_ASKING_NOTHING = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
# Whether these can be enforced depends on their values, and on the keywords around them.
_FRAGILE = ("multipleOf", "pattern", "patternProperties", "$ref")
_LAST_TO_BLAME = ("patternProperties", "minProperties", "maxProperties", "oneOf")
# Without these, the subschemas that they lead to would go unchecked.
_NEVER_TO_BLAME = {*MAPS, *LISTS, *SINGLES, "$ref"} - set(_LAST_TO_BLAME)


class _Use(NamedTuple):
    """A keyword in one node of a prepared schema."""

    node: Schema
    keyword: str
    path: str
    """The properties that lead to the node."""


def enforceable(schema: Schema, *, strict: bool = True) -> Schema:
    """The same schema, with Rust's regexes, no annotations, and every reference to its `$defs`.

    Unless it is strict, what cannot be enforced is left out.
    """
    own = own if isinstance(own := schema.get("x-guidance"), dict) else {}
    for value in own.values():
        check_regex(value if isinstance(value, str) else "")
    options = _SPACING | own | ({} if strict else {"lenient": True})
    rewriter = _Rewriter(lenient=options.get("lenient") is True)
    prepared = rewriter.rewrite(schema)
    prepared["x-guidance"] = options
    _check_references(prepared, rewriter.uses)
    for node, keyword, _ in () if rewriter.lenient or own.get("coerce_one_of") else rewriter.uses:
        if keyword == "oneOf" and targets_in(node):
            # Only beside a type does llguidance follow references to see that they do not overlap.
            node["type"] = types_of(node)
    if not (reason := _complaint(prepared)):
        return _tidied(prepared)
    if rewriter.lenient and "Unsatisfiable" not in reason:
        combined = [use for use in rewriter.uses if use.path and len(use.node) > 1]
        candidates = [use for use in rewriter.uses if use.keyword != "$ref"] + combined
        for keywords in (*zip(_FRAGILE), _FRAGILE):  # A $ref is fragile only beside other keywords.
            uses = [use for use in candidates if use.keyword in keywords]
            if uses and not _complaint(looser := _without(prepared, uses)):
                return _tidied(looser)
    raise _blame(prepared, rewriter.uses, reason)


def as_arguments(parameters: Schema | None) -> Schema:
    """A function takes no arguments but those that it lists, unless its schema says more."""
    given = parameters or {"properties": {}}
    listed, required = given.get("properties"), given.get("required", [])
    says_more = given.keys() & {"allOf", "anyOf", "oneOf", "$ref", "minProperties"}
    lists_all = isinstance(listed, dict) and isinstance(required, list) and not says_more
    closed = lists_all and set(map(str, required)) <= set(listed or ())
    return {"type": "object", **({"additionalProperties": False} if closed else {}), **given}


def width_of(schema: Schema) -> int:
    """An upper bound on the alternatives that the parser must track at any one position."""
    members = alternatives = 1
    for node, _ in nodes_in(schema):
        members += _length(node, "properties") + _length(node, "patternProperties")
        alternatives += _length(node, "anyOf") + _length(node, "oneOf")
        if isinstance(values := node.get("enum"), list):
            alternatives += sum(isinstance(value, dict | list) for value in values)
    return members * alternatives  # Each alternative may get a copy of the properties beside it.


def certain_length_of(schema: Schema) -> int:
    """Estimates the longest run of values and characters that a prepared schema forces."""
    targets: dict[str, int] = {}

    def length(node: Any) -> int:
        if not isinstance(node, dict):
            return 1
        required = set(node.get("required", ()))
        needed, others = [1, certain_length(node.get("pattern", ""))], [0]

        def add(inner: Any, keyword: str, name: str) -> None:
            if keyword != "$defs":
                is_needed = name in required or keyword in ("allOf", "prefixItems")
                (needed if is_needed else others).append(length(inner))

        mapped(node, add)
        if "$ref" in node:
            if (name := target_of(node)) not in targets:
                targets[name] = 1  # A reference back to it comes after a choice.
                targets[name] = length(schema["$defs"][name])
            needed.append(targets[name])
        return sum(needed) + max(others) * int(node.get("minItems") or 1)

    try:
        return length(schema)
    except RecursionError:
        return MAX_COUNT


class _Rewriter:
    def __init__(self, lenient: bool) -> None:
        self.lenient = lenient
        self.uses: list[_Use] = []
        self._nodes = 0
        self._names: dict[int, str] = {}
        self._pending = deque[tuple[str, Any, str]]()

    def rewrite(self, schema: Schema) -> Schema:
        dialect = {"$schema": schema["$schema"]} if isinstance(schema.get("$schema"), str) else {}
        self._draft = specification_with(dialect.get("$schema", ""), default=DRAFT202012)
        # An empty registry fetches nothing, so references reach only the schema itself.
        resource = self._draft.create_resource(schema)
        try:  # Crawled now, or each lookup of an anchor would do it anew.
            registry = Registry[Any]().with_resource("", resource).crawl()
        except (AttributeError, TypeError, ValueError):  # JSON pointers work in a malformed one.
            self._draft = Specification.OPAQUE
            registry = Registry[Any]().with_resource("", Resource.opaque(schema)).crawl()
        root: Schema = self._node(schema, registry.resolver(), "")
        definitions = {}
        while self._pending:
            name, target, path = self._pending.popleft()
            definitions[name] = self._node(target.contents, target.resolver, path, entered=True)
        root.update(dialect | ({"$defs": definitions} if definitions else {}))
        return root

    def _node(self, given: Any, resolver: Any, path: str, entered: bool = False) -> Any:
        if not isinstance(given, dict):
            if not (isinstance(given, bool) or self.lenient):
                raise _refusal(path, f"{reprlib.repr(given)} for a schema")
            return given is not False
        self._nodes += 1
        check_limit(self._nodes, MAX_SUBSCHEMAS, "subschemas", of="has parts numbering at least")
        for keyword, verb in (
            ("required", "requires as many as"),
            ("properties", "has properties numbering"),
        ):
            count = _length(given, keyword)
            check_limit(count, MAX_PROPERTIES, "in one object", of=verb)
        if not entered and isinstance(given.get("$id", given.get("id")), str):
            try:
                resolver = resolver.in_subresource(self._draft.create_resource(given))
            except ValueError:
                raise _refusal(path, "an $id that is not a URI") from None
        if self.lenient and "propertyNames" in given:
            given = _with_names_listed(given, resolver)

        def rewrite_inner(inner: Any, keyword: str, name: str) -> Any:
            step = f".{name}" if keyword == "properties" else "[]" * ("tems" in keyword)
            return self._node(inner, resolver, (path + step)[-200:])

        kept = {key: value for key, value in given.items() if self._keeps(key, value)}
        for keyword in _COUNTS:
            if isinstance(count := kept.get(keyword, 0), int) and count > MAX_COUNT:
                if keyword.startswith("min") and not self.lenient:
                    raise _refusal(path, f"a {keyword} of {count}, above the limit of {MAX_COUNT}")
                del kept[keyword]
        node = mapped(kept, rewrite_inner)
        node.update(dict.fromkeys(node.keys() & _NOT_ENFORCED, True))  # llguidance refuses them.
        for keyword in ("const", "enum"):
            if lost := numbers.rounded_in(node.get(keyword)):
                if not self.lenient:
                    why = "digits may have been lost: write it as an integer"
                    raise _refusal(path, f"the number {lost!r}, whose {why}")
                del node[keyword]
        self._translate_patterns(node)
        if self.lenient and not _can_count_properties(node):
            node = {key: value for key, value in node.items() if key not in _PROPERTY_COUNTS}
        if "$ref" in node:
            self._refer(node, resolver, path)
        self.uses += [_Use(node, keyword, path) for keyword in node]
        return node

    def _keeps(self, keyword: str, value: Any) -> bool:
        if keyword in _NOT_ENFORCED:
            return not self.lenient and (keyword, value) not in _ASKING_NOTHING
        if keyword == "format" and isinstance(value, str):
            return _is_enforced(value[:100])
        return keyword in _ENFORCED and (not self.lenient or _is_well_formed(keyword, value))

    def _translate_patterns(self, node: Schema) -> None:
        if self.lenient:
            _drop_long_patterns(node)
        if isinstance(pattern := node.get("pattern"), str):
            node["pattern"] = from_ecmascript(pattern, loosen=self.lenient)
            if self.lenient and _complaint({"type": "string", "pattern": node["pattern"]}):
                del node["pattern"]
        if isinstance(keyed := node.get("patternProperties"), dict):
            node["patternProperties"] = {
                from_ecmascript(key, loosen=self.lenient): inner for key, inner in keyed.items()
            }

    def _refer(self, node: Schema, resolver: Any, path: str) -> None:
        if not (target := look_up(node["$ref"], resolver)):
            if not self.lenient:
                shown = reprlib.repr(node["$ref"])
                raise _refusal(path, f"the $ref {shown}, which names no part of the schema")
            del node["$ref"]
            return
        if id(target.contents) not in self._names:
            self._names[id(target.contents)] = name = str(len(self._names))
            self._pending.append((name, target, path))
        node["$ref"] = DEFINITIONS + self._names[id(target.contents)]


def _with_names_listed(node: Schema, resolver: Any) -> Schema:
    """Rewrites a simple `propertyNames` in keywords that llguidance enforces."""
    names, values = node["propertyNames"], node.get("additionalProperties", True)
    if isinstance(names, dict) and "$ref" in names:
        names = getattr(look_up(names["$ref"], resolver), "contents", None)
    if not isinstance(names, dict) or node.get("properties") or "patternProperties" in node:
        return node
    closed = node | {"additionalProperties": False}
    if isinstance(listed := [names["const"]] if "const" in names else names.get("enum"), list):
        return closed | {"properties": {name: values for name in listed if isinstance(name, str)}}
    if isinstance(pattern := names.get("pattern"), str):
        return closed | {"patternProperties": {pattern: values}}
    return node


def _drop_long_patterns(node: Schema) -> None:
    if len(node.get("pattern", "")) > MAX_REGEX_CHARACTERS:
        del node["pattern"]
    if any(len(key) > MAX_REGEX_CHARACTERS for key in node.get("patternProperties", ())):
        del node["patternProperties"]
        node.pop("additionalProperties", None)  # It would now apply to the names that matched.


def _can_count_properties(node: Schema) -> bool:
    """Whether llguidance can enforce the counts. If not, it would require unlisted properties."""
    if not node.keys() & _PROPERTY_COUNTS:
        return True
    outline = {key: node[key] for key in ("required", *_PROPERTY_COUNTS) if key in node}
    outline["properties"] = dict.fromkeys(node.get("properties", ()), True)
    outline["additionalProperties"] = node.get("additionalProperties") is not False
    return not _complaint(outline)


def _tidied(schema: Schema) -> Schema:
    """Without malformed keywords, which llguidance ignores where they are for another type."""

    def tidy(node: Schema) -> Schema:
        return {k: v for k, v in node.items() if k not in _ENFORCED or _is_well_formed(k, v)}

    tidied: Schema = transformed(schema, tidy)
    return tidied


def _is_well_formed(keyword: str, value: Any) -> bool:
    if keyword == "type":
        return all(name in _TYPES for name in types_of({"type": value}))
    if not isinstance(value, _ENFORCED[keyword]):
        return False
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    return keyword not in _COUNTS or value >= 0


def _check_references(schema: Schema, uses: Collection[_Use]) -> None:
    definitions, depths = schema.get("$defs", {}), dict[str, int]()
    productions: list[tuple[object, list[object]]] = []

    def symbols(nodes: Any) -> list[object]:
        listed = nodes if isinstance(nodes, list) else []
        return [id(node) for node in listed if isinstance(node, dict)]

    for node, depth in nodes_in(schema):
        needed = symbols(node.get("allOf")) + symbols(_needed_inside(node))
        if "$ref" in node:
            depths[target_of(node)] = max(depth, depths.get(target_of(node), 0))
            needed += symbols([definitions[target_of(node)]])
        for keyword in ("anyOf", "oneOf"):
            if _length(node, keyword):
                needed.append(choice := (id(node), keyword))
                productions += [(choice, symbols([inner])) for inner in node[keyword]]
        productions.append((id(node), needed))
    # A chain of references meets each target once, so none is deeper than this.
    because = "the depths of its distinct $refs, added up"
    check_limit(sum(depths.values()), MAX_REFERENCE_DEPTH, because, of="may nest to a depth of")
    finite = derivable(productions)
    for node, keyword, path in uses:
        if keyword == "$ref" and any(
            s not in finite for s in symbols([definitions[target_of(node)]])
        ):
            raise _refusal(path, "a $ref that leads back to itself, so that no value could end")


def _needed_inside(node: Schema) -> list[Any]:
    """The schemas of what every value of the node contains."""
    listed, required = node.get("properties", {}), node.get("required")
    if types_of(node) == ["object"] and isinstance(listed, dict) and isinstance(required, list):
        unlisted = None if "patternProperties" in node else node.get("additionalProperties")
        return [listed.get(str(name), unlisted) for name in required]
    if types_of(node) == ["array"] and isinstance(least := node.get("minItems"), int):
        first, rest = items_of(node)
        return [*first, rest][:least]
    return []


def _blame(schema: Schema, uses: Collection[_Use], reason: str) -> FormatError:
    """Finds the first keyword with which llguidance refuses the schema, by bisection."""
    if "too large" in reason or "too big" in reason:
        return unenforceable(f"the schema is too large once its parts are combined ({reason})")
    suspects = [use for use in uses if use.keyword not in _NEVER_TO_BLAME]
    suspects.sort(key=lambda use: use.keyword in _LAST_TO_BLAME)

    @functools.cache
    def complaint(kept: int) -> str:
        return _complaint(_without(schema, suspects[kept:]))

    kept = bisect.bisect(range(len(suspects)), False, key=lambda kept: bool(complaint(kept)))
    if not kept:
        return unenforceable(reason)
    _, keyword, path = suspects[kept - 1]
    if keyword in _NOT_ENFORCED:
        return _refusal(path, f"{keyword}, which no grammar here can check")
    if keyword == "oneOf":
        return _refusal(path, "a oneOf whose alternatives may overlap: use anyOf")
    if complaint(kept).startswith("Unable to determine"):  # The rest is llguidance's own regex.
        return _refusal(path, "a pattern or format that is too complex to combine with its lengths")
    return _refusal(path, f"a problem with its {keyword}: {complaint(kept)}")


def _without(schema: Schema, uses: Collection[_Use]) -> Schema:
    dropped = {(id(use.node), use.keyword) for use in uses}

    def drop(node: Schema) -> Schema:
        rest = {key: value for key, value in node.items() if (id(node), key) not in dropped}
        if (id(node), "patternProperties") in dropped:
            rest.pop("additionalProperties", None)
        return {"anyOf": node["oneOf"]} | rest if (id(node), "oneOf") in dropped else rest

    looser: Schema = transformed(schema, drop)
    return looser


def _refusal(path: str, what: str) -> FormatError:
    subject = f"the property {path.removeprefix('.')!r}" if "." in path else "the schema"
    return unenforceable(f"{subject} has {what}")


def _complaint(schema: Schema) -> str:
    return complaint_about(numbers.as_json_rule(schema))


def _length(node: Schema, keyword: str) -> int:
    return len(value) if isinstance(value := node.get(keyword), dict | list) else 0


@functools.lru_cache(256)
def _is_enforced(string_format: str) -> bool:
    return not complaint_about(f"%json {json.dumps({'type': 'string', 'format': string_format})}")
