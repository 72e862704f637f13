"""Reads blocks as a gRPC byte stream, for machines without UCX."""

from collections.abc import Sequence

import grpc
import torch

from kvrelay.cache.shares import Cut
from kvrelay.cache.transfer.layout import describe_span
from kvrelay.cache.transfer.pull import TransferError
from kvrelay.cache.transfer.transport import READ_TIMEOUT_SECONDS, Source, Transport, error_from
from kvrelay_proto.v1.kv_pb2 import ReadRequest


def read_request(lease_id: str, blocks: Sequence[int], cut: Cut, index: int = 0) -> ReadRequest:
    layers, heads = map(describe_span, cut)
    return ReadRequest(lease_id=lease_id, blocks=blocks, slice=index, layers=layers, heads=heads)


class GrpcTransport(Transport):
    """Every source serves `Read` over the channel that the lease uses, so there is no set-up."""

    name = "grpc"

    async def read(self, source: Source, blocks: Sequence[int], into: torch.Tensor) -> None:
        request = read_request(source.lease_id, blocks, source.cut, source.index)
        on_host = into if into.is_cpu else torch.empty_like(into, device="cpu")
        rest = on_host.numpy().reshape(-1).data
        try:
            async for piece in source.stub.Read(request, timeout=READ_TIMEOUT_SECONDS):
                data = piece.data
                if len(data) > len(rest):
                    raise TransferError("the source sent more bytes than were asked for")
                rest[: len(data)] = data
                rest = rest[len(data) :]
        except grpc.aio.AioRpcError as error:
            raise error_from(error) from error
        if on_host is not into:
            into.copy_(on_host)
