"""Where each patch lies in its tile, as learned embeddings and as rotations.

The arithmetic here is on single elements, in a fixed order, so its bits are the same on any host.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.layers.rope import Rope, rotation_table
from kvrelay.layers.weights import FloatTensor
from kvrelay.media.format import Grid


def patch_places(grid: Grid, merge: int) -> tuple[Tensor, Tensor]:
    """Each patch's row and column, in the order in which a `Tile` has them."""
    token, inner = (
        each.flatten()
        for each in torch.meshgrid(torch.arange(grid.tokens), torch.arange(merge**2), indexing="ij")
    )
    return (
        token // grid.columns * merge + inner // merge,
        token % grid.columns * merge + inner % merge,
    )


class LearnedPositions(NamedTuple):
    table: FloatTensor
    embed: Callable[[Tensor, Tensor, Tensor], Tensor]
    """Is given the table, and each patch's row and column."""


def by_place(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """For a square table with an entry for each patch."""
    return table[rows * math.isqrt(len(table)) + columns]


def by_axis(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """For a table of columns and one of rows."""
    return table[0, columns] + table[1, rows]


def interpolated(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """For a square table that is stretched over the tile, corner to corner, bilinearly."""
    side = math.isqrt(len(table))

    def neighbours(places: Tensor) -> list[tuple[Tensor, Tensor]]:
        exact = places.float() * (side - 1) / places.max().clamp(min=1)
        before, share = exact.long(), exact.frac()
        return [(before, 1 - share), ((before + 1).clamp(max=side - 1), share)]

    total = table.new_zeros(len(rows), table.shape[1])
    for row, of_row in neighbours(rows):
        for column, of_column in neighbours(columns):
            total += table[row * side + column] * (of_row * of_column)[:, None]
    return total


class AxialRope(Rope, frozen=True):
    """Half of a head's frequencies follow a patch's row, and the others its column."""

    by_halves: bool = False
    """The column rotates the first half of a head's dims, and the row the second, each apart."""

    @classmethod
    def of(cls, vision: Any, *, by_halves: bool = False) -> "AxialRope":
        unused = dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), 1)
        theta = vision.rope_parameters["rope_theta"]
        return cls.model_validate({"rope_theta": theta, "by_halves": by_halves, **unused})

    def dim_order(self, head_dim: int) -> list[int]:
        if head_dim % 4:
            raise ValueError(f"the tower's heads have {head_dim} dims, which is no multiple of 4")
        quarter = head_dim // 4
        return (
            [part * quarter + dim for part in (2, 0, 3, 1) for dim in range(quarter)]
            if self.by_halves
            else []
        )

    def rotations(self, head_dim: int, rows: Tensor, columns: Tensor) -> Tensor:
        """A row of `RopeStore`'s table for each patch."""
        plain = Rope.model_validate(self.model_dump(by_alias=True))
        table = rotation_table(plain, head_dim // 2, int(max(rows.max(), columns.max())) + 1)
        table = table.view(len(table), 2, -1)
        return torch.cat([table[rows], table[columns]], dim=2).flatten(1)
