"""Walks JSON schemas by their keywords, so that a property's name is never taken for one."""

from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]

DEFINITIONS = "#/$defs/"
"""Once a schema is prepared, each of its references is this and a name."""

MAPS = ("properties", "patternProperties", "$defs")
LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
SINGLES = ("additionalProperties", "additionalItems", "items")


def mapped(node: Schema, change: Callable[[Any, str, str], Any]) -> Schema:
    """A copy with each direct subschema changed. `change` also gets its keyword and its name."""
    copy: Schema = {}
    for keyword, value in node.items():
        if keyword in MAPS and isinstance(value, dict):
            copy[keyword] = {name: change(inner, keyword, name) for name, inner in value.items()}
        elif keyword in LISTS and isinstance(value, list):
            copy[keyword] = [change(inner, keyword, "") for inner in value]
        else:
            copy[keyword] = change(value, keyword, "") if keyword in SINGLES else value
    return copy


def transformed(node: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with the node and every schema in it changed, outermost first."""
    if not isinstance(node, dict):
        return node
    return mapped(change(node), lambda inner, *_: transformed(inner, change))


def nodes_in(node: Any, depth: int = 1) -> Iterator[tuple[Schema, int]]:
    """The node and every schema in it, with their depths as JSON. References are not followed."""
    if isinstance(node, dict):
        yield node, depth
        for keyword, value in node.items():
            if keyword in MAPS and isinstance(value, dict):
                value = list(value.values())
            if keyword in MAPS + LISTS and isinstance(value, list):
                for inner in value:
                    yield from nodes_in(inner, depth + 2)
            elif keyword in SINGLES:
                yield from nodes_in(value, depth + 1)


def look_up(reference: Any, resolver: Any) -> Any:
    """What a resolver of the `referencing` library finds for a `$ref`, or None."""
    try:
        return resolver.lookup(reference)
    except Exception:  # Besides its own errors, it raises any kind on a malformed schema.
        return None


def target_of(node: Schema) -> str:
    return str(node["$ref"]).removeprefix(DEFINITIONS)


def targets_in(node: Any) -> list[str]:
    return [target_of(inner) for inner, _ in nodes_in(node) if "$ref" in inner]


def types_of(node: Schema) -> list[str]:
    given = node.get("type", ["null", "boolean", "number", "string", "array", "object"])
    return given if isinstance(given, list) else [given]


def items_of(node: Schema) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest, in any draft's spelling."""
    if isinstance(items := node.get("items", True), list):
        return items, node.get("additionalItems", True)
    first = node.get("prefixItems")
    return first if isinstance(first, list) else [], items
