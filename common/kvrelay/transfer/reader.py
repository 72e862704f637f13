"""The pulling side of a transfer: follows a lease, verifies what arrives and stores it."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import grpc

from kvrelay import protocol
from kvrelay.fingerprint import differences
from kvrelay.keepalive import LEASE_PERIODS, PERIOD_SECONDS
from kvrelay.kv.pool import blocks_for
from kvrelay.rpc import connection_error, grpc_channel
from kvrelay.tasks import spawn
from kvrelay.tls import ClusterTls
from kvrelay.transfer.errors import ChecksumError, LeaseEndedError, TransferError
from kvrelay.transfer.grpc_transport import GrpcTransport
from kvrelay.transfer.lanes import Transfer
from kvrelay.transfer.layout import convertible_layout
from kvrelay.transfer.staging import Allowance, Staging
from kvrelay.transfer.transport import Source, Transport, error_from
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.sliced_cache import SlicedCache
from kvrelay_proto.v1 import kv_pb2 as pb
from kvrelay_proto.v1.kv_pb2_grpc import KvSourceStub
from kvrelay_proto.v1.worker_pb2 import Peer, SourceStatus

log = logging.getLogger(__name__)

IDLE_PEER_PERIODS = 1200  # Ten minutes, after which a peer's connections are dropped.
LEASE_MS = range(100, 60_001)  # What a source may ask for: it sets how long a reader waits.

Report = Callable[[Transfer], None]


class _Connection:
    def __init__(self, address: str, tls: ClusterTls | None) -> None:
        self.channel = grpc_channel(address, tls)
        self.stub = KvSourceStub(self.channel)
        self.slots = Allowance()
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
        self._channel = peer.channel
        self._call = peer.stub.Pull(self._send(), wait_for_ready=True)
        self._patience = LEASE_PERIODS * PERIOD_SECONDS

    async def receive(self) -> pb.PullResponse | None:
        """None once the stream has ended with OK."""
        try:
            async with asyncio.timeout(self._patience):
                response: Any = await self._call.read()
        except TimeoutError as error:
            silence = f"the source was silent for {self._patience:g} s"
            raise TransferError(await connection_error(self._channel) or silence) from error
        except grpc.aio.AioRpcError as error:
            # gRPC replaces the source's status with this if one of our writes crossed it.
            if error.code() is grpc.StatusCode.INTERNAL:
                raise LeaseEndedError("the source ended the lease's stream") from error
            raise error_from(error) from error
        finally:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError  # gRPC swallows one that meets a call as it ends.
        return response if isinstance(response, pb.PullResponse) else None

    async def receive_offer(self) -> pb.Offer:
        offer = (await self.receive() or pb.PullResponse()).offer
        if offer.lease_ms not in LEASE_MS:
            raise TransferError(f"the source offers a lease of {offer.lease_ms} ms")
        self._patience = offer.lease_ms / 1000
        return offer

    async def release(self) -> None:
        """Returns only if the lease held until now."""
        self._requests.put_nowait(pb.PullRequest(release=pb.PullRequest.Release()))
        while await self.receive() is not None:
            pass

    async def cause_of(self, mismatch: ChecksumError) -> TransferError:
        """Other bytes are no fault if the source has taken its blocks back, as after a cancel."""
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
                async with asyncio.timeout(self._patience / 4):
                    request = await self._requests.get()
            except TimeoutError:
                request = pb.PullRequest(renew=pb.PullRequest.Renew())
            yield request
            if request.HasField("release"):
                return


class KvReader:
    def __init__(
        self,
        cache: SlicedCache,
        fingerprint: pb.Fingerprint,
        transport: Transport,
        tls: ClusterTls | None = None,
        required_lanes: Sequence[str] = (),
    ) -> None:
        self.bytes_received = 0
        self._tls = tls
        self._required_lanes = required_lanes
        self._cache = cache
        self._fingerprint = fingerprint
        self._transport = transport
        self._staging = Staging(transport, cache.parts[0])
        self._peers: dict[str, _Connection] = {}

    def start_pull(
        self,
        peer: Peer,
        lease_id: str,
        blocks: Sequence[int],
        positions: range,
        done: Callable[[TransferError | None], None],
        report: Report = lambda transfer: None,
    ) -> Callable[[], object]:
        """Pulls in the background, then calls `done` with its failure, if any.

        Returns a function that cancels the pull. After it, nothing is written and nothing called.
        """

        async def run() -> None:
            try:
                await self.pull(peer, lease_id, blocks, positions, report)
            except TransferError as error:
                done(error)
            except Exception as error:  # Whatever it was, the request must not wait for ever.
                log.exception("a pull from %s failed", peer.address)
                done(TransferError(error))
            else:
                done(None)

        return spawn(run())

    async def pull(
        self,
        paired: Peer,
        lease_id: str,
        blocks: Sequence[int],
        positions: range,
        report: Report = lambda transfer: None,
    ) -> None:
        """Writes these positions, which end where the lease does. If it raises, use none."""
        if paired.address not in self._peers:
            self._peers[paired.address] = _Connection(paired.address, self._tls)
        peer = self._peers[paired.address]
        opening = pb.PullRequest.Open(
            lease_id=lease_id,
            fingerprint=self._fingerprint,
            start=positions.start,
            protocol=protocol.OURS,
        )
        stream = _PullStream(peer, opening)
        peer.pulls += 1
        try:
            offer = await stream.receive_offer()
            if (offer.boot_id, offer.generation) != (paired.boot_id, paired.generation):
                raise TransferError("the source is not the worker that was paired at its address")
            if differing := differences(self._fingerprint, offer.fingerprint):
                raise TransferError(f"the two workers differ in {differing}")
            layout = convertible_layout(offer, self._cache.layout)
            source = Source(paired.address, peer.stub, lease_id, offer)
            transport = self._transport if self._transport.reaches(offer) else GrpcTransport()
            transport.connect(source)
            stored, length = positions.start - positions.start % layout.block_size, positions.stop
            while stored < length:
                if (response := await stream.receive()) is None:
                    raise TransferError(f"the source stopped after {stored} of {length} tokens")
                if response.HasField("range"):
                    _check_range(response.range, stored, length, offer)
                    try:
                        await self._store(
                            transport, source, layout, response.range, blocks, positions, report
                        )
                    except ChecksumError as mismatch:
                        raise await stream.cause_of(mismatch) from None
                    stored = response.range.end
            await stream.release()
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
                self._transport.forget(address)

    async def _store(
        self,
        transport: Transport,
        source: Source,
        layout: KvLayout,
        ready: pb.Range,
        ours: Sequence[int],
        wanted: range,
        report: Report,
    ) -> None:
        peer, count, slices = self._peers[source.address], len(ready.blocks), source.offer.slices
        widest = layout.with_heads(max(each.heads for each in slices))
        at_once = max(self._staging.slot_bytes // widest.block_bytes, 1)
        for first, index in itertools.product(range(0, count, at_once), range(len(slices))):
            theirs, began = ready.blocks[first : first + at_once], time.time_ns()
            source = replace(source, slice=index)
            async with self._staging.read(transport, source, layout, theirs, peer.slots) as staged:
                lane, size = transport.lane(source.address), staged.memory.nbytes
                read = Transfer(source.address, transport.name, lane, size, began, time.time_ns())
                self.bytes_received += size
                peer.count(read)
                report(read)
                if self._required_lanes and lane not in self._required_lanes:
                    required = ",".join(self._required_lanes)
                    raise TransferError(f"it came over {lane}, but --require-lane is {required}")
                at = index * count + first
                if staged.checksums(range(len(theirs))) != ready.checksums[at : at + len(theirs)]:
                    raise ChecksumError("a block does not match its checksum")
                start = ready.start + first * layout.block_size
                end = min(start + len(theirs) * layout.block_size, ready.end)
                skip = max(wanted.start - start, 0)  # Others may share the blocks before.
                self._cache.fill(ours, range(start + skip, end), staged, skip)


def _check_range(ready: pb.Range, stored: int, length: int, offer: pb.Offer) -> None:
    tokens, block_size = ready.end - ready.start, offer.layout.block_size
    in_order = stored == ready.start < ready.end <= length
    whole_blocks = ready.end == length or tokens % block_size == 0
    if not (in_order and whole_blocks and len(ready.blocks) == blocks_for(tokens, block_size)):
        raise TransferError(
            f"after {stored} of {length} tokens, the source announced {ready.start}..{ready.end} "
            f"in {len(ready.blocks)} blocks of {block_size}"
        )
    if (last := max(ready.blocks)) >= offer.blocks_total:
        raise TransferError(f"the source announced block {last} of a pool of {offer.blocks_total}")
