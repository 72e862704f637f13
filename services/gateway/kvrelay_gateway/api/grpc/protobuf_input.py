"""Parses callers' protobuf messages, after counting their parts to bound the memory.

Two bytes on the wire can become a message of a hundred bytes.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from kvrelay_gateway.errors import at_most, invalid
from kvrelay_gateway.inputs.json_input import MAX_VALUES

MAX_PARTS = 100_000  # Fields and entries, at any depth. A packed list of numbers is one.
MAX_ENTRIES = 20_000  # Of one field, in the whole request. It is twice the longest list allowed.

M = TypeVar("M", bound=Message)

_LEADING_FIELDS = 64
_MAX_LEADING_BYTES = 64 << 10
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_CONTINUING = bytes(range(128, 256))
_TEXTS = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


def read_message(message_type: type[M], data: bytes | bytearray) -> M:
    try:
        if len(data) > 2 * MAX_ENTRIES:
            _check_parts(message_type, data)
        return message_type.FromString(bytes(data))
    except (DecodeError, IndexError):
        complaint = "is not its message type, or has text that is not UTF-8"
        raise invalid("the request", complaint) from None


def read_leading(message_type: type[M], data: bytes | bytearray, *names: str) -> M:
    """Reads only the named leading text fields, from a message that may be large or malformed."""
    numbers = {message_type.DESCRIPTOR.fields_by_name[name].number: name for name in names}
    message = message_type()
    for number, start, end in _leading_fields(data):
        if number in numbers and end - start <= _MAX_LEADING_BYTES:
            setattr(message, numbers[number], data[start:end].decode(errors="replace"))
    return message


def has_field(message_type: type[Message], data: bytes | bytearray, name: str) -> bool:
    """Whether an unparsed message has this text or message among its first fields."""
    wanted = message_type.DESCRIPTOR.fields_by_name[name].number
    return any(number == wanted for number, _, _ in _leading_fields(data))


def _leading_fields(data: bytes | bytearray) -> Iterator[tuple[int, int, int]]:
    with contextlib.suppress(DecodeError, IndexError):
        yield from itertools.islice(_fields(data, 0, len(data)), _LEADING_FIELDS)


def _check_parts(message_type: type[Message], data: bytes | bytearray) -> None:
    parts, values, pending = 0, 0, [(message_type.DESCRIPTOR, 0, len(data))]
    entries = Counter[object]()
    while pending:
        descriptor, *span = pending.pop()
        for number, start, end in _fields(data, *span):
            if (parts := parts + 1) > MAX_PARTS:
                complaint = f"has more fields and entries than the limit of {MAX_PARTS}"
                raise invalid("the request", complaint)
            if field := descriptor.fields_by_number.get(number):
                entries[field] += 1
                if entries[field] > MAX_ENTRIES:
                    raise invalid(field.name, f"has more entries than the limit of {MAX_ENTRIES}")
                if field.message_type:
                    pending.append((field.message_type, start, end))
                elif field.type not in _TEXTS:
                    values += len(data[start:end].translate(None, _CONTINUING))
    at_most("the request", values, MAX_VALUES, "the most numbers", of="has lists of length")


def _fields(data: bytes | bytearray, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yields each field's number, start and end. A scalar field yields three zeros."""
    while at < end:
        tag, at = _varint(data, at)
        if tag & 7 == _DELIMITED:
            size, start = _varint(data, at)
            if (at := start + size) > end:
                raise DecodeError
            yield tag >> 3, start, at
        else:
            at = _varint(data, at)[1] if tag & 7 == _VARINT else at + _FIXED_SIZES.get(tag & 7, 0)
            yield 0, 0, 0


def _varint(data: bytes | bytearray, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    if (value := data[at]) < 128:
        return value, at + 1
    value = 0
    for index in range(10):
        value |= (data[at + index] & 127) << 7 * index
        if data[at + index] < 128:
            return value, at + index + 1
    raise DecodeError
