"""The pulling side of a transfer: follows a lease, verifies what arrives and stores it."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import grpc

from kvrelay.cache.proto import describe_groups
from kvrelay.cache.specs import FULL, CacheSpec, blocks_for
from kvrelay.cache.transfer.embeddings import EmbeddingBlocks
from kvrelay.cache.transfer.grpc_transport import GrpcTransport
from kvrelay.cache.transfer.layout import convertible_layout, first_sent
from kvrelay.cache.transfer.pull import LeaseEndedError, OnPulled, Pull, Transfer, TransferError
from kvrelay.cache.transfer.staging import Allowance, Staging
from kvrelay.cache.transfer.transport import Source, Transport, error_from
from kvrelay.cache.writer import PoolWriter
from kvrelay.runtime import protocol
from kvrelay.runtime.fingerprint import differences
from kvrelay.runtime.keepalive import LEASE_PERIODS, PERIOD_SECONDS
from kvrelay.runtime.rpc import connection_error, grpc_channel
from kvrelay.runtime.tasks import spawn
from kvrelay.runtime.tls import ClusterTls
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.sharded_cache import ShardedKvCache
from kvrelay_proto.v1 import kv_pb2 as pb
from kvrelay_proto.v1.kv_pb2_grpc import KvSourceStub
from kvrelay_proto.v1.worker_pb2 import SourceStatus

log = logging.getLogger(__name__)

IDLE_PEER_PERIODS = 1200  # Ten minutes, after which a peer's connections are dropped.
LEASE_MS = range(100, 60_001)  # The lease times that a source may offer. They are our timeout too.

_Copy = tuple[Sequence[int], Callable[[], None]]
"""Some of our blocks, and a function that writes staged bytes to them."""


class ChecksumError(TransferError):
    """The bytes that arrived are not those that the source announced."""


class Destination(NamedTuple):
    """Where pulled blocks go, and what their source must be."""

    cache: ShardedKvCache | EmbeddingBlocks
    writer: PoolWriter | EmbeddingBlocks
    fingerprint: pb.Fingerprint
    groups: Sequence[CacheSpec] = (FULL,)
    state_floats: int = 0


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
    cache: ShardedKvCache
    groups: Sequence[CacheSpec]
    writer: PoolWriter
    fingerprint: pb.Fingerprint
    transport: Transport
    tls: ClusterTls | None = None
    required_lanes: Sequence[str] = ()
    state_floats: int = 0
    bytes_received: int = 0

    def __post_init__(self) -> None:
        self._staging = Staging(self.transport, self.cache.parts[0])
        self._pool = Destination(
            self.cache, self.writer, self.fingerprint, self.groups, self.state_floats
        )
        self._peers: dict[str, _Connection] = {}

    def start_pull(self, pull: Pull, done: OnPulled) -> Callable[[], object]:
        """Pulls in the background, then calls `done` with the failure or None.

        Returns a function that cancels the pull, after which there is no callback or new write.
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
        into = into or self._pool
        described = describe_groups(into.groups, into.state_floats)
        address, length = pull.peer.address, pull.positions.stop
        if address not in self._peers:
            self._peers[address] = _Connection(address, self.tls)
        peer = self._peers[address]
        opening = pb.PullRequest.Open(
            lease_id=pull.lease_id,
            fingerprint=self.fingerprint,
            start=pull.positions.start,
            protocol=protocol.OURS,
            groups=described,
        )
        stream = _PullStream(peer, opening)
        peer.pulls += 1
        try:
            offer = await stream.receive_offer()
            if (offer.boot_id, offer.generation) != (pull.peer.boot_id, pull.peer.generation):
                raise TransferError("the source is not the worker that was paired at its address")
            if differing := differences(into.fingerprint, offer.fingerprint):
                raise TransferError(f"the two workers differ in {differing}")
            layout = convertible_layout(offer, into.cache.layout, described)
            source = Source(address, peer.stub, pull.lease_id, offer)
            transport = self.transport if self.transport.reaches(offer) else GrpcTransport()
            transport.connect(source)
            stored = [first_sent(spec, pull.positions, layout.block_size) for spec in into.groups]
            stored += [0] * bool(into.state_floats)
            while (least := min(stored)) < length:
                if (response := await stream.receive()) is None:
                    raise TransferError(f"the source stopped after {least} of {length} tokens")
                if response.HasField("range"):
                    _check_range(into, ready := response.range, stored, length, layout, offer)
                    await self._store(pull, into, transport, source, layout, ready)
                    stored[ready.group] = ready.end
            await stream.release()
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
                self.transport.forget(address)

    async def _store(
        self,
        pull: Pull,
        into: Destination,
        transport: Transport,
        source: Source,
        layout: KvLayout,
        ready: pb.Range,
    ) -> None:
        """Reads an announced range through the staging slots, verifies it, and copies it in."""
        peer, count, slices = self._peers[source.address], len(ready.blocks), source.offer.slices
        widest = layout.with_heads(max(each.heads for each in slices))
        at_once = max(self._staging.slot_bytes // widest.block_bytes, 1)
        copy_of = _state_copy if ready.group == len(into.groups) else _kv_copy
        for first, index in itertools.product(range(0, count, at_once), range(len(slices))):
            theirs, began = ready.blocks[first : first + at_once], time.time_ns()
            source = replace(source, slice=index)
            async with self._staging.read(transport, source, layout, theirs, peer.slots) as staged:
                lane, size = transport.lane(source.address), staged.memory.nbytes
                read = Transfer(source.address, transport.name, lane, size, began, time.time_ns())
                self.bytes_received += size
                peer.count(read)
                pull.report(read)
                if self.required_lanes and lane not in self.required_lanes:
                    required = ",".join(self.required_lanes)
                    raise TransferError(f"it came over {lane}, but --require-lane is {required}")
                at = index * count + first
                checksums = ready.checksums[at : at + len(theirs)]
                blocks, copy = copy_of(pull, into, ready, first, staged)
                await into.writer.write(blocks, partial(_if_intact, staged, checksums, copy))


def _kv_copy(pull: Pull, into: Destination, ready: pb.Range, first: int, staged: KvCache) -> _Copy:
    """For the range's blocks from index `first` on, which are in `staged`."""
    ours, our_size = pull.blocks[ready.group], into.cache.layout.block_size
    # Earlier positions are in blocks that we have not allocated, or that other requests share.
    needed = first_sent(into.groups[ready.group], pull.positions, our_size)
    arrived = ready.start + first * staged.layout.block_size
    start = max(needed, pull.positions.start, arrived)
    end = min(arrived + staged.block_count * staged.layout.block_size, ready.end)
    copy = partial(into.cache.fill, ours, range(start, end), staged, start - arrived)
    return ours[start // our_size : blocks_for(end, our_size)], copy


def _state_copy(
    pull: Pull, into: Destination, ready: pb.Range, first: int, staged: KvCache
) -> _Copy:
    assert isinstance(into.cache, ShardedKvCache)
    ours, each = pull.blocks[ready.group], staged.layout.share_floats
    floats = range(into.state_floats)[first * each : (first + staged.block_count) * each]
    return ours, partial(into.cache.fill_state, ours, floats, staged)


def _check_range(
    into: Destination,
    ready: pb.Range,
    by_group: Sequence[int],
    length: int,
    layout: KvLayout,
    offer: pb.Offer,
) -> None:
    if ready.group >= len(by_group):
        raise TransferError(f"the source announced group {ready.group} of {len(by_group)}")
    stored, tokens, size = by_group[ready.group], ready.end - ready.start, layout.block_size
    if ready.group == len(into.groups):
        whole, count = ready.end == length, layout.state_blocks(into.state_floats)
    else:
        whole, count = ready.end == length or not tokens % size, blocks_for(tokens, size)
    if not (stored == ready.start < ready.end <= length and whole and len(ready.blocks) == count):
        raise TransferError(
            f"after {stored} of {length} tokens, the source announced "
            f"{ready.start}..{ready.end} in {len(ready.blocks)} blocks of {size}"
        )
    if (last := max(ready.blocks)) >= (total := offer.blocks_total):
        raise TransferError(f"the source announced block {last} of a pool of {total}")


def _if_intact(staged: KvCache, checksums: list[int], copy: Callable[[], None]) -> None:
    if staged.checksums(range(len(checksums))) != checksums:
        raise ChecksumError("a block does not match its checksum")
    copy()


def _is_cancelling() -> bool:
    """A function of its own, since a frame that names its task forms a cycle with its traceback."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())
