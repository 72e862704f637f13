"""Parses callers' JSON, after counting its parts to bound the memory."""

import codecs
import re
from itertools import accumulate
from typing import Any

import orjson

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
MAX_STRINGS = 250_000
MAX_VALUES = 1_100_000  # Token ids are the only values that come in such numbers.

_PIECE_BYTES = 64 << 10  # Other threads get the GIL between pieces.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_ESCAPED_QUOTE_OR_BACKSLASH = re.compile(rb'\\[\\"]')
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class TooMuchJsonError(ValueError):
    pass


def read_json_object(data: bytes | bytearray) -> dict[str, Any]:
    """An error's message is written to follow the name of what was being read."""
    _check_parts(data)
    start = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    try:
        parsed = orjson.loads(memoryview(data)[start:])
    except orjson.JSONDecodeError as error:
        raise ValueError(f"is not JSON in UTF-8: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError("is not a JSON object")
    return parsed


def _check_parts(data: bytes | bytearray) -> None:
    if len(data) < MAX_STRINGS and data.count(b"{") + data.count(b"[") <= MAX_DEPTH:
        return  # As for most calls' arguments, of which a chat has hundreds.
    escape = b""  # A backslash that ended the previous piece.
    quotes = values = containers = depth = 0
    for at in range(0, len(data), _PIECE_BYTES):
        marks = _ESCAPED_QUOTE_OR_BACKSLASH.sub(b"", escape + data[at : at + _PIECE_BYTES])
        escape = b"\\" * marks.endswith(b"\\")
        marks = marks.translate(None, _NOT_STRUCTURE)
        in_string = quotes % 2
        quotes += marks.count(b'"')
        _at_most(quotes // 2, MAX_STRINGS, "strings")
        marks = b"".join(marks.split(b'"')[in_string::2])
        values += marks.count(b",")
        _at_most(values, MAX_VALUES, "values")
        changes = marks.translate(_DEPTH_CHANGES, b",")
        containers += (opened := changes.count(1))
        _at_most(containers, MAX_CONTAINERS, "arrays and objects")
        steps = memoryview(changes[: 2 * opened + MAX_DEPTH]).cast("b")  # More cannot be JSON.
        _at_most(max(accumulate(steps, initial=depth)), MAX_DEPTH, "levels of nesting")
        depth += 2 * opened - len(changes)


def _at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooMuchJsonError(f"has at least {count} {what}, above the limit of {limit}")
