"""The interface over which a reader copies blocks out of another worker's pool."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc
import torch

from kvrelay.cache.shares import Cut
from kvrelay.cache.transfer.pull import LeaseEndedError, TransferError
from kvrelay_proto.v1.kv_pb2 import Slice

if TYPE_CHECKING:
    from kvrelay_proto.v1.kv_pb2_grpc import KvSourceAsyncStub

READ_TIMEOUT_SECONDS = 5.0


def error_from(status: grpc.aio.AioRpcError) -> TransferError:
    ended = status.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.ABORTED)
    return (LeaseEndedError if ended else TransferError)(str(status.details()))


@dataclass(frozen=True)
class Source:
    """One slice of the pool of the worker that granted a lease, and what is read of its blocks."""

    address: str
    stub: "KvSourceAsyncStub"
    lease_id: str
    index: int
    slice: Slice
    cut: Cut


class Transport(ABC):
    """The defaults suit a transport that needs no set-up and has only one lane."""

    name: str

    def expose(self, memory: torch.Tensor) -> Slice:
        """Lets peers read a rank's blocks, and returns what they need for that."""
        return Slice()

    def register(self, slot: torch.Tensor) -> None:  # noqa: B027
        """Prepares memory that reads will write to."""

    def unregister(self, slot: torch.Tensor) -> None:  # noqa: B027
        """Undoes `register`, so that the memory can be freed."""

    def reaches(self, offered: Slice) -> bool:
        return True

    def connect(self, source: Source) -> None:  # noqa: B027
        """Begins to connect, since reads will follow. It never blocks."""

    @abstractmethod
    async def read(self, source: Source, blocks: Sequence[int], into: torch.Tensor) -> None:
        """Copies each block's cut into a row of `into`, or raises TransferError.

        Once this has returned or raised, nothing more is written to `into`. Do not cancel it. It
        may last as long as the peer is frozen, so `Staging` has the deadline.
        """

    def lane(self, source: Source) -> str:
        """The lane of the latest read from there."""
        return self.name

    def forget(self, address: str) -> None:  # noqa: B027
        """Closes the connections to the ranks at that address."""
