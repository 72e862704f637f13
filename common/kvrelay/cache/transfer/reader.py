"""The pulling side of a transfer: follows a lease, and has the ranks fetch what it announces."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc

from kvrelay.cache.shares import Placement, covers
from kvrelay.cache.specs import blocks_for
from kvrelay.cache.transfer.fetcher import IDLE_PEER_PERIODS, Fetcher
from kvrelay.cache.transfer.layout import (
    complete_slices,
    convertible_layout,
    describe_share,
    first_sent,
    shares_from,
)
from kvrelay.cache.transfer.pull import (
    ChecksumError,
    LeaseEndedError,
    OnPulled,
    Pull,
    Transfer,
    TransferError,
)
from kvrelay.cache.transfer.transport import error_from
from kvrelay.cache.transfer.worker_pool import Lent, WorkerPool
from kvrelay.cache.writer import Writer
from kvrelay.runtime import protocol
from kvrelay.runtime.fingerprint import differences
from kvrelay.runtime.keepalive import LEASE_PERIODS, PERIOD_SECONDS
from kvrelay.runtime.rpc import LastingChannel, connection_error
from kvrelay.runtime.tasks import spawn
from kvrelay.runtime.tls import ClusterTls
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_proto.v1 import kv_pb2 as pb
from kvrelay_proto.v1.kv_pb2_grpc import KvSourceStub
from kvrelay_proto.v1.ranks_pb2 import Lender
from kvrelay_proto.v1.worker_pb2 import SourceStatus

log = logging.getLogger(__name__)

LEASE_MS = range(100, 60_001)  # The lease times that a source may offer. They are our timeout too.


class Destination(NamedTuple):
    """Where pulled blocks go, and what their source must be."""

    pool: WorkerPool
    writer: Writer
    fingerprint: pb.Fingerprint


class _Connection:
    def __init__(self, address: str, tls: ClusterTls | None) -> None:
        self.channel = LastingChannel(address, tls)
        self.pulls = 0
        self.idle_periods = 0
        self.lane = ""
        self.bytes_per_second = 0.0
        self._large = 0.0

    def count(self, transfer: Transfer) -> None:
        """The speed is that of the latest large read, since a small one shows only latency."""
        self.lane = transfer.lane
        self._large = max(transfer.size / 2, 0.9 * self._large)
        if transfer.size >= self._large:
            self.bytes_per_second = transfer.bytes_per_second


class _PullStream:
    """One Pull call, renewed in the background until it is released or closed."""

    def __init__(self, peer: _Connection, opening: pb.PullRequest.Open) -> None:
        self._requests = asyncio.Queue[pb.PullRequest]()
        self._requests.put_nowait(pb.PullRequest(open=opening))
        self._channel = peer.channel.get()
        self._call = KvSourceStub(self._channel).Pull(self._send(), wait_for_ready=True)
        self._timeout = LEASE_PERIODS * PERIOD_SECONDS

    async def receive(self) -> pb.PullResponse | None:
        """Returns None once the stream has ended with OK."""
        try:
            async with asyncio.timeout(self._timeout):
                response: Any = await self._call.read()
        except TimeoutError as error:
            silence = f"the source was silent for {self._timeout:g} s"
            raise TransferError(await connection_error(self._channel) or silence) from error
        except grpc.aio.AioRpcError as error:
            # gRPC reports INTERNAL instead of the source's status if we wrote as the stream ended.
            if error.code() is grpc.StatusCode.INTERNAL:
                raise LeaseEndedError("the source ended the lease's stream") from error
            raise error_from(error) from error
        finally:
            if _is_cancelling():
                raise asyncio.CancelledError  # gRPC swallows a cancel that comes as a call ends.
        return response if isinstance(response, pb.PullResponse) else None

    async def receive_offer(self) -> pb.Offer:
        offer = (await self.receive() or pb.PullResponse()).offer
        if offer.lease_ms not in LEASE_MS:
            raise TransferError(f"the source offers a lease of {offer.lease_ms} ms")
        self._timeout = offer.lease_ms / 1000
        return offer

    async def release(self) -> None:
        """Ends the lease. Raises TransferError if the source had ended it already."""
        self._requests.put_nowait(pb.PullRequest(release=pb.PullRequest.Release()))
        while await self.receive() is not None:
            pass

    async def cause_of(self, mismatch: ChecksumError) -> TransferError:
        """A mismatch is expected if the source has ended the lease and reused its blocks."""
        try:
            await self.release()
        except LeaseEndedError as ended:
            return LeaseEndedError(f"{mismatch}, since {ended}")
        return mismatch

    def close(self) -> None:
        self._call.cancel()

    async def _send(self) -> Any:
        while True:
            try:
                async with asyncio.timeout(self._timeout / 4):
                    request = await self._requests.get()
            except TimeoutError:
                request = pb.PullRequest(renew=pb.PullRequest.Renew())
            yield request
            if request.HasField("release"):
                return


@dataclass
class KvReader:
    own: Destination
    fetcher: Fetcher
    """That of this rank."""
    tls: ClusterTls | None = None
    bytes_received: int = 0

    def __post_init__(self) -> None:
        self._peers: dict[str, _Connection] = {}

    def start_pull(self, pull: Pull, done: OnPulled) -> Callable[[], object]:
        """Pulls in the background, then calls `done` with the failure or None.

        Returns a function that cancels the pull, after which there is no callback. Other ranks may
        still write to its blocks, which they keep allocated, so those must be given up.
        """

        async def run() -> None:
            try:
                await self.pull(pull)
            except TransferError as error:
                done(error)
            except Exception as error:  # `done` must be called in any case, or the request hangs.
                log.exception("a pull from %s failed", pull.peer.address)
                done(TransferError(error))
            else:
                done(None)

        return spawn(run())

    async def pull(self, pull: Pull, into: Destination | None = None) -> None:
        """Copies the KV, by default into our pool. If this raises, none of it may be used."""
        pool, writer, fingerprint = into or self.own
        address, length = pull.peer.address, pull.positions.stop
        if address not in self._peers:
            self._peers[address] = _Connection(address, self.tls)
        peer = self._peers[address]
        opening = pb.PullRequest.Open(
            lease_id=pull.lease_id,
            fingerprint=self.own.fingerprint,
            start=pull.positions.start,
            protocol=protocol.OURS,
            groups=pool.described.groups,
            shares=map(describe_share, pool.holders),
        )

        def report(read: Transfer) -> None:
            self.bytes_received += read.size
            peer.count(read)
            pull.report(read)

        stream, began = _PullStream(peer, opening), time.perf_counter()
        peer.pulls += 1
        try:
            offer = await stream.receive_offer()
            if (offer.boot_id, offer.generation) != (pull.peer.boot_id, pull.peer.generation):
                raise TransferError("the source is not the worker that was paired at its address")
            if differing := differences(fingerprint, offer.fingerprint):
                raise TransferError(f"the two workers differ in {differing}")
            lent = _lent(pull, offer, pool)
            for index, share in enumerate(lent.shares):
                if any(share.common_size(pool.ranks[0].share, g) for g in range(len(pull.blocks))):
                    self.fetcher.connect(lent.lender, index, lent.slices[index])
            size = lent.layout.block_size
            stored = [first_sent(spec, pull.positions, size) for spec in pool.groups]
            stored += [0] * bool(pool.state_floats)
            while (least := min(stored)) < length:
                if (response := await stream.receive()) is None:
                    raise TransferError(f"the source stopped after {least} of {length} tokens")
                if response.HasField("range"):
                    _check_range(pool, ready := response.range, stored, length, lent.layout, offer)
                    if (to := _placement(pull, pool, ready)).blocks:
                        await pool.receive(lent, ready, to, writer, report)
                    stored[ready.group] = ready.end
            await stream.release()
            pull.timed(time.perf_counter() - began)
        except ChecksumError as mismatch:
            raise await stream.cause_of(mismatch) from None
        finally:
            stream.close()
            peer.pulls -= 1
            peer.idle_periods = 0

    def sources(self) -> list[SourceStatus]:
        return [
            SourceStatus(address=address, lane=of.lane, bytes_per_second=of.bytes_per_second)
            for address, of in self._peers.items()
            if of.lane
        ]

    def tick(self) -> None:
        for address, peer in list(self._peers.items()):
            peer.idle_periods += not peer.pulls
            if peer.idle_periods > IDLE_PEER_PERIODS and not peer.pulls:
                del self._peers[address]  # Its channel closes with it.
        self.fetcher.tick()


def _lent(pull: Pull, offer: pb.Offer, pool: WorkerPool) -> Lent:
    layout = convertible_layout(offer.layout, pool.layout, pool.described.groups)
    if pull.same_blocks and layout.block_size != pool.layout.block_size:
        raise TransferError(f"the source's blocks have {layout.block_size} tokens")
    complete_slices(offer, pool.whole)
    shares = shares_from([each.share for each in offer.slices], pool.whole)
    if not all(covers(shares, ours) for ours in pool.holders):
        raise TransferError("the source's slices do not hold each head of each layer once")
    lender = Lender(address=pull.peer.address, lease_id=pull.lease_id, layout=offer.layout)
    readers = list(pool.holders) if offer.heeds_shares else [pool.whole]
    return Lent(lender, layout, offer.slices, shares, readers)


def _placement(pull: Pull, pool: WorkerPool, ready: pb.Range) -> Placement:
    ours, size = pull.blocks[ready.group], pool.layout.block_size
    if pool.whole.is_state(ready.group):
        return Placement(ready.group, ours)
    # Earlier positions are in blocks that we have not allocated, or that other requests share.
    needed = first_sent(pool.groups[ready.group], pull.positions, size)
    positions = range(max(needed, pull.positions.start), pull.positions.stop)
    return Placement(ready.group, ours, positions).of_tokens(range(ready.start, ready.end), size)


def _check_range(
    pool: WorkerPool,
    ready: pb.Range,
    by_group: Sequence[int],
    length: int,
    layout: KvLayout,
    offer: pb.Offer,
) -> None:
    if ready.group >= len(by_group):
        raise TransferError(f"the source announced group {ready.group} of {len(by_group)}")
    stored, tokens, size = by_group[ready.group], ready.end - ready.start, layout.block_size
    if ready.group == len(pool.groups):
        whole, count = ready.end == length, layout.state_blocks(pool.state_floats)
    else:
        whole, count = ready.end == length or not tokens % size, blocks_for(tokens, size)
    if not (stored == ready.start < ready.end <= length and whole and len(ready.blocks) == count):
        raise TransferError(
            f"after {stored} of {length} tokens, the source announced "
            f"{ready.start}..{ready.end} in {len(ready.blocks)} blocks of {size}"
        )
    if (last := max(ready.blocks)) >= (total := offer.blocks_total):
        raise TransferError(f"the source announced block {last} of a pool of {total}")


def _is_cancelling() -> bool:
    """A function of its own, since a frame that names its task forms a cycle with its traceback."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())
