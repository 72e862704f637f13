"""Reads a long prompt out of its message without a Python call for each token."""

from array import array
from typing import Any

from kvrelay_proto.v1.worker_pb2 import Start


def prompt_of(start: Start) -> "array[int]":
    """A list would take ten times the memory."""
    return array("I", _in_place(start).tobytes())


def highest_token_of(start: Start) -> int:
    return int(_in_place(start).max(initial=0))


def _in_place(start: Start) -> Any:
    """Protobuf's own NumPy view of the field."""
    return start.prompt.__array__()
