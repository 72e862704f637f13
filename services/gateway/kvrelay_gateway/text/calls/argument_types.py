"""Gives an argument that was written as bare text the type that its tool's schema says."""

import ast
import contextlib
import json
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import orjson
from referencing import Registry, Resource

from kvrelay_gateway.text.calls.formats import PYTHON_CONSTANTS
from kvrelay_gateway.text.calls.json_values import json_value
from kvrelay_gateway.text.schema_tree import Schema, look_up, types_of

ANY_TYPE = frozenset([*types_of({}), "integer"])
MOST_NODES_READ = 200  # For one argument, on the event loop. Beyond that it may have any type.
MOST_VALUES = 200  # Of one enum.
MOST_PYTHON_CHARACTERS = 1 << 16

_FIRST_CHARACTERS = {
    "null": "nN",
    "boolean": "tTfF",
    "integer": "-0123456789",
    "number": "-0123456789",
    "array": "[",
    "object": "{",
}
_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}

Types = frozenset[str]


class ArgumentType(NamedTuple):
    types: Types
    strings: Collection[str] = ()
    """Those that its schema lists. They stay strings even if they spell another of the types."""

    @classmethod
    def of(cls, parameters: Schema, key: str) -> "ArgumentType":
        finder = _Finder(parameters)
        return cls(finder.types(parameters, key) or ANY_TYPE, finder.strings)

    def is_string(self, first_character: str) -> bool:
        """Whether every text that begins so is a string."""
        others = (_FIRST_CHARACTERS.get(name, "") for name in self.types)
        return "string" in self.types and not any(first_character in each for each in others)

    def as_json(self, text: str) -> str:
        """The text stays a string unless it spells another of the types, or no string may be."""
        bare, may_be_string = text.strip(), "string" in self.types
        bare = PYTHON_CONSTANTS.get(bare, bare)
        if not may_be_string and json_value(bare) is NotImplemented:
            bare = bare.lower() if bare.lower() in PYTHON_CONSTANTS.values() else _from_python(bare)
        kind = TYPE_NAMES.get(type(json_value(bare)), "string")
        is_other = kind != "string" and (kind in self.types or not may_be_string)
        return bare if is_other and text not in self.strings else orjson.dumps(text).decode()


STRING, NOT_STRING = ArgumentType(frozenset(["string"])), ArgumentType(ANY_TYPE - {"string"})


def _from_python(text: str) -> str:
    failures = (ValueError, TypeError, SyntaxError, OverflowError, MemoryError, RecursionError)
    with contextlib.suppress(*failures), warnings.catch_warnings(action="ignore"):
        if len(text) <= MOST_PYTHON_CHARACTERS:
            return json.dumps(ast.literal_eval(text))
    return text


class _Finder:
    def __init__(self, root: Schema) -> None:
        self._resolver = Registry[Any]().resolver_with_root(Resource.opaque(root))
        self._nodes = 0
        self.strings: set[str] = set()

    def types(self, node: Any, key: str | None = None) -> Types:
        """Of the node's values or, given a key, of that property in them."""
        self._nodes += 1
        if not isinstance(node, dict) or self._nodes > MOST_NODES_READ:
            return frozenset() if node is False else ANY_TYPE
        found = self._own_types(node) if key is None else self.types(_property(node, key))
        for inner in [*_list(node, "allOf")[:MOST_NODES_READ], *self._target(node)]:
            found &= self.types(inner, key)
        for alternatives in filter(None, (_list(node, "anyOf"), _list(node, "oneOf"))):
            if len(alternatives) > MOST_NODES_READ:
                continue
            listing = [each for each in alternatives if key and _lists(each, key)]
            found &= frozenset().union(*(self.types(e, key) for e in listing or alternatives))
        return found

    def _target(self, node: Schema) -> list[Any]:
        found = "$ref" in node and look_up(node["$ref"], self._resolver)
        return [found.contents] if found else []

    def _own_types(self, node: Schema) -> Types:
        named = (_ALIASES.get(n.lower(), n.lower()) for n in types_of(node) if isinstance(n, str))
        found = set(named)
        found |= {"integer"} if "number" in found else set()
        found |= {"null"} if node.get("nullable") is True else set()
        if values := ([node["const"]] if "const" in node else _list(node, "enum"))[:MOST_VALUES]:
            found &= {TYPE_NAMES[type(value)] for value in values}
            self.strings.update(value for value in values if isinstance(value, str))
        return frozenset(found)


def _lists(node: Any, key: str) -> bool:
    listed = node.get("properties") if isinstance(node, dict) else None
    return isinstance(listed, dict) and key in listed


def _property(node: Schema, key: str) -> Any:
    if _lists(node, key):
        return node["properties"][key]
    if isinstance(keyed := node.get("patternProperties"), dict):  # Callers' regexes are not run.
        return {"anyOf": [*keyed.values(), node.get("additionalProperties", False)]}
    return node.get("additionalProperties") or True


def _list(node: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []
