"""One rank's side of a transfer: reads its parts of some blocks, verifies them and stores them."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from kvrelay.cache.shard import Shard
from kvrelay.cache.shares import Cut, Part, Placement, Share, part_of
from kvrelay.cache.transfer.grpc_transport import GrpcTransport
from kvrelay.cache.transfer.layout import describe_span, layout_from, share_from, span_from
from kvrelay.cache.transfer.pull import ChecksumError, Transfer, TransferError
from kvrelay.cache.transfer.staging import Allowance, Staging
from kvrelay.cache.transfer.transport import Source, Transport
from kvrelay.cache.writer import Writer
from kvrelay.runtime.rpc import LastingChannel
from kvrelay.runtime.tls import ClusterTls
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_proto.v1 import ranks_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Slice
from kvrelay_proto.v1.kv_pb2_grpc import KvSourceStub

IDLE_PEER_PERIODS = 1200  # Ten minutes, after which a peer's connections are dropped.

Report = Callable[[Transfer], None]


def describe_placement(to: Placement) -> pb.Placement:
    positions = describe_span(to.positions)
    return pb.Placement(group=to.group, blocks=to.blocks, positions=positions, origin=to.origin)


def placement_from(given: pb.Placement) -> Placement:
    return Placement(given.group, list(given.blocks), span_from(given.positions), given.origin)


class _Peer:
    def __init__(self, lender: pb.Lender, tls: ClusterTls | None) -> None:
        self.channel = LastingChannel(lender.address, None if lender.same_worker else tls)
        self.slots = Allowance()
        self.idle_periods = 0


class Fetcher:
    def __init__(
        self,
        transport: Transport,
        pool: KvCache,
        tls: ClusterTls | None = None,
        required_lanes: Sequence[str] = (),
    ) -> None:
        self._transport, self._tls, self._required_lanes = transport, tls, required_lanes
        self._staging = Staging(transport, pool)
        self._peers: dict[str, _Peer] = {}

    def connect(self, lender: pb.Lender, index: int, offered: Slice) -> None:
        """Begins to connect, since reads will follow."""
        transport, source = self._source(lender, index, offered, Cut(range(0), range(0)))
        transport.connect(source)

    async def fetch(
        self, job: pb.FetchRequest, into: Shard, whole: Share, writer: Writer, report: Report
    ) -> None:
        """`whole` is the share of a rank that would hold everything."""
        layout, reader = layout_from(job.lender.layout), share_from(job.reader, whole)
        to, our_size = placement_from(job.to), into.cache.layout.block_size
        for each in job.parts:
            held = share_from(each.slice.share, whole)
            part = part_of(held, reader, to.group, layout.layer_floats)
            assert part
            theirs, cut = job.blocks[part.blocks], layout.with_size(*map(len, part.cut))
            at_once = max(self._staging.slot_bytes // cut.block_bytes, 1)
            for first in range(0, len(theirs), at_once):
                some = slice(first, first + at_once)
                transport, source = self._source(job.lender, each.index, each.slice, part.cut)
                slots, began = self._peers[source.address].slots, time.time_ns()
                async with self._staging.read(
                    transport, source, cut, theirs[some], slots, part.share.heads.start
                ) as staged:
                    lane, size = transport.lane(source), staged.memory.nbytes
                    if not job.lender.same_worker:
                        times = began, time.time_ns()
                        report(Transfer(source.address, transport.name, lane, size, *times))
                        self._check_lane(lane)
                    arrived, own = _batch(part, staged, first, to, our_size)
                    store = partial(_store_if_intact, into, arrived, own, each.checksums[some])
                    await writer.write(own.blocks, store)

    def tick(self) -> None:
        for address, peer in list(self._peers.items()):
            peer.idle_periods += 1
            if peer.idle_periods > IDLE_PEER_PERIODS:
                del self._peers[address]  # Its channel closes with it.
                self._transport.forget(address)

    def _source(
        self, lender: pb.Lender, index: int, offered: Slice, cut: Cut
    ) -> tuple[Transport, Source]:
        if lender.address not in self._peers:
            self._peers[lender.address] = _Peer(lender, self._tls)
        peer = self._peers[lender.address]
        peer.idle_periods = 0
        transport = self._transport if self._transport.reaches(offered) else GrpcTransport()
        stub = KvSourceStub(peer.channel.get())
        return transport, Source(lender.address, stub, lender.lease_id, index, offered, cut)

    def _check_lane(self, lane: str) -> None:
        if self._required_lanes and lane not in self._required_lanes:
            required = ",".join(self._required_lanes)
            raise TransferError(f"it came over {lane}, but --require-lane is {required}")


def _batch(
    part: Part, staged: KvCache, first: int, to: Placement, our_size: int
) -> tuple[Shard, Placement]:
    """`staged` has the part's blocks from index `first` on. Says what they are, and where to."""
    end, share, layout = first + staged.block_count, part.share, staged.layout
    if share.is_state(to.group):
        floats = share.floats[first * layout.share_floats : end * layout.share_floats]
        return Shard(share._replace(floats=floats), staged), to
    tokens = range(first * layout.block_size, end * layout.block_size)
    return Shard(share, staged), to.of_tokens(tokens, our_size)


def _store_if_intact(into: Shard, arrived: Shard, to: Placement, checksums: list[int]) -> None:
    if arrived.cache.checksums(range(arrived.cache.block_count)) != checksums:
        raise ChecksumError("a block does not match its checksum")
    into.store(arrived, to)
