"""The interface over which a reader copies blocks out of another worker's pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import grpc
import torch

from kvrelay.transfer.errors import LeaseEndedError, TransferError
from kvrelay_proto.v1.kv_pb2 import Offer

if TYPE_CHECKING:
    from kvrelay_proto.v1.kv_pb2_grpc import KvSourceAsyncStub

READ_TIMEOUT_SECONDS = 5.0


def error_from(status: grpc.aio.AioRpcError) -> TransferError:
    ended = status.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.ABORTED)
    return (LeaseEndedError if ended else TransferError)(str(status.details()))


@dataclass(frozen=True)
class Source:
    """The far end of one lease, and the slice of its pool that is being read."""

    address: str
    stub: "KvSourceAsyncStub"
    lease_id: str
    offer: Offer
    slice: int = 0


class Transport(Protocol):
    name: str

    def expose(self, slices: Sequence[torch.Tensor], offer: Offer) -> None:
        """Lets peers read the pool's slices, and writes into `offer` how."""

    def register(self, slot: torch.Tensor) -> None:
        """Prepares memory that reads will land in."""

    def unregister(self, slot: torch.Tensor) -> None:
        """Undoes `register`, so that the memory can be freed."""

    def reaches(self, offer: Offer) -> bool: ...

    def connect(self, source: Source) -> None:
        """A hint that reads will follow. Never blocks."""

    async def read(self, source: Source, blocks: Sequence[int], into: torch.Tensor) -> None:
        """Copies each block into a row of `into`, or raises TransferError within the timeout.

        Once this has returned or raised, nothing more lands in `into`. Do not cancel it.
        """

    def lane(self, address: str) -> str:
        """How the latest read from there travelled."""

    def forget(self, address: str) -> None:
        """Drops whatever is kept for the peer there."""
