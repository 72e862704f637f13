"""Reads blocks as a gRPC byte stream, for machines without UCX."""

from collections.abc import Sequence

import grpc
import torch

from kvrelay.transfer.errors import TransferError
from kvrelay.transfer.transport import READ_TIMEOUT_SECONDS, Source, error_from
from kvrelay_proto.v1.kv_pb2 import Offer, ReadRequest


class GrpcTransport:
    """Every source serves `Read` over the channel that the lease uses, so there is no set-up."""

    name = "grpc"

    def expose(self, slices: Sequence[torch.Tensor], offer: Offer) -> None:
        pass

    def register(self, slot: torch.Tensor) -> None:
        pass

    def unregister(self, slot: torch.Tensor) -> None:
        pass

    def reaches(self, offer: Offer) -> bool:
        return True

    def connect(self, source: Source) -> None:
        pass

    async def read(self, source: Source, blocks: Sequence[int], into: torch.Tensor) -> None:
        request = ReadRequest(lease_id=source.lease_id, blocks=blocks, slice=source.slice)
        landing = into if into.is_cpu else torch.empty_like(into, device="cpu")
        rest = landing.numpy().reshape(-1).data
        try:
            async for piece in source.stub.Read(request, timeout=READ_TIMEOUT_SECONDS):
                data = piece.data
                if len(data) > len(rest):
                    raise TransferError("the source sent more bytes than were asked for")
                rest[: len(data)] = data
                rest = rest[len(data) :]
        except grpc.aio.AioRpcError as error:
            raise error_from(error) from error
        if landing is not into:
            into.copy_(landing)

    def lane(self, address: str) -> str:
        return "grpc"

    def forget(self, address: str) -> None:
        pass
