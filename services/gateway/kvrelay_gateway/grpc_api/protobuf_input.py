"""Parses callers' protobuf messages, after a count of their parts that allocates nothing for each.

Two bytes on the wire can become a message of a hundred bytes.
"""

import asyncio
from collections import Counter

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from kvrelay_gateway.errors import at_most, invalid
from kvrelay_gateway.json_input import MAX_VALUES

MAX_PARTS = 100_000  # Fields and entries, at any depth. A packed list of numbers is one.
MAX_ENTRIES = 20_000  # Of one field, in the whole request. It is twice the longest list allowed.

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_CONTINUING = bytes(range(128, 256))
_TEXTS = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


async def read_message(message_type: type[Message], data: bytes) -> Message:
    try:
        if len(data) > 2 * MAX_ENTRIES:
            await asyncio.to_thread(_check_parts, message_type, data)
        return message_type.FromString(data)
    except (DecodeError, IndexError):
        complaint = "is not its message type, or has text that is not UTF-8"
        raise invalid("the request", complaint) from None


def _check_parts(message_type: type[Message], data: bytes) -> None:
    parts, values, pending = 0, 0, [(message_type.DESCRIPTOR, 0, len(data))]
    entries = Counter[object]()
    while pending:
        descriptor, at, end = pending.pop()
        while at < end:
            if (parts := parts + 1) > MAX_PARTS:
                complaint = f"has more fields and entries than the limit of {MAX_PARTS}"
                raise invalid("the request", complaint)
            tag, at = _varint(data, at)
            if tag & 7 == _VARINT:
                _, at = _varint(data, at)
            elif tag & 7 == _DELIMITED:
                size, start = _varint(data, at)
                if (at := start + size) > end:
                    raise DecodeError
                field = descriptor.fields_by_number.get(tag >> 3)
                entries[field] += 1
                if field and entries[field] > MAX_ENTRIES:
                    raise invalid(field.name, f"has more entries than the limit of {MAX_ENTRIES}")
                if field and field.message_type:
                    pending.append((field.message_type, start, at))
                elif field and field.type not in _TEXTS:
                    values += len(data[start:at].translate(None, _CONTINUING))
            else:
                at += _FIXED_SIZES.get(tag & 7, 0)
    at_most("the request", values, MAX_VALUES, "the most numbers", of="has lists of length")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    if (value := data[at]) < 128:
        return value, at + 1
    value = 0
    for index in range(10):
        value |= (data[at + index] & 127) << 7 * index
        if data[at + index] < 128:
            return value, at + index + 1
    raise DecodeError
