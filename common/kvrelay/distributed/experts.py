"""Expert parallelism: brings each expert's output to the ranks that sum it.

Every rank has every row and its routes already, so nothing is dispatched. Outputs travel one by
one, never as partial sums, so that a row's experts are added in the order that one rank uses.
"""

import torch
from torch import distributed

from kvrelay.cache.shares import overlap, shifted
from kvrelay.distributed.collectives import neighbours
from kvrelay.distributed.rank import Rank
from kvrelay_kernels.ops import Routes


class ExpertOutputs:
    """Each buffer has a row for every assignment of a row to an expert."""

    def __init__(self, rank: Rank, routes: Routes, width: int) -> None:
        def zeros(columns: range) -> torch.Tensor:
            return torch.zeros(routes.max_assignments, len(columns), device=routes.batch.device)

        self._rank, self._routes, self._group = rank, routes, neighbours(rank.of)
        ours, wanted = rank.in_expert_group.share(width), rank.share(width)
        self.computed = zeros(ours)
        """Only the rows of this rank's experts are filled."""
        self.gathered = zeros(wanted)
        """Every row, in the columns of the hidden state that this rank sums."""
        self._sent = [shifted(overlap(ours, to.share(width)), -ours.start) for to in rank.all()]
        self._received = [
            shifted(overlap(wanted, of.in_expert_group.share(width)), -wanted.start)
            for of in rank.all()
        ]
        groups = rank.expert_group.all()
        owners = [group.number for group in groups for _ in group.share(routes.experts)]
        self._owners = torch.tensor(owners, device=routes.batch.device)

    def all_to_all(self, rows: int) -> None:
        owners = self._owners[self._routes.chosen[: rows * self._routes.top_k]]
        # A CUDA graph's sizes cannot depend on the routes, so there the unfilled rows travel too.
        fixed = torch.arange(len(owners), device=owners.device) if _in_graph(owners) else None
        of_groups = [
            (owners == group).nonzero()[:, 0] if fixed is None else fixed
            for group in range(self._rank.expert_groups)
        ]
        groups = [each.expert_group.number for each in self._rank.all()]
        own = self.computed[of_groups[self._rank.expert_group.number]]
        sent = [own[:, columns.start : columns.stop].flatten() for columns in self._sent]
        sizes = [len(of_groups[g]) * len(c) for g, c in zip(groups, self._received, strict=True)]
        received = own.new_empty(sum(sizes))
        distributed.all_to_all_single(
            received, torch.cat(sent), sizes, list(map(len, sent)), self._group
        )
        for piece, group, columns in zip(
            received.split(sizes), groups, self._received, strict=True
        ):
            into, theirs = self.gathered[:, columns.start : columns.stop], of_groups[group]
            piece = piece.view(len(theirs), len(columns))
            if fixed is not None:
                piece = torch.where(owners[:, None] == group, piece, into[theirs])
            into[theirs] = piece


def _in_graph(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
