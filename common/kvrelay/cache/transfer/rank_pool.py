"""One rank's part of the pool, as the leader uses it, whether it is its own or another rank's."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvrelay.cache.shard import Shard
from kvrelay.cache.shares import Cut, Placement, Share
from kvrelay.cache.transfer.fetcher import Fetcher, Report
from kvrelay.cache.transfer.layout import describe_share, span_from
from kvrelay.cache.transfer.transport import Transport
from kvrelay.cache.writer import Writer
from kvrelay.runtime.rpc import Context
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_proto.v1.kv_pb2 import ReadRequest, ReadResponse
from kvrelay_proto.v1.ranks_pb2 import FetchRequest, RankOffer

READ_PIECE_BYTES = 1 << 20


class Piece(NamedTuple):
    """Blocks in the pool's own layout, with what they hold and where that goes."""

    share: Share
    to: Placement
    data: torch.Tensor


class RankPool(ABC):
    """All but `fetch` block, so call them from a thread."""

    share: Share
    offer: RankOffer

    @abstractmethod
    def checksums(self, parts: Sequence[tuple[Sequence[int], Cut]]) -> Sequence[int]:
        """Of the cut of each block, part after part."""

    @abstractmethod
    def read(self, blocks: Sequence[int], cut: Cut) -> torch.Tensor:
        """The bytes of the cut of each block, in host memory."""

    @abstractmethod
    def write(self, pieces: Sequence[Piece]) -> None: ...

    @abstractmethod
    async def fetch(self, job: FetchRequest, writer: Writer, report: Report) -> None:
        """Raises TransferError. Once it has ended in any way, nothing more is written."""


class LocalRankPool(RankPool):
    def __init__(self, shard: Shard, whole: Share, fetcher: Fetcher | None = None) -> None:
        """`whole` is the share of a rank that would hold everything."""
        self.share, self.whole, self.offer = shard.share, whole, RankOffer()
        self._shard, self._fetcher = shard, fetcher

    def expose(self, transport: Transport) -> "LocalRankPool":
        """Lets other ranks read it."""
        offered = self.offer.slice
        offered.CopyFrom(transport.expose(self._shard.cache.memory))
        offered.heads = len(self.share.heads)
        offered.share.CopyFrom(describe_share(self.share))
        return self

    def checksums(self, parts: Sequence[tuple[Sequence[int], Cut]]) -> Sequence[int]:
        return [each for part in parts for each in self._shard.checksums(*part)]

    def read(self, blocks: Sequence[int], cut: Cut) -> torch.Tensor:
        return self._shard.cache.cut(blocks, *cut).memory.cpu()

    def write(self, pieces: Sequence[Piece]) -> None:
        cache = self._shard.cache
        for share, to, data in pieces:
            self._shard.store(Shard.over(share, cache.layout, data.to(cache.memory.device)), to)

    async def fetch(self, job: FetchRequest, writer: Writer, report: Report) -> None:
        assert self._fetcher
        await self._fetcher.fetch(job, self._shard, self.whole, writer, report)


def cut_from(request: ReadRequest, share: Share) -> Cut:
    """Raises ValueError for one that the share's blocks do not have."""
    every = Cut(range(share.depth), range(len(share.heads)))
    if not request.HasField("layers"):
        return every
    cut = Cut(span_from(request.layers), span_from(request.heads))
    if not all(part.start < part.stop <= of.stop for part, of in zip(cut, every, strict=True)):
        raise ValueError(f"the slice has {every}, but the request is for {cut}")
    return cut


async def stream_blocks(
    pool: RankPool, blocks: Sequence[int], cut: Cut, layout: KvLayout, context: Context
) -> None:
    """Answers a Read."""
    step = max(READ_PIECE_BYTES // layout.with_size(*map(len, cut)).block_bytes, 1)
    for first in range(0, len(blocks), step):
        data = await asyncio.to_thread(pool.read, blocks[first : first + step], cut)
        for piece in data.flatten().split(READ_PIECE_BYTES):
            await context.write(ReadResponse(data=piece.numpy().tobytes()))
