"""Parses callers' JSON, after a count of its parts that allocates next to nothing for each."""

import codecs
from itertools import accumulate
from typing import Any

import orjson

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
MAX_STRINGS = 250_000
MAX_VALUES = 1_100_000  # Token ids are the only values that come in such numbers.

_PIECE_BYTES = 64 << 10  # Other threads get the GIL between pieces.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class TooMuchJsonError(ValueError):
    pass


class JsonReader:
    """Counts piece by piece. Its errors' messages follow the name of what is read."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._escape = b""  # A backslash that ended the last piece.
        self._quotes = self._values = self._containers = self._depth = 0

    def feed(self, piece: bytes) -> None:
        self.data += piece
        marks = (self._escape + piece).replace(b"\\\\", b"")
        self._escape = b"\\" * marks.endswith(b"\\")
        marks = marks.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
        in_string = self._quotes % 2
        self._quotes += marks.count(b'"')
        _at_most(self._quotes // 2, MAX_STRINGS, "strings")
        marks = b"".join(marks.split(b'"')[in_string::2])
        self._values += marks.count(b",")
        _at_most(self._values, MAX_VALUES, "values")
        changes = marks.translate(_DEPTH_CHANGES, b",")
        self._containers += (opened := changes.count(1))
        _at_most(self._containers, MAX_CONTAINERS, "arrays and objects")
        steps = memoryview(changes[: 2 * opened + MAX_DEPTH]).cast("b")  # More cannot be JSON.
        _at_most(max(accumulate(steps, initial=self._depth)), MAX_DEPTH, "levels of nesting")
        self._depth += 2 * opened - len(changes)

    def parse(self) -> dict[str, Any]:
        start = len(codecs.BOM_UTF8) * self.data.startswith(codecs.BOM_UTF8)
        try:
            parsed = orjson.loads(memoryview(self.data)[start:])
        except orjson.JSONDecodeError as error:
            raise ValueError(f"is not JSON in UTF-8: {error}") from None
        if not isinstance(parsed, dict):
            raise ValueError("is not a JSON object")
        return parsed


def read_json_object(data: bytes | bytearray) -> dict[str, Any]:
    reader = JsonReader()
    for at in range(0, len(data), _PIECE_BYTES):
        reader.feed(bytes(data[at : at + _PIECE_BYTES]))
    return reader.parse()


def _at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooMuchJsonError(f"has at least {count} {what}, above the limit of {limit}")
