"""Parses callers' JSON, after a count of its parts that allocates next to nothing for each."""

import codecs
from itertools import accumulate
from typing import Any

import orjson

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
MAX_STRINGS = 250_000
MAX_VALUES = 1_100_000  # Token ids are the only values that come in such numbers.

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class TooMuchJsonError(ValueError):
    pass


def read_json_object(data: bytes) -> dict[str, Any]:
    """Raises a ValueError whose message follows the name of what was read."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    _at_most(marks.count(b'"') // 2, MAX_STRINGS, "strings")
    marks = b"".join(marks.split(b'"')[::2])
    _at_most(marks.count(b","), MAX_VALUES, "values")
    changes = marks.translate(_DEPTH_CHANGES, b",")
    _at_most(containers := changes.count(1), MAX_CONTAINERS, "arrays and objects")
    depths = accumulate(memoryview(changes[: 2 * containers]).cast("b"))
    _at_most(max(depths, default=0), MAX_DEPTH, "levels of nesting")
    try:
        parsed = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise ValueError(f"is not JSON in UTF-8: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError("is not a JSON object")
    return parsed


def _at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooMuchJsonError(f"has {count} {what}, above the limit of {limit}")
