"""What a role asks the KV reader to fetch, and what the reader reports back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvrelay_proto.v1.worker_pb2 import Peer


class TransferError(Exception):
    """The KV did not arrive, or cannot be trusted."""


class LeaseEndedError(TransferError):
    """The source has ended the lease, and may have reused its blocks."""


class ChecksumError(TransferError):
    """The bytes that arrived are not those that the source announced."""


OnPulled = Callable[[TransferError | None], None]


class Transfer(NamedTuple):
    """One read from another worker's pool."""

    source: str
    transport: str
    lane: str
    size: int
    start_ns: int
    end_ns: int

    @property
    def bytes_per_second(self) -> int:
        return round(1e9 * self.size / max(self.end_ns - self.start_ns, 1))


class Pull(NamedTuple):
    peer: Peer
    lease_id: str
    blocks: Sequence[Sequence[int]]
    """Each cache group's block table in our pool, and last the blocks for any recurrent state."""
    positions: range
    """They end where the lease does. Each group gets only those that it still attends to."""
    report: Callable[[Transfer], None] = lambda transfer: None
    timed: Callable[[float], None] = lambda seconds: None
    """Is told how long all of it took, if it succeeds."""
    same_blocks: bool = False
    """It fails unless the source's blocks have our size, so that a window's first comes whole."""
