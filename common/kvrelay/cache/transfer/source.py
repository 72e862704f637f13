"""The sending side of a transfer: the KvSource service, which serves the blocks under a lease."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import grpc

from kvrelay.cache.leases import Lease, Leases
from kvrelay.cache.shares import Share
from kvrelay.cache.specs import blocks_for
from kvrelay.cache.transfer.layout import first_sent, shares_from
from kvrelay.cache.transfer.pull import TransferError
from kvrelay.cache.transfer.rank_pool import cut_from, stream_blocks
from kvrelay.cache.transfer.worker_pool import WorkerPool
from kvrelay.runtime import protocol
from kvrelay.runtime.fingerprint import differences
from kvrelay.runtime.keepalive import LEASE_PERIODS, PERIOD_SECONDS
from kvrelay.runtime.rpc import Context, quiet_on_hangup
from kvrelay.runtime.tasks import first_of
from kvrelay_proto.v1 import kv_pb2 as pb


@dataclass
class KvSource:
    pool: WorkerPool
    leases: Leases
    fingerprint: pb.Fingerprint
    boot_id: str

    def __post_init__(self) -> None:
        offer = self.offer = pb.Offer(
            layout=self.pool.described,
            lease_ms=int(1000 * LEASE_PERIODS * PERIOD_SECONDS),
            boot_id=self.boot_id,
            fingerprint=self.fingerprint,
            blocks_total=self.pool.block_count,
            slices=[rank.offer.slice for rank in self.pool.holders.values()],
            heeds_shares=True,
        )
        if len(offer.slices) == 1 and offer.slices[0].HasField("ucx"):
            offer.ucx.CopyFrom(offer.slices[0].ucx)
            offer.slices[0].ClearField("ucx")

    @quiet_on_hangup
    async def Pull(self, requests: AsyncIterator[pb.PullRequest], context: Context) -> None:
        opening = (await anext(requests, pb.PullRequest())).open
        if reason := protocol.conflict(opening.protocol, "the reader", "the source"):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)
        if differing := differences(self.fingerprint, opening.fingerprint):
            message = f"the two workers differ in {differing}"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
        if list(opening.groups) != list(self.offer.layout.groups):
            message = (
                "the two workers differ in their cache groups, as by version or --speculate mtp"
            )
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
        try:
            readers = shares_from(opening.shares, self.pool.whole) or (self.pool.whole,)
        except TransferError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        lease = self.leases.get(opening.lease_id)
        if lease is None or lease.on_change:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the lease has ended or has a reader")

        changed = asyncio.Event()
        lease.on_change = changed.set
        delivered = False

        async def listen() -> None:
            nonlocal delivered
            async for request in requests:
                if request.HasField("release"):
                    delivered = self.leases.end(lease, delivered=lease.ready == lease.length)
                    return
                self.leases.renew(lease)
                changed.set()

        try:
            self.leases.renew(lease)
            await first_of(
                listen(), self._announce(lease, opening.start, readers, changed, context)
            )
        finally:
            self.leases.end(lease)
        if not delivered:
            await context.abort(grpc.StatusCode.ABORTED, "the lease ended before it was released")

    @quiet_on_hangup
    async def Read(self, request: pb.ReadRequest, context: Context) -> None:
        lease = self.leases.get(request.lease_id)
        leased = {block for table in lease.blocks for block in table} if lease else set()
        if not 0 < len(request.blocks) <= len(leased) or not set(request.blocks) <= leased:
            await context.abort(grpc.StatusCode.NOT_FOUND, "those blocks are not under that lease")
        if request.slice >= len(holders := list(self.pool.holders.values())):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the pool has no such slice")
        try:
            cut = cut_from(request, (rank := holders[request.slice]).share)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        await stream_blocks(rank, request.blocks[:], cut, self.pool.layout, context)

    async def _announce(
        self,
        lease: Lease,
        first: int,
        readers: Sequence[Share],
        changed: asyncio.Event,
        context: Context,
    ) -> None:
        """Writes a response for each change and each renewal, until the lease ends."""
        await context.write(pb.PullResponse(offer=self.offer))
        wanted, size = range(first, lease.length), self.pool.layout.block_size
        announced = [first_sent(spec, wanted, size) for spec in self.pool.groups]
        state = lease.blocks[len(announced) :]
        while self.leases.get(lease.id):
            changed.clear()
            ranges = []
            for group, start in enumerate(announced):
                if start < (end := lease.ready):
                    blocks = lease.blocks[group][start // size : blocks_for(end, size)]
                    ranges.append(pb.Range(start=start, end=end, blocks=blocks, group=group))
                    announced[group] = end
            if state and lease.ready == lease.length:
                ranges.append(pb.Range(end=lease.length, blocks=state[0], group=len(announced)))
                state = ()
            if ranges:
                await self.pool.add_checksums(ranges, readers)
            for response in [pb.PullResponse(range=each) for each in ranges] or [pb.PullResponse()]:
                await context.write(response)
            await changed.wait()
