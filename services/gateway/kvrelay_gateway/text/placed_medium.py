from typing import NamedTuple

from kvrelay_proto.v1.worker_pb2 import Medium


class PlacedMedium(NamedTuple):
    """An image or a video that has its place in a prompt."""

    field: str
    """The name of its part, for errors."""
    file: bytes
    """A serialized MediaFile."""
    described: Medium
