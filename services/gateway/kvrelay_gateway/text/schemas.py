"""Prepares callers' JSON schemas for llguidance, and refuses those that would cost it too much."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from kvrelay_gateway.errors import at_most

Schema = dict[str, Any]

MAX_REGEX_CHARACTERS = 4096  # A regex can take memory in line with the square of its length.
MAX_REFERENCE_DEPTH = 10_000
MAX_REQUIRED = 5000  # Of one object. They take time in line with the square of their number.

_LARGEST_BOUND = 2**53
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_REGEX_KEYWORDS = ("pattern", "whitespace_pattern", "item_separator", "key_separator")
_ASKING_NOTHING = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
# With free spacing a small model can write blanks until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def enforceable(field: str, schema: Schema) -> Schema:
    depths: dict[str, int] = {}
    for part, depth in _objects_in(schema):
        keyed = part.get("patternProperties")
        for regex in (*map(part.get, _REGEX_KEYWORDS), *(keyed if isinstance(keyed, dict) else ())):
            if isinstance(regex, str):
                check_regex(field, regex)
        if isinstance(required := part.get("required"), list):
            at_most(field, len(required), MAX_REQUIRED, "in one object", of="requires as many as")
        if isinstance(target := part.get("$ref"), str):
            depths[target] = max(depth, depths.get(target, 0))
    # A chain of references meets each target once, so none is deeper than this.
    because = "the depths of its distinct $refs, added up"
    at_most(field, sum(depths.values()), MAX_REFERENCE_DEPTH, because, of="may nest to a depth of")
    own = schema.get("x-guidance")
    return {**_plainer(schema), "x-guidance": _SPACING | (own if isinstance(own, dict) else {})}


def check_regex(field: str, regex: str) -> None:
    at_most(field, len(regex), MAX_REGEX_CHARACTERS, "characters", of="has a regex of length")


def as_arguments(parameters: Schema | None) -> Schema:
    """A function takes no arguments but those that it lists, unless its schema says more."""
    given = parameters or {"properties": {}}
    listed, required = given.get("properties"), given.get("required", [])
    says_more = given.keys() & {"allOf", "anyOf", "oneOf", "$ref", "minProperties"}
    lists_all = isinstance(listed, dict) and isinstance(required, list) and not says_more
    closed = lists_all and set(map(str, required)) <= set(listed or ())
    return {"type": "object", **({"additionalProperties": False} if closed else {}), **given}


def _objects_in(value: Any, depth: int = 1) -> Iterator[tuple[Schema, int]]:
    """All of them, since a reference can make a schema of any."""
    if isinstance(value, dict):
        yield value, depth
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            yield from _objects_in(inner, depth + 1)


def _plainer(value: Any) -> Any:
    """Without what schema generators often write, and llguidance refuses for no gain."""
    if isinstance(value, list):
        return list(map(_plainer, value))
    if not isinstance(value, dict):
        return value
    plain = {}
    for key, inner in value.items():
        is_label = key == "format" and isinstance(inner, str) and not _is_enforced(inner[:100])
        if key in _BOUNDS and isinstance(inner, int | float):
            narrowed = (
                min(inner, _LARGEST_BOUND) if "aximum" in key else max(inner, -_LARGEST_BOUND)
            )
            plain[key] = narrowed
        elif not is_label and (key, inner) not in _ASKING_NOTHING:
            plain[key] = inner if key in ("const", "enum") else _plainer(inner)
    return plain


@functools.lru_cache(256)
def _is_enforced(string_format: str) -> bool:
    schema = json.dumps({"type": "string", "format": string_format})
    return not LLMatcher.validate_grammar(f"start: %json {schema}")
