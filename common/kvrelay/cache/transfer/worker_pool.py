"""A worker's whole pool, of which each rank holds a share, and moves that share itself."""

import asyncio
import itertools
from collections.abc import Awaitable, Sequence
from typing import NamedTuple

from kvrelay.cache.proto import describe_groups
from kvrelay.cache.shares import Cut, Placement, Share, part_of, parts_between
from kvrelay.cache.specs import FULL, CacheSpec
from kvrelay.cache.transfer.fetcher import Report, describe_placement
from kvrelay.cache.transfer.layout import describe_layout, describe_share
from kvrelay.cache.transfer.rank_pool import RankPool
from kvrelay.cache.writer import Writer
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_proto.v1 import kv_pb2
from kvrelay_proto.v1 import ranks_pb2 as pb


class Lent(NamedTuple):
    """Another worker's pool, under a lease."""

    lender: pb.Lender
    layout: KvLayout
    slices: Sequence[kv_pb2.Slice]
    shares: Sequence[Share]
    readers: Sequence[Share]
    """The shares that it makes its checksums for."""


class WorkerPool:
    def __init__(
        self,
        ranks: Sequence[RankPool],
        layout: KvLayout,
        block_count: int,
        groups: Sequence[CacheSpec] = (FULL,),
        state_floats: int = 0,
        *,
        per_node: int = 1,
        lease_id: str = "",
    ) -> None:
        """`layout` is a whole block's. `lease_id` lets the ranks read from each other."""
        self.ranks, self.layout, self.block_count = ranks, layout, block_count
        self.groups, self.state_floats = groups, state_floats
        self.described = describe_layout(layout, describe_groups(groups, state_floats))
        self.whole = Share.whole(layout.heads, layout.layers, len(groups), state_floats)
        self.holders: dict[Share, RankPool] = {}
        """The first rank with each share. Only these send and receive KV beyond the worker."""
        self._upstream: dict[RankPool, RankPool] = {}
        """Each other rank copies from the first on its host, and that from the first of all."""
        on_node: dict[tuple[Share, int], RankPool] = {}
        for index, rank in enumerate(ranks):
            first = self.holders.setdefault(rank.share, rank)
            near = on_node.setdefault((rank.share, index // per_node), rank)
            if rank is not first:
                self._upstream[rank] = first if near is rank else near
        self._lease_id = lease_id

    async def add_checksums(self, ranges: Sequence[kv_pb2.Range], readers: Sequence[Share]) -> None:
        """Each rank computes those of its own blocks, and all at the same time."""
        holders, order = list(self.holders.values()), []
        wanted = [list[tuple[Sequence[int], Cut]]() for _ in holders]
        for each in ranges:
            parts = parts_between(list(self.holders), readers, each.group, self.layout.layer_floats)
            for index, _, part in parts:
                wanted[index].append((blocks := each.blocks[part.blocks], part.cut))
                order.append((each, index, len(blocks)))
        calls = (asyncio.to_thread(r.checksums, w) for r, w in zip(holders, wanted, strict=True))
        checksums = list(map(iter, await asyncio.gather(*calls)))
        for each, index, count in order:
            each.checksums.extend(itertools.islice(checksums[index], count))

    async def receive(
        self, lent: Lent, ready: kv_pb2.Range, to: Placement, writer: Writer, report: Report
    ) -> None:
        """Has every rank store its share of a range. It ends only once none is writing any more."""
        jobs, placement = self._jobs(lent, ready), describe_placement(to)
        tasks: dict[RankPool, Awaitable[None]] = {}

        async def store(rank: RankPool) -> None:
            if upstream := self._upstream.get(rank):
                await tasks[upstream]
                job = await self._copy_job(upstream, to)
            else:
                job = jobs[rank.share]
                job.to.CopyFrom(placement)
            await rank.fetch(job, writer, report)

        for rank in self.ranks:
            if jobs[rank.share].parts:
                tasks[rank] = asyncio.ensure_future(store(rank))
        try:
            await asyncio.gather(*tasks.values(), return_exceptions=True)
            await asyncio.gather(*tasks.values())  # All have ended. This raises the first failure.
        finally:
            tasks.clear()  # A task holds its error, whose traceback holds this frame.

    def _jobs(self, lent: Lent, ready: kv_pb2.Range) -> dict[Share, pb.FetchRequest]:
        jobs = {s: pb.FetchRequest(lender=lent.lender, blocks=ready.blocks) for s in self.holders}
        checksums, floats = iter(ready.checksums), lent.layout.layer_floats
        for index, reader, part in parts_between(lent.shares, lent.readers, ready.group, floats):
            own = list(itertools.islice(checksums, len(ready.blocks[part.blocks])))
            for share in [reader] if reader in jobs else jobs:
                if part_of(lent.shares[index], share, ready.group, floats):
                    jobs[share].parts.add(index=index, slice=lent.slices[index], checksums=own)
                    jobs[share].reader.CopyFrom(describe_share(reader))
        return jobs

    async def _copy_job(self, upstream: RankPool, to: Placement) -> pb.FetchRequest:
        """For a rank that holds the same as another, which has just stored it."""
        offer, share = upstream.offer, upstream.share
        part = part_of(share, share, to.group, self.layout.layer_floats)
        assert part
        checksums = await asyncio.to_thread(
            upstream.checksums, [(to.blocks[part.blocks], part.cut)]
        )
        lender = pb.Lender(
            address=offer.address, same_worker=True, lease_id=self._lease_id, layout=self.described
        )
        return pb.FetchRequest(
            lender=lender,
            blocks=to.blocks,
            reader=offer.slice.share,
            parts=[pb.FetchRequest.Part(slice=offer.slice, checksums=checksums)],
            to=describe_placement(to._replace(origin=0)),
        )
