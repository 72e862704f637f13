"""Parses callers' JSON, after counting its parts to bound the memory."""

import codecs
import gc
import re
from typing import Any

import orjson
from pydantic_core import from_json

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
MAX_STRINGS = 250_000
MAX_VALUES = 1_100_000  # Token ids are the only values that come in such numbers.

_PIECE_BYTES = 64 << 10  # Other threads get the GIL between pieces.
_QUICK_BYTES = 1 << 20  # A body that is smaller takes under a millisecond in one piece.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{,'))
_ESCAPED_QUOTE_OR_BACKSLASH = re.compile(rb'\\[\\"]')
_PARSER_DEPTH = 1024  # orjson's own limit.
_LEAST_ROUNDED = 2**63  # orjson reads an integer of over 64 bits as a float.


class TooMuchJsonError(ValueError):
    pass


def read_json_object(data: bytes | bytearray) -> dict[str, Any]:
    """An error's message is written to follow the name of what was being read."""
    _check_parts(data)
    start = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    try:
        parsed = orjson.loads(memoryview(data)[start:])
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            _at_most(_PARSER_DEPTH, MAX_DEPTH, "levels of nesting")
        raise ValueError(f"is not JSON in UTF-8: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError("is not a JSON object")
    floats = _check_depth_and_find_floats(parsed)
    if max(map(abs, floats), default=0) >= _LEAST_ROUNDED:
        parsed = dict(from_json(data[start:]))  # Slower, but it keeps every digit.
    return parsed


def _check_parts(data: bytes | bytearray) -> None:
    # A quick upper bound, which counts marks inside strings too, against the smallest limit.
    if len(data) < _QUICK_BYTES and len(data.translate(None, _NOT_STRUCTURE)) <= MAX_CONTAINERS:
        return
    escape = b""  # A backslash that ended the previous piece.
    quotes = values = containers = 0
    for at in range(0, len(data), _PIECE_BYTES):
        marks = _ESCAPED_QUOTE_OR_BACKSLASH.sub(b"", escape + data[at : at + _PIECE_BYTES])
        escape = b"\\" * marks.endswith(b"\\")
        marks = marks.translate(None, _NOT_STRUCTURE)
        in_string = quotes % 2
        quotes += marks.count(b'"')
        _at_most(quotes // 2, MAX_STRINGS, "strings")
        marks = b"".join(marks.split(b'"')[in_string::2])
        values += (commas := marks.count(b","))
        _at_most(values, MAX_VALUES, "values")
        containers += len(marks) - commas
        _at_most(containers, MAX_CONTAINERS, "arrays and objects")


def _check_depth_and_find_floats(parsed: object) -> list[float]:
    """One walk does both. The limit protects the code that recurses into the value."""
    level, floats = [parsed], list[float]()
    for _ in range(MAX_DEPTH):
        if not (level := gc.get_referents(*level)):  # The members of its lists and dicts.
            break
        if float in set(map(type, level)):
            floats += [each for each in level if type(each) is float]
    if any(isinstance(each, list | dict) for each in level):
        _at_most(MAX_DEPTH + 1, MAX_DEPTH, "levels of nesting")
    return floats


def _at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooMuchJsonError(f"has at least {count} {what}, above the limit of {limit}")
