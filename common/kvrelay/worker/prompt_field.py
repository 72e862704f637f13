"""Reads a Start's prompt without a Python call for each token, and what its cache keys cover."""

from array import array
from typing import Any

from kvrelay_proto.v1.worker_pb2 import PART_PREFIX, Sampling, Start


def prompt_of(start: Start) -> "array[int]":
    """A list would take ten times the memory."""
    return array("I", _in_place(start).tobytes())


def highest_token_of(start: Start) -> int:
    return int(_in_place(start).max(initial=0))


def prefix_start_of(start: Start) -> Start:
    """A Start of PART_PREFIX that gives the same keys, once it is given the same prompt."""
    return Start(
        part=PART_PREFIX,
        resumed=True,  # It joins no queue, so a full one must not refuse it.
        choices=[Start.Choice()],
        sampling=Sampling(max_tokens=start.sampling.max_tokens),
        cache_salt=start.cache_salt,
        adapter=start.adapter if start.HasField("adapter") else None,
        media=start.media,
        encoder_numerics_id=start.encoder_numerics_id,
    )


def _in_place(start: Start) -> Any:
    """Protobuf's own NumPy view of the field."""
    return start.prompt.__array__()
