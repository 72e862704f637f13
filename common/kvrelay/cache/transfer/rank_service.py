"""The RankPool gRPC service, by which the leader uses another rank's part of the pool."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
import torch

from kvrelay.cache.shares import Cut, Share
from kvrelay.cache.transfer.fetcher import Report, describe_placement, placement_from
from kvrelay.cache.transfer.grpc_transport import read_request
from kvrelay.cache.transfer.layout import describe_share, share_from
from kvrelay.cache.transfer.pull import ChecksumError, LeaseEndedError, Transfer, TransferError
from kvrelay.cache.transfer.rank_pool import LocalRankPool, Piece, RankPool, cut_from, stream_blocks
from kvrelay.cache.writer import Writer
from kvrelay.runtime.network import join_address
from kvrelay.runtime.rpc import CHANNEL_OPTIONS, Context, grpc_server, quiet_on_hangup
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_proto.v1 import ranks_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import ReadRequest
from kvrelay_proto.v1.kv_pb2_grpc import (
    KvSourceStub,
    add_KvSourceServicer_to_server,
)
from kvrelay_proto.v1.ranks_pb2_grpc import RankPoolStub, add_RankPoolServicer_to_server

_ERRORS = {kind.__name__: kind for kind in (ChecksumError, LeaseEndedError)}


@dataclass
class RankPoolService:
    pool: LocalRankPool
    layout: KvLayout
    lease_id: str

    async def start(self, host: str) -> grpc.aio.Server:
        """Listens on a free port, and puts its address in the pool's offer."""
        no_limit = {"grpc.max_receive_message_length": -1}  # A Write has at least one whole block.
        server, port = grpc_server(host, 0, "--dist-address", options=no_limit)
        service: Any = self
        add_RankPoolServicer_to_server(service, server)
        add_KvSourceServicer_to_server(service, server)
        await server.start()
        self.pool.offer.address = join_address(host, port)
        return server

    async def Checksums(self, request: pb.ChecksumsRequest, context: Context) -> Any:
        await self._admit(request.lease_id, context)
        parts = [(each.blocks[:], cut_from(each, self.pool.share)) for each in request.parts]
        return pb.ChecksumsResponse(checksums=await asyncio.to_thread(self.pool.checksums, parts))

    @quiet_on_hangup
    async def Read(self, request: ReadRequest, context: Context) -> None:
        await self._admit(request.lease_id, context)
        cut = cut_from(request, self.pool.share)
        await stream_blocks(self.pool, request.blocks[:], cut, self.layout, context)

    async def Pull(self, requests: object, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "only a worker's first rank has leases")

    async def Write(self, request: pb.WriteRequest, context: Context) -> Any:
        await self._admit(request.lease_id, context)
        pieces = [
            Piece(
                share_from(each.share, self.pool.whole), placement_from(each.to), _tensor(each.data)
            )
            for each in request.pieces
        ]
        await asyncio.to_thread(self.pool.write, pieces)
        return pb.WriteResponse()

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> Any:
        await self._admit(request.lease_id, context)
        response, transfers = pb.FetchResponse(), list[Transfer]()
        try:
            await self.pool.fetch(request, Writer(), transfers.append)
        except TransferError as error:
            response.error_kind, response.error = type(error).__name__, str(error)
        now = time.time_ns()
        for _, transport, lane, size, began, ended in transfers:
            ago = {"began_ns_ago": max(now - began, 0), "ended_ns_ago": max(now - ended, 0)}
            response.reads.add(transport=transport, lane=lane, bytes=size, **ago)
        return response

    async def _admit(self, lease_id: str, context: Context) -> None:
        if not secrets.compare_digest(lease_id.encode(), self.lease_id.encode()):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "only its own worker may call")


class RemoteRankPool(RankPool):
    """A call has no deadline: the rank's own reads do, and a lost rank ends the worker."""

    def __init__(
        self, offer: pb.RankOffer, whole: Share, lease_id: str, lost: Callable[[str], NoReturn]
    ) -> None:
        """`lost` ends the worker, and is given the reason."""
        self.offer, self.share = offer, share_from(offer.slice.share, whole)
        self._lease_id, self._lost = lease_id, lost
        channel = grpc.insecure_channel(offer.address, CHANNEL_OPTIONS)
        self._stub, self._source = RankPoolStub(channel), KvSourceStub(channel)

    def checksums(self, parts: Sequence[tuple[Sequence[int], Cut]]) -> Sequence[int]:
        wanted = [read_request("", *part) for part in parts]
        request = pb.ChecksumsRequest(lease_id=self._lease_id, parts=wanted)
        with self._or_end():
            return list(self._stub.Checksums(request).checksums)

    def read(self, blocks: Sequence[int], cut: Cut) -> torch.Tensor:
        with self._or_end():
            pieces = self._source.Read(read_request(self._lease_id, blocks, cut))
            return _tensor(b"".join(each.data for each in pieces))

    def write(self, pieces: Sequence[Piece]) -> None:
        request = pb.WriteRequest(lease_id=self._lease_id)
        for share, to, data in pieces:
            where = {"share": describe_share(share), "to": describe_placement(to)}
            request.pieces.add(data=data.numpy().tobytes(), **where)
        with self._or_end():
            self._stub.Write(request)

    async def fetch(self, job: pb.FetchRequest, writer: Writer, report: Report) -> None:
        job.lease_id, loop = self._lease_id, asyncio.get_running_loop()
        call, ended = self._stub.Fetch.future(job), asyncio.Event()

        def on_done(_: object) -> None:
            loop.call_soon_threadsafe(ended.set)

        call.add_done_callback(on_done)

        async def answer() -> pb.FetchResponse:
            await ended.wait()
            with self._or_end():
                return call.result()

        response, now = await writer.hold(job.to.blocks, answer()), time.time_ns()
        for read in response.reads:
            times = now - read.began_ns_ago, now - read.ended_ns_ago
            report(Transfer(job.lender.address, read.transport, read.lane, read.bytes, *times))
        if response.error_kind:
            raise _ERRORS.get(response.error_kind, TransferError)(response.error)

    @contextmanager
    def _or_end(self) -> Iterator[None]:
        """Unless the rank itself gave the error, it may still be writing to the call's blocks."""
        try:
            yield
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNKNOWN:  # As gRPC reports a handler's exception.
                raise TransferError(f"a rank failed: {error.details()}") from error
            self._lost(f"a call to it failed: {error.details()}")


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
