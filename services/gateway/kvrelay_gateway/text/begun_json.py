"""Adapts a JSON schema and the text of a continued message to each other."""

import json
import re

from kvrelay_gateway.text.schema_tree import Schema, transformed

_BLANKS = " \t\r\n"
_STRING = re.compile(r'("(?:\\.|[^"\\])*+\\?(?:"|\Z))([ \t\r\n]*:)?', re.DOTALL)
_ESCAPE = re.compile(
    r"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    r'|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|["\\/bfnrt])'
)


def normalized(begun: str) -> str:
    """The same JSON, with no escapes that llguidance would not write and no blanks around it."""
    plain = _ESCAPE.sub(lambda escape: _written(json.loads(f'"{escape[0]}"')), begun)
    plain, bare = plain.lstrip(_BLANKS), _STRING.sub('""', plain)
    is_closed = bare.count("{") + bare.count("[") == bare.count("}") + bare.count("]")
    return plain.rstrip(_BLANKS) if is_closed and ("{" in bare or "[" in bare) else plain


def fitted(schema: Schema, begun: str) -> Schema:
    """The prepared schema, with room for the text's blanks, and its properties in that order."""
    names = [string for string, colon in _STRING.findall(begun) if colon]
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys(names))}

    def reorder(node: Schema) -> Schema:
        if not isinstance(listed := node.get("properties"), dict):
            return node
        order = sorted(listed, key=lambda name: ranks.get(f'"{_written(name)}"', len(ranks)))
        return node | {"properties": {name: listed[name] for name in order}}

    runs = re.findall(f"[{_BLANKS}]+", _STRING.sub(r'""\2', begun))
    blanks = rf"[ \t\r\n]{{1,{max(map(len, runs), default=1)}}}"
    spacing = {"whitespace_pattern": blanks, "item_separator": ",", "key_separator": ":"}
    return {**transformed(schema, reorder), "x-guidance": schema["x-guidance"] | spacing}


def _written(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1].replace("\x7f", "\\u007f")
