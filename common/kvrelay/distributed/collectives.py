"""Gathers the slices of an activation that the ranks of one stage have computed."""

import functools
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import distributed

from kvrelay.distributed.rank import Rank
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import Collective, Op

# Long, since a stage may wait for another to compile its kernels. A rank that dies, freezes or is
# cut off ends the worker much sooner, through its link to the leader.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# torch 2.13 renamed this function.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


@functools.cache
def neighbours(count: int) -> distributed.ProcessGroup | None:
    """The process group of so many adjacent ranks that this one is among. None is all ranks.

    The first call for each count is a collective of the whole worker.
    """
    if count == distributed.get_world_size():
        return None
    own: distributed.ProcessGroup = distributed.new_subgroups(count, timeout=COLLECTIVE_TIMEOUT)[0]
    return own


class Sharded:
    """An activation of which each rank computes some columns. With one rank, `own` is `whole`.

    Adjacent ranks may compute the same columns.
    """

    def __init__(
        self,
        batch: Batch,
        rank: Rank,
        columns: Sequence[range],
        whole: torch.Tensor | None = None,
        per_row: int = 1,
    ) -> None:
        def zeros(width: int, copies: int = 1) -> torch.Tensor:
            rows = copies * per_row * batch.max_rows
            return resident_zeros((rows, width), torch.float32, batch.device)

        self.own = self.whole = zeros(columns[-1].stop) if whole is None else whole
        self.gather: list[Op] = []
        """Ops that all-gather every rank's `own` into `whole`."""
        self.merge: list[Op] = []
        """Ops that all-reduce `whole`, whose rows are each non-zero on one rank, and fill `own`."""
        if rank.of == 1:
            return
        self._per_row, self._group = per_row, neighbours(rank.of)
        self._columns, self._widths = columns[rank.number], list(map(len, columns))
        self._distinct = [columns.index(each) for each in dict.fromkeys(columns)]
        self.own, widest = zeros(len(self._columns)), max(self._widths)
        self._sent = self.own if len(self._columns) == widest else zeros(widest)
        self._received = zeros(widest, rank.of)
        self.gather = [Collective(batch, self._gather)]
        self.merge = [Collective(batch, self._merge)]

    def _gather(self, rows: int) -> None:
        rows *= self._per_row
        if self._sent is not self.own:
            self._sent[:rows, : len(self._columns)] = self.own[:rows]
        received = self._received[: len(self._widths) * rows]
        _all_gather(received, self._sent[:rows], self._group)
        pieces = [received[r * rows : (r + 1) * rows, : self._widths[r]] for r in self._distinct]
        torch.cat(pieces, dim=1, out=self.whole[:rows])

    def _merge(self, rows: int) -> None:
        bits = self.whole[:rows].view(torch.int32)  # As floats, -0 would be lost.
        distributed.all_reduce(bits, group=self._group)
        self.own[:rows] = self.whole[:rows, self._columns.start : self._columns.stop]
