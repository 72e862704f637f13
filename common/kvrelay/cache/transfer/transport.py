"""The interface over which a reader copies blocks out of another worker's pool."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc
import torch

from kvrelay.cache.transfer.pull import LeaseEndedError, TransferError
from kvrelay_proto.v1.kv_pb2 import Offer

if TYPE_CHECKING:
    from kvrelay_proto.v1.kv_pb2_grpc import KvSourceAsyncStub

READ_TIMEOUT_SECONDS = 5.0


def error_from(status: grpc.aio.AioRpcError) -> TransferError:
    ended = status.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.ABORTED)
    return (LeaseEndedError if ended else TransferError)(str(status.details()))


@dataclass(frozen=True)
class Source:
    """The worker that granted a lease, and the slice (head shard) of its pool being read."""

    address: str
    stub: "KvSourceAsyncStub"
    lease_id: str
    offer: Offer
    slice: int = 0


class Transport(ABC):
    """The defaults suit a transport that needs no set-up and has only one lane."""

    name: str

    def expose(self, slices: Sequence[torch.Tensor], offer: Offer) -> None:  # noqa: B027
        """Lets peers read the pool's slices, and adds to `offer` what they need for that."""

    def register(self, slot: torch.Tensor) -> None:  # noqa: B027
        """Prepares memory that reads will write to."""

    def unregister(self, slot: torch.Tensor) -> None:  # noqa: B027
        """Undoes `register`, so that the memory can be freed."""

    def reaches(self, offer: Offer) -> bool:
        return True

    def connect(self, source: Source) -> None:  # noqa: B027
        """Begins to connect, since reads will follow. It never blocks."""

    @abstractmethod
    async def read(self, source: Source, blocks: Sequence[int], into: torch.Tensor) -> None:
        """Copies each block into a row of `into`, or raises TransferError within the timeout.

        Once this has returned or raised, nothing more is written to `into`. Do not cancel it.
        """

    def lane(self, address: str) -> str:
        """The lane of the latest read from that address."""
        return self.name

    def forget(self, address: str) -> None:  # noqa: B027
        """Closes the connection to the peer at that address."""
