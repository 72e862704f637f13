"""Pipeline parallelism: hands a step's activations from one stage to the next.

Each rank sends its share of the columns to the rank of the same number, and the next stage gathers
them. So they cross the link between two stages once.
"""

from collections.abc import Iterator, Mapping, Sequence

import orjson
import torch
from torch import distributed

from kvrelay.distributed.collectives import Sharded
from kvrelay.distributed.rank import Rank
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.ops import Collective, Op

_LISTING_BYTES = 4096


def send_onward(batch: Batch, rank: Rank, buffers: Mapping[str, torch.Tensor]) -> Op:
    """While it is recorded, it tells the next stage which buffers will come."""
    widths, peer = {name: each.shape[1] for name, each in buffers.items()}, rank.index - rank.of
    listing = bytearray(orjson.dumps(widths).ljust(_LISTING_BYTES))
    distributed.send(torch.frombuffer(listing, dtype=torch.uint8).to(batch.device), peer)
    own = rank.share(sum(widths.values()))

    def send(rows: int) -> None:
        joined = torch.cat([each[:rows] for each in buffers.values()], dim=1)
        distributed.send(joined[:, own.start : own.stop].contiguous(), peer)

    return Collective(batch, send)


def coming_widths(batch: Batch, rank: Rank) -> dict[str, int]:
    """The name and width of each buffer that the stage before will send."""
    listing = torch.empty(_LISTING_BYTES, dtype=torch.uint8, device=batch.device)
    distributed.recv(listing, rank.index + rank.of)
    widths: dict[str, int] = orjson.loads(listing.cpu().numpy().tobytes())
    return widths


def receive(batch: Batch, rank: Rank, buffers: Sequence[torch.Tensor]) -> Iterator[Op]:
    widths = [each.shape[1] for each in buffers]
    joined = Sharded(batch, rank, [each.share(sum(widths)) for each in rank.all()])

    def take(rows: int) -> None:
        distributed.recv(joined.own[:rows], rank.index + rank.of)

    def separate(rows: int) -> None:
        for buffer, columns in zip(buffers, joined.whole[:rows].split(widths, 1), strict=True):
            buffer[:rows] = columns

    yield Collective(batch, take)
    yield from joined.gather
    yield Collective(batch, separate)
